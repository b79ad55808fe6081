"""`model/` and `adapter/`, written a tensor at a time, with the base checkpoint's own keys and config."""

import json
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers.core_model_loading import revert_weight_conversion

from raytrain_app.data.chat.choice import choose_template
from raytrain_app.job.errors import RunError
from raytrain_app.model import lora
from raytrain_app.model.files import ADAPTER, MODEL
from raytrain_app.model.files.folder import COMPANION_FILES, matching
from raytrain_app.model.loading import DTYPES, Base
from raytrain_app.parallel.sharding import whole
from raytrain_app.training.safetensors_writer import write_model
from raytrain_app.training.work import Work
from raytrain_app.training.worker import Worker

TensorOf = Callable[[str, torch.dtype], torch.Tensor]  # by the plain model's name


def export(worker: Worker) -> None:
    """A collective of the first shard group. Other replicas hold the same weights."""
    if worker.mesh.rank not in worker.mesh.layout.shard_groups[0]:
        return
    base = Base.of(worker.work.source)
    if worker.job.model.lora:
        _export_lora(worker, base)
        return
    trained = worker.scorer.model.state_dict()

    def tensor_of(name: str, dtype: torch.dtype) -> torch.Tensor:
        return whole(trained[name], worker.mesh, dtype) if name in parameters else trained[name].to(dtype)

    parameters = dict(worker.scorer.model.named_parameters(remove_duplicate=False))
    if worker.is_first:
        _write_model(worker.work, base, tensor_of)
    else:
        for name, dtype in _contents(worker.work, base).items():
            tensor_of(name, dtype)


def _export_lora(worker: Worker, base: Base) -> None:
    work, model = worker.work, worker.scorer.model
    assert work.job.model.lora
    gathered = {p: whole(p, worker.mesh).cpu() for p in model.parameters() if p.requires_grad}
    if not worker.is_first:
        return
    config = lora.peft_config(base.model, work.job.model.lora, work.source)
    config.inference_mode = True
    with _published(work.folder.adapter) as folder:
        saved = {
            lora.saved_name(name): _finite(name, gathered[p]) for name, p in model.named_parameters() if p in gathered
        }
        save_file(saved, folder / ADAPTER.weights, metadata={"format": "pt"})
        config.save_pretrained(folder)
        _write_companions(work, folder)
    adapter = {name: gathered[p] for name, p in model.named_parameters(remove_duplicate=False) if p in gathered}

    def tensor_of(name: str, dtype: torch.dtype) -> torch.Tensor:
        # From the checkpoint, not the workers' frozen copy, which half precision may have rounded.
        return lora.merged(name, base.weights.read(name), adapter, config, base.model).to(dtype)

    if work.job.export.merge:
        _write_model(work, base, tensor_of)


def _contents(work: Work, base: Base) -> dict[str, torch.dtype]:
    """What to write, in order, and as what. Tied weights are written once."""
    contents: dict[str, torch.dtype] = {}
    for origin in base.weights.origins.values():
        stored = base.weights.stored[origin.first_key].dtype
        wanted = DTYPES.get(work.job.export.dtype, stored) if stored.is_floating_point else stored
        contents |= dict.fromkeys(origin.names, wanted)
    return contents


def _checkpoint(
    work: Work, base: Base, tensor_of: TensorOf, stored_of: Callable[[str], torch.Tensor]
) -> Iterator[tuple[str, torch.Tensor]]:
    contents = _contents(work, base)
    for name in contents:
        origin = base.weights.origins[name]
        if origin.converter is None:
            yield origin.first_key, _finite(name, tensor_of(name, contents[name]))
        elif name == origin.names[0]:
            group = {each: _finite(each, tensor_of(each, contents[each])) for each in origin.names}
            yield from revert_weight_conversion(base.model, group).items()
            del group
    if base.model.config.model_type != work.source.settings.get("model_type"):
        # Only the language model of a larger one was built. The rest goes along untouched.
        yield from ((key, stored_of(key)) for key in base.weights.unused)


def _write_model(work: Work, base: Base, tensor_of: TensorOf) -> None:
    shapes = base.model.state_dict()
    plan = _checkpoint(work, base, lambda name, dtype: shapes[name].to("meta", dtype), base.weights.stored.__getitem__)
    with _published(work.folder.model) as folder:
        write_model(folder, dict(plan), _checkpoint(work, base, tensor_of, base.weights.read_key))
        _write_companions(work, folder)
        settings = work.source.settings
        if dtype := DTYPES.get(work.job.export.dtype):
            keys = [key for key in ("dtype", "torch_dtype") if key in settings] or ["torch_dtype"]
            settings = settings | dict.fromkeys(keys, str(dtype).removeprefix("torch."))
        _write_json(folder / MODEL.config, settings)


def _write_companions(work: Work, folder: Path) -> None:
    """Tokenizer, chat template and stop tokens. Copied where unchanged, so older libraries still read them."""
    source = work.source
    origin = source.files.folder()
    for name in matching(source.files.small, COMPANION_FILES):
        shutil.copyfile(origin / name, folder / name)
    if source.added_tokens and (tokenizer := source.tokenizer()):
        tokenizer.save_pretrained(folder)
    if work.job.data.chat_template or work.job.data.chat_template_args:
        _write_template(folder, choose_template(work.job.data, source.tokenizer()) or "")
    settings = source.generation_settings()
    if stops := source.stop_ids(work.stop_ids):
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
            "Try a lower train.learning_rate or a wider export.dtype, under a new name."
        )
    return tensor


@contextmanager
def _published(folder: Path) -> Iterator[Path]:
    """The folder appears whole or not at all."""
    partial = folder.with_name(folder.name + ".partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir()
    try:
        yield partial
        shutil.rmtree(folder, ignore_errors=True)  # an unfinished attempt's, of this same run
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
