"""Makes every key of `model.processor` take effect, or refuses it. `transformers` drops many in silence."""

import inspect
import json
from dataclasses import replace
from typing import Any

import torch
from transformers.processing_utils import ImagesKwargs

from raytrain_app.errors import JobError
from raytrain_app.model.images.processor import Processor
from raytrain_app.model.images.trial import noise_image

Settings = dict[str, Any]

_EDGES = {"min_pixels": "shortest_edge", "max_pixels": "longest_edge"}  # two names for each limit, as in Qwen2.5-VL
_SWITCHES = {"crop_size": "do_center_crop"} | dict.fromkeys(["size", *_EDGES], "do_resize")
_TRIAL_SIZES = ((150, 70), (45, 100))


def with_effective_changes(processor: Processor) -> Processor:
    """Returns the processor with its changes as `transformers` needs them. Raises `JobError` for one that is idle."""
    changes = json.loads(processor.changes)
    if not changes:
        return processor
    limits = _pixel_limits(replace(processor, changes="{}"), changes)
    changed = _with_changes(processor, changes | limits)
    changed.check()
    for key in changes:
        if key in limits:
            _refuse_if_switched_off(changed, key)
        else:
            _refuse_if_idle(changed, key)
    return changed


def _with_changes(processor: Processor, changes: Settings) -> Processor:
    return replace(processor, changes=json.dumps(changes))


def _pixel_limits(unchanged: Processor, changes: Settings) -> Settings:
    """Returns the limits on an image's pixels under both names, since a checkpoint's `max_pixels` beats `size`."""
    if changes.keys().isdisjoint(["size", *_EDGES]):
        return {}
    unchanged.check()
    if "max_pixels" not in unchanged.image_keys():
        return {}
    asked = _asked_limits(changes)
    settings = _settings_of(unchanged)
    size = settings.get("size") or {}
    least, most = (asked.get(key) or settings.get(key) or size.get(edge) for key, edge in _EDGES.items())
    if not (least and most):
        return {}
    if least > most:
        if len(asked) > 1:
            raise JobError(
                f"model.processor: an image can't have at least {least} pixels and at most {most}; swap them."
            )
        least = most = next(iter(asked.values()))  # the checkpoint's other limit would undo the job's
    return {"min_pixels": least, "max_pixels": most, "size": {"shortest_edge": least, "longest_edge": most}}


def _asked_limits(changes: Settings) -> dict[str, int]:
    size = changes.get("size", {})
    if not isinstance(size, dict) or not size.keys() <= set(_EDGES.values()):
        raise JobError(
            "model.processor.size: this model keeps an image's shape, and limits its number of pixels; "
            "give that number as longest_edge, as in {size: {longest_edge: 262144}}, or set max_pixels."
        )
    asked = {}
    for key, edge in _EDGES.items():
        values = [holder[name] for holder, name in ((changes, key), (size, edge)) if name in holder]
        if not all(type(value) is int and value > 0 for value in values):
            raise JobError(f"model.processor: {key} and size.{edge} count pixels; give a whole number above 0.")
        if len(set(values)) > 1:
            raise JobError(f"model.processor.{key}: size.{edge} is the same limit; set only one, or both alike.")
        if values:
            asked[key] = values[0]
    return asked


def _refuse_if_idle(processor: Processor, key: str) -> None:
    changes = json.loads(processor.changes)
    value = changes.pop(key)
    without = _with_changes(processor, changes)
    try:
        earlier = _settings_of(without)
    except Exception:  # the other changes need this one
        return
    if _is_same_value(earlier.get(key), value):
        return
    _refuse_if_switched_off(processor, key)
    is_overridden = _settings_of(processor) == earlier
    if is_overridden or (_must_show_on_any_image(processor, key) and _give_the_same_inputs(processor, without)):
        raise JobError(f"model.processor.{key}: this model's processor would ignore it; remove it.")


def _settings_of(processor: Processor) -> Settings:
    """Returns the values that the loaded processor has, as JSON values."""
    parts = (processor.of_images, processor.loaded)
    return {key: value for part in parts for key, value in json.loads(part.to_json_string()).items()}


def _is_same_value(current: Any, value: Any) -> bool:
    """Allows for one number that stands for every side or channel."""
    if isinstance(current, dict | list) and not isinstance(value, dict | list):
        items = current.values() if isinstance(current, dict) else current
        return all(item == value for item in items)
    return current == value


def _refuse_if_switched_off(processor: Processor, key: str) -> None:
    """Raises `JobError` unless the setting that turns this one on, such as `do_pad` for `pad_size`, is true."""
    for switch in processor.image_keys():
        is_named_alike = switch.startswith("do_") and key.startswith(switch.removeprefix("do_") + "_")
        is_its_switch = is_named_alike or switch == _SWITCHES.get(key)
        if is_its_switch and not getattr(processor.of_images, switch, True):
            raise JobError(f"model.processor.{key}: it has no effect while {switch} is false; set that, or remove it.")


def _must_show_on_any_image(processor: Processor, key: str) -> bool:
    """Tells whether small images can show the key's effect. A limit, or a family's own key, may need a large one."""
    taken = {*processor.image_keys(), *inspect.signature(type(processor.of_images)).parameters}
    of_family = taken - ImagesKwargs.__annotations__.keys()
    return key not in {*of_family, "size", "do_convert_rgb"}  # only a server gives it images that are not RGB


def _give_the_same_inputs(processor: Processor, other: Processor) -> bool:
    try:
        ours, theirs = map(_trial_inputs, (processor, other))
    except Exception:  # the change is what makes these images work
        return False
    return ours.keys() == theirs.keys() and all(torch.equal(ours[name], theirs[name]) for name in ours)


def _trial_inputs(processor: Processor) -> dict[str, torch.Tensor]:
    images = [noise_image(*size) for size in _TRIAL_SIZES]
    if processor.token_id < 0:
        return dict(processor.loaded(images=images, return_tensors="pt"))
    return processor.chat_inputs(images) | {"input_ids": torch.tensor(processor.expansion(images[0]))}
