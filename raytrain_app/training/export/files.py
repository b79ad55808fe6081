"""`model/` and `adapter/`, written a tensor at a time, with the base checkpoint's own keys and config."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import save

from raytrain_app.config.schema.job import Job, exported_folders
from raytrain_app.errors import RunError
from raytrain_app.model.compat import keys_read_by
from raytrain_app.model.kinds import kind_of
from raytrain_app.model.kinds.towers import whole_model
from raytrain_app.model.load.base import DTYPES, Base
from raytrain_app.model.load.building import meta_model
from raytrain_app.model.load.files import ADAPTER, MODEL
from raytrain_app.model.load.source import ModelSource
from raytrain_app.model.load.stage import STAGE_FILE, Stage
from raytrain_app.model.transforms.tuning.lora_config import as_plain_lora
from raytrain_app.model.transforms.tuning.method import Adapter, ReadTensor, TunedWeights
from raytrain_app.reporting.card import Subject, model_card
from raytrain_app.reporting.export_scores import ExportScores
from raytrain_app.run.ownership import replacing_export
from raytrain_app.storage.location import Location
from raytrain_app.training.export.companions import write_companions
from raytrain_app.training.export.companions.json_files import write_json
from raytrain_app.training.export.rounding import loses_bits, rounded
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
    scores: ExportScores | None = None  # for the card, if these weights have been scored already
    # A later stage may have recorded the fingerprint of an export that is restored, so these two keep it the same.
    is_format_1: bool = False  # which rounded to nearest, and wrote rsLoRA as it is
    intact: tuple[str, ...] = ()  # the folders that are left as they are


@dataclass(frozen=True)
class Written:
    dtype: str  # of the largest weight
    is_exact: bool  # whether no trained value was rounded
    subjects: dict[str, Subject]  # of each folder's card


def write_export(export: Export, weights: TunedWeights) -> Written:
    subjects = {name: _subject(export, is_adapter=name == "adapter") for name in exported_folders(export.job)}
    if weights.adapter and "adapter" not in export.intact:
        _write_adapter(export, weights.adapter, subjects["adapter"])
    if "model" in subjects and "model" not in export.intact:
        _write_model(export, weights, subjects["model"])
    dtypes = exported_dtypes(export)
    names = list(dtypes)
    if weights.adapter and "model" not in subjects:
        names = [name for name in weights.adapter.whole.values() if name in dtypes]
    is_exact = not any(loses_bits(dtypes[name]) and weights.is_changed(name) for name in names)
    return Written(_main_dtype(export), is_exact, subjects)


def exported_dtypes(export: Export) -> dict[str, torch.dtype]:
    """Returns the tensors that the model's export reads, in order, each with its dtype. A tied weight is read once."""
    base = export.base
    dtypes: dict[str, torch.dtype] = {}
    for origin in base.weights.origins.values():
        dtypes |= dict.fromkeys(origin.names, _exported_dtype(export, base.weights.stored[origin.first_key]))
    return dtypes


def dtype_to_read(export: Export, weights: TunedWeights, name: str, dtype: torch.dtype) -> torch.dtype:
    """Returns fp32 for a weight that has to be rounded stochastically, and otherwise its exported `dtype`."""
    return torch.float32 if loses_bits(dtype) and weights.is_changed(name) and not export.is_format_1 else dtype


def _exported_dtype(export: Export, stored: torch.Tensor) -> torch.dtype:
    return DTYPES.get(export.job.export.dtype, stored.dtype) if stored.is_floating_point() else stored.dtype


def _main_dtype(export: Export) -> str:
    dtype = _exported_dtype(export, max(export.base.weights.stored.values(), key=torch.numel))
    return next((name for name in DTYPES if DTYPES[name] == dtype), str(dtype).removeprefix("torch."))


