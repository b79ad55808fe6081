"""`model/` and `adapter/`, written a tensor at a time, with the base checkpoint's own keys and config."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import save

from raytrain_app.job.errors import RunError
from raytrain_app.job.location import Location
from raytrain_app.job.ownership import replacing_export
from raytrain_app.job.schema import Job, exported_folders
from raytrain_app.model.architectures import architecture_of
from raytrain_app.model.base import DTYPES, Base
from raytrain_app.model.building import meta_model
from raytrain_app.model.compat import keys_read_by
from raytrain_app.model.files import ADAPTER, MODEL
from raytrain_app.model.files.folder import LABELS
from raytrain_app.model.heads import gives_classes, gives_scores
from raytrain_app.model.source import ModelSource
from raytrain_app.model.towers import whole_model
from raytrain_app.model.tuning.method import ReadTensor, TunedWeights
from raytrain_app.reporting.card import Subject, model_card
from raytrain_app.training.export.companions import write_companions, write_json
from raytrain_app.training.export.safetensors_writer import write_model
from raytrain_app.training.metrics.history import History
from raytrain_app.training.optim import optimizer_for


@dataclass(frozen=True)
class Export:
    job: Job  # as the workers ran it, with every `auto` resolved
    source: ModelSource
    base: Base
    stop_ids: tuple[int, ...]
    history: History  # up to the exported step
    folder: Location  # the parent of model/ and adapter/
    refuse: Callable[[], None]  # raises if a newer attempt has taken over the folder


def write_export(export: Export, weights: TunedWeights) -> None:
    if adapter := weights.adapter:
        with replacing_export(export.folder / "adapter", export.refuse) as folder:
            tensors = {name: _finite(name, tensor) for name, tensor in adapter.tensors.items()}
            (folder / ADAPTER.weights).write_bytes(save(tensors, metadata={"format": "pt"}))
            adapter.config.save_pretrained(folder)
            _write_companions(export, folder, is_adapter=True)
            if gives_classes(export.base.model.config):
                write_json(folder / LABELS, {"id2label": export.source.settings["id2label"]})
    if "model" in exported_folders(export.job):
        _write_model(export, weights.read)


def exported_dtypes(export: Export) -> dict[str, torch.dtype]:
    """Returns the tensors that the model's export reads, in order, each with its dtype. A tied weight is read once."""
    base = export.base
    dtypes: dict[str, torch.dtype] = {}
    for origin in base.weights.origins.values():
        stored = base.weights.stored[origin.first_key].dtype
        wanted = DTYPES.get(export.job.export.dtype, stored) if stored.is_floating_point else stored
        dtypes |= dict.fromkeys(origin.names, wanted)
    return dtypes


def _unbuilt_keys(export: Export) -> list[str]:
    """Returns the base's tensors that `transformers` does not build, such as a tower or a multi-token head.

    Tensors that `model.config` or a score head replaced are left out, since a server would refuse them.
    """
    unused, source = export.base.weights.unused, export.source
    if gives_classes(export.base.model.config):  # what is left over is the head that it was pretrained with
        return []
    if not (unused and (export.job.model.config or gives_scores(export.base.model.config))):
        return unused
    try:
        unchanged = meta_model(source.base_config(), source.trust_remote_code)
    except Exception:  # model.config may be what makes this model possible to build
        return unused
    removed = keys_read_by(unchanged, unused)
    return [key for key in unused if key not in removed]


def _stored_tensors(
    export: Export, read_tensor: ReadTensor, unbuilt: list[str], read_stored: Callable[[str], torch.Tensor]
) -> Iterator[tuple[str, torch.Tensor]]:
    base, dtypes = export.base, exported_dtypes(export)
    for name in dtypes:
        origin = base.weights.origins[name]
        if name == origin.names[0]:
            group = {part: _finite(part, read_tensor(part, dtypes[part])) for part in origin.names}
            yield from origin.revert(base.model, group).items()
            del group
    yield from ((key, read_stored(key)) for key in unbuilt)


def _write_model(export: Export, read_tensor: ReadTensor) -> None:
    base = export.base
    unbuilt = _unbuilt_keys(export)
    shapes = base.model.state_dict()

    def shape_of(name: str, dtype: torch.dtype) -> torch.Tensor:
        return shapes[name].to("meta", dtype)

    plan = _stored_tensors(export, shape_of, unbuilt, base.weights.stored.__getitem__)
    with replacing_export(export.folder / "model", export.refuse) as folder:
        write_model(folder, dict(plan), _stored_tensors(export, read_tensor, unbuilt, base.weights.read_key))
        _write_companions(export, folder, is_adapter=False)
        settings = export.source.settings
        if dtype := DTYPES.get(export.job.export.dtype):
            keys = [key for key in ("dtype", "torch_dtype") if key in settings] or ["torch_dtype"]
            settings = settings | dict.fromkeys(keys, str(dtype).removeprefix("torch."))
        write_json(folder / MODEL.config, settings)


def _write_companions(export: Export, folder: Path, is_adapter: bool) -> None:
    history, source = export.history, export.source
    architecture = architecture_of(export.base.model.config)
    needs_tower = whole_model(source).is_multimodal_only and not is_adapter
    task = "ImageTextToText" if needs_tower else architecture.task
    if is_adapter and source.processor:  # peft has no auto class for these tasks
        task = ""
    subject = Subject(is_adapter, task, architecture.pipeline_tag, optimizer_for(export.job.train.optimizer).name)
    card = model_card(export.job, subject, history.initial, history.lines)
    (folder / "README.md").write_text(card, encoding="utf-8")
    write_companions(folder, source, export.job.data, export.stop_ids)


def _finite(name: str, tensor: torch.Tensor) -> torch.Tensor:
    if not tensor.is_meta and tensor.numel() and not torch.stack(tensor.aminmax()).isfinite().all():
        raise RunError(
            f"{name} is not finite in {tensor.dtype}, so no model was exported. "
            "Try raytrain export with export.dtype=fp32, or else a lower train.learning_rate under a new name."
        )
    return tensor
