"""Translates which parts of a vision-language model a LLaMA-Factory config trains, and how large its images are."""

import re
from dataclasses import dataclass

from raytrain_app.tools.importing.translation import NOT_NEEDED, Translation

_FROZEN_BY_DEFAULT = {"freeze_vision_tower": True, "freeze_multi_modal_projector": True, "freeze_language_model": False}
_MOST_PIXELS = 768 * 768


@dataclass(frozen=True)
class Family:
    """Names the parts of a family's models, as patterns for `model.freeze` and `model.lora.targets`."""

    templates: str  # a regular expression for the names of its templates in LLaMA-Factory
    tower: tuple[str, ...]
    projector: str
    blocks: tuple[str, ...]  # the linear layers of the language model and of the tower, without the projector's
    limits_pixels: bool = False  # its processor takes `max_pixels`


_QWEN_TOWER = ("visual.patch_embed", "visual.blocks")
_QWEN3_TOWER = (*_QWEN_TOWER, "visual.pos_embed")
_QWEN_BLOCKS = ("layers.*", "visual.blocks.*")
_FAMILIES = (
    Family(r"qwen2_vl|mimo_vl", _QWEN_TOWER, "visual.merger", _QWEN_BLOCKS, limits_pixels=True),
    Family(r"qwen3_[56](_nothink)?", _QWEN3_TOWER, "visual.merger", _QWEN_BLOCKS, limits_pixels=True),
    Family(
        r"qwen3_vl(_nothink)?",
        (*_QWEN3_TOWER, "visual.deepstack_merger_list"),
        "visual.merger",
        (*_QWEN_BLOCKS, "visual.deepstack_merger_list.*"),
        limits_pixels=True,
    ),
    Family(r"gemma3|llava\w*|paligemma\w*|pixtral", ("vision_tower",), "multi_modal_projector", ("layers.*",)),
)


def translate_vision(translation: Translation, has_images: bool | None) -> None:
    """`has_images` is None if a dataset's columns are not known."""
    translation.mark_matching(NOT_NEEDED, {r"video_\w+ audio_sampling_rate": "the job reads no video or sound"})
    if has_images is False and not translation.is_on("freeze_language_model"):
        unused = r"freeze_(vision_tower|multi_modal_projector|language_model) image_(max|min)_pixels media_dir"
        translation.mark_matching(NOT_NEEDED, {unused: "no dataset has images"})
        return
    template = str(translation.get("template"))
    family = next((each for each in _FAMILIES if re.fullmatch(each.templates, template)), None)
    if has_images:
        translation.assume({"image_max_pixels": _MOST_PIXELS})
    _translate_pixels(translation, family)
    _translate_frozen_parts(translation, family)


def _translate_pixels(translation: Translation, family: Family | None) -> None:
    key = "image_max_pixels"
    if family and family.limits_pixels:
        translation.carry(key, "model.processor", {"max_pixels": translation.get(key)})
    elif translation.is_given(key) and not translation.get("template"):
        translation.carry(key, "model.processor", {"max_pixels": translation.get(key)})
        translation.mark_different(key, "model.processor has it, which needs a processor that counts pixels")
    else:
        translation.mark_different(key, "only the processor resizes an image, and there it is shrunk first")
    translation.mark_different("image_min_pixels", "only the processor enlarges a small image")


def _translate_frozen_parts(translation: Translation, family: Family | None) -> None:
    for key in _FROZEN_BY_DEFAULT.keys() & translation.config.keys():
        translation.config[key] = translation.get(key, False)  # null is false there, and not the default
    if translation.is_on("freeze_language_model"):
        translation.mark_unsupported("freeze_language_model", "the language model trains; list it in model.freeze")
    translation.mark_not_needed("freeze_language_model", "the language model trains by default")
    keys = ("freeze_vision_tower", "freeze_multi_modal_projector")
    trains_tower, trains_projector = (translation.is_off(key) for key in keys)
    if not trains_tower and not trains_projector:
        for key in keys:
            translation.mark_not_needed(key, "the vision tower and its projector are frozen by default")
        return
    translation.assume(dict.fromkeys(keys, True))
    if translation.get("finetuning_type") == "lora":
        _adapt(translation, family, trains_tower, trains_projector)
        return
    for key in keys:
        translation.carry(key, "model.vision", "train")
    if trains_tower and trains_projector:
        return
    frozen = keys[1] if trains_tower else keys[0]
    if family:
        translation.carry(frozen, "model.freeze", [family.projector] if trains_tower else list(family.tower))
    else:
        translation.mark_unsupported(frozen, "this part trains too; list it in model.freeze")


def _adapt(translation: Translation, family: Family | None, trains_tower: bool, trains_projector: bool) -> None:
    """Puts adapters on the tower. LLaMA-Factory's `all` leaves out the projector, and raytrain's `all-linear` not."""
    projector_key = "freeze_multi_modal_projector"
    if trains_projector:
        translation.mark_unsupported(
            projector_key, "there its layers get adapters if their names are among the targets; check model.lora"
        )
    if not trains_tower:
        translation.mark_not_needed("freeze_vision_tower", "the vision tower is frozen by default")
        return
    translation.carry("freeze_vision_tower", "model.vision", "train")
    if translation.settings.get("model.lora.targets") != "all-linear":
        translation.mark_not_needed(projector_key, "only the layers in model.lora.targets get adapters")
    elif family:
        translation.settings["model.lora.targets"] = list(family.blocks)
        translation.mark_carried(projector_key, "model.lora.targets")
    else:
        translation.mark_unsupported(projector_key, "the projector gets adapters too; list model.lora.targets")