def _write_adapter(export: Export, adapter: Adapter, subject: Subject) -> None:
    """Writes the adapter in fp32. Its whole modules have the values of the merged model, which 16 bits hold exactly."""
    weights = export.base.weights
    with replacing_export(export.folder / "adapter", export.refuse) as folder:
        tensors = {key: _finite(key, tensor) for key, tensor in adapter.tensors.items()}
        for key in adapter.whole.keys() & tensors.keys():
            origin = weights.origins[adapter.whole[key]]
            name = adapter.whole[key] if adapter.whole[key] in origin.names else origin.names[0]  # if it is tied
            dtype = _exported_dtype(export, weights.stored[origin.first_key])
            if loses_bits(dtype) and not export.is_format_1:
                tensors[key] = _finite(key, rounded(tensors[key], dtype, export.job.seed, name)).float()
        (folder / ADAPTER.weights).write_bytes(save(tensors, metadata={"format": "pt"}))
        config = adapter.config if export.is_format_1 else as_plain_lora(adapter.config)
        config.save_pretrained(folder)
        _write_companions(export, folder, subject)


def _unbuilt_keys(export: Export) -> list[str]:
    """Returns the base's tensors that `transformers` does not build, such as a tower or a multi-token head.

    Tensors that `model.config` or a score head replaced are left out, since a server would refuse them.
    """
    unused = export.base.weights.unused
    source = export.source
    if source.kind.head == "classes":  # what is left over is the head that it was pretrained with
        return []
    if not (unused and (export.job.model.config or source.kind.head == "score")):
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
    base = export.base
    dtypes = exported_dtypes(export)
    for name in dtypes:
        origin = base.weights.origins[name]
        if name == origin.names[0]:
            group = {part: _finite(part, read_tensor(part, dtypes[part])) for part in origin.names}
            yield from origin.revert(base.model, group).items()
            del group
    yield from ((key, read_stored(key)) for key in unbuilt)


def _write_model(export: Export, weights: TunedWeights, subject: Subject) -> None:
    base = export.base
    unbuilt = _unbuilt_keys(export)
    shapes = base.model.state_dict()

    def shape_of(name: str, dtype: torch.dtype) -> torch.Tensor:
        return shapes[name].to("meta", dtype)

    def read_tensor(name: str, dtype: torch.dtype) -> torch.Tensor:
        tensor = weights.read(name, dtype_to_read(export, weights, name, dtype))
        if tensor.dtype == dtype:
            return tensor
        return rounded(_finite(name, tensor), dtype, export.job.seed, name)

    plan = _stored_tensors(export, shape_of, unbuilt, base.weights.stored.__getitem__)
    with replacing_export(export.folder / "model", export.refuse) as folder:
        write_model(folder, dict(plan), _stored_tensors(export, read_tensor, unbuilt, base.weights.read_key))
        _write_companions(export, folder, subject)
        settings = export.source.settings
        dtype = DTYPES.get(export.job.export.dtype)
        if dtype:
            keys = [key for key in ("dtype", "torch_dtype") if key in settings] or ["torch_dtype"]
            settings = settings | dict.fromkeys(keys, str(dtype).removeprefix("torch."))
        write_json(folder / MODEL.config, settings)


def _subject(export: Export, is_adapter: bool) -> Subject:
    source = export.source
    kind = kind_of(export.base.model.config)
    needs_tower = whole_model(source).is_multimodal_only and not is_adapter
    task = "ImageTextToText" if needs_tower else kind.task
    if is_adapter and not kind.has_peft_auto_class:
        task = ""
    optimizer = optimizer_for(export.job.train.optimizer).name
    return Subject(is_adapter, task, kind.pipeline_tag, optimizer, bool(source.trained_ids))


def _write_companions(export: Export, folder: Path, subject: Subject) -> None:
    job = export.job
    history = export.history
    card = model_card(job, subject, history.initial, history.lines, export.scores)
    (folder / "README.md").write_text(card, encoding="utf-8")
    write_json(folder / STAGE_FILE, Stage.of(job, export.source.files.fingerprint).as_json())
    write_companions(folder, export.source, job.data, export.stop_ids)


def _finite(name: str, tensor: torch.Tensor) -> torch.Tensor:
    if not tensor.is_meta and tensor.numel() and not torch.stack(tensor.aminmax()).isfinite().all():
        raise RunError(
            f"{name} is not finite in {tensor.dtype}, so no model was exported. "
            "Try raytrain export with export.dtype=fp32, or else a lower train.learning_rate under a new name."
        )
    return tensor
