"""`model/` and `adapter/`, written a tensor at a time, with the base checkpoint's own keys and config."""

import json
import shutil
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save
from transformers.core_model_loading import revert_weight_conversion

from raytrain_app.data.chat.choice import choose_template
from raytrain_app.job.errors import RunError
from raytrain_app.job.location import Location
from raytrain_app.job.schema import Job
from raytrain_app.model import lora
from raytrain_app.model.files import ADAPTER, MODEL
from raytrain_app.model.files.folder import COMPANION_FILES, matching
from raytrain_app.model.loading import DTYPES, Base
from raytrain_app.model.source import ModelSource
from raytrain_app.reporting.card import model_card
from raytrain_app.training.backend import TensorOf
from raytrain_app.training.history import History
from raytrain_app.training.publishing import published
from raytrain_app.training.safetensors_writer import write_model


@dataclass(frozen=True)
class Export:
    job: Job
    source: ModelSource
    base: Base
    stop_ids: tuple[int, ...]
    history: History  # up to the exported step
    folder: Location  # that model/ and adapter/ go in
    refuse: Callable[[], None]  # raises if they are no longer ours to write


def write_lora(export: Export, model: Any, trained: Mapping[Any, torch.Tensor]) -> None:
    """`trained` holds the whole value of each trainable parameter of `model`."""
    base = export.base
    assert export.job.model.lora
    config = lora.peft_config(base.model, export.job.model.lora, export.source)
    config.inference_mode, config.target_modules = True, sorted(config.target_modules)  # from a set
    with published(export.folder / "adapter", export.refuse) as folder:
        saved = {
            lora.saved_name(name): _finite(name, trained[p]) for name, p in model.named_parameters() if p in trained
        }
        (folder / ADAPTER.weights).write_bytes(save(saved, metadata={"format": "pt"}))
        config.save_pretrained(folder)
        _write_companions(export, folder, is_adapter=True)
    adapter = {name: trained[p] for name, p in model.named_parameters(remove_duplicate=False) if p in trained}

    def tensor_of(name: str, dtype: torch.dtype) -> torch.Tensor:
        # From the checkpoint, not the workers' frozen copy, which half precision may have rounded.
        return lora.merged(name, base.weights.read(name), adapter, config, base.model).to(dtype)

    if export.job.export.merge:
        write_model_folder(export, tensor_of)


def contents(export: Export) -> dict[str, torch.dtype]:
    """What to write, in order, and as what. Tied weights are written once."""
    base = export.base
    dtypes: dict[str, torch.dtype] = {}
    for origin in base.weights.origins.values():
        stored = base.weights.stored[origin.first_key].dtype
        wanted = DTYPES.get(export.job.export.dtype, stored) if stored.is_floating_point else stored
        dtypes |= dict.fromkeys(origin.names, wanted)
    return dtypes


def _checkpoint(
    export: Export, tensor_of: TensorOf, stored_of: Callable[[str], torch.Tensor]
) -> Iterator[tuple[str, torch.Tensor]]:
    base, dtypes = export.base, contents(export)
    for name in dtypes:
        origin = base.weights.origins[name]
        if origin.converter is None:
            yield origin.first_key, _finite(name, tensor_of(name, dtypes[name]))
        elif name == origin.names[0]:
            group = {each: _finite(each, tensor_of(each, dtypes[each])) for each in origin.names}
            yield from revert_weight_conversion(base.model, group).items()
            del group
    if base.model.config.model_type != export.source.settings.get("model_type"):
        # Only the language model of a larger one was built. The rest goes along untouched.
        yield from ((key, stored_of(key)) for key in base.weights.unused)


def write_model_folder(export: Export, tensor_of: TensorOf) -> None:
    base = export.base
    shapes = base.model.state_dict()
    plan = _checkpoint(export, lambda name, dtype: shapes[name].to("meta", dtype), base.weights.stored.__getitem__)
    with published(export.folder / "model", export.refuse) as folder:
        write_model(folder, dict(plan), _checkpoint(export, tensor_of, base.weights.read_key))
        _write_companions(export, folder, is_adapter=False)
        settings = export.source.settings
        if dtype := DTYPES.get(export.job.export.dtype):
            keys = [key for key in ("dtype", "torch_dtype") if key in settings] or ["torch_dtype"]
            settings = settings | dict.fromkeys(keys, str(dtype).removeprefix("torch."))
        _write_json(folder / MODEL.config, settings)


def _write_companions(export: Export, folder: Path, is_adapter: bool) -> None:
    """Card, tokenizer, chat template and stop tokens. Copied where unchanged, so older libraries still read them."""
    source, history, is_pair = export.source, export.history, export.base.model.config.is_encoder_decoder
    card = model_card(export.job, is_pair, is_adapter, history.initial, history.lines)
    (folder / "README.md").write_text(card, encoding="utf-8")
    origin = source.files.folder()
    for name in matching(source.files.small, COMPANION_FILES):
        shutil.copyfile(origin / name, folder / name)
    if source.added_tokens and (tokenizer := source.tokenizer()):
        tokenizer.save_pretrained(folder)
    if export.job.data.chat_template or export.job.data.chat_template_args:
        _write_template(folder, choose_template(export.job.data, source.tokenizer()) or "")
    settings = source.generation_settings()
    if stops := source.stop_ids(export.stop_ids):
        settings["eos_token_id"] = stops if len(stops) > 1 else stops[0]
    settings.pop("_from_model_config", None)  # or config.json's end token would win
    _write_json(folder / "generation_config.json", settings)


def _write_template(folder: Path, template: str) -> None:
    """In both places that libraries look, with no other template left to win."""
    (folder / "chat_template.json").unlink(missing_ok=True)
    shutil.rmtree(folder / "additional_chat_templates", ignore_errors=True)
    (folder / "chat_template.jinja").write_text(template, encoding="utf-8")
    settings = folder / "tokenizer_config.json"
    _write_json(
        settings, (json.loads(settings.read_bytes()) if settings.exists() else {}) | {"chat_template": template}
    )


def _write_json(path: Path, settings: dict[str, Any]) -> None:
    path.write_text(json.dumps(settings, indent=2) + "\n")


def _finite(name: str, tensor: torch.Tensor) -> torch.Tensor:
    if not tensor.is_meta and tensor.numel() and not torch.stack(tensor.aminmax()).isfinite().all():
        raise RunError(
            f"{name} is not finite in {tensor.dtype}, so no model was exported. "
            "Try raytrain export with export.dtype=fp32, or else a lower train.learning_rate under a new name."
        )
    return tensor
