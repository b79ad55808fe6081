"""Exporting any kept checkpoint, in one process and a tensor at a time."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch

from raytrain_app.config.loading import load_job
from raytrain_app.config.schema.job import Job, exported_folders
from raytrain_app.config.secrets import refuse_secrets
from raytrain_app.errors import JobError, either
from raytrain_app.model.kinds.choice import source_of
from raytrain_app.model.load.base import Base
from raytrain_app.model.load.starting_files import Recorded
from raytrain_app.model.transforms import transformed
from raytrain_app.model.transforms.base import Build, Purpose
from raytrain_app.model.transforms.batch_norm import running_statistics
from raytrain_app.model.transforms.tuning import tuning_method_for
from raytrain_app.model.transforms.tuning.method import TunedWeights
from raytrain_app.reporting.events import Notice, Report
from raytrain_app.reporting.export_scores import ExportScores
from raytrain_app.run.folder import RunFolder
from raytrain_app.run.leases import Lease
from raytrain_app.run.replacement import refuse_if_being_replaced, refuse_if_needed
from raytrain_app.storage.location import Location, storage_errors
from raytrain_app.training.checkpoints.catalog import Catalog, Checkpoint
from raytrain_app.training.checkpoints.tensors import TensorReader
from raytrain_app.training.export.files import Export, Written, write_export
from raytrain_app.training.export.hub.upload import check_access, upload
from raytrain_app.training.metrics.history import History

_MAY_CHANGE = ("export.", "model.path=", "model.init_from=")


def export_checkpoint(
    run: str, overrides: Iterable[str], which: str | None, output: str | None, report: Report
) -> dict[str, Any]:
    """Exports the checkpoint that `which` names (last, best or a step). Returns its step and the export's folders."""
    folder = RunFolder.find(run)[0]
    with Lease(folder.path.parent, "export") as lease:
        lease.hold([folder.checkpoints])
        with storage_errors(folder.path):
            refuse_if_being_replaced(folder.path)
        return _export(run, list(overrides), which, output, report)


def _export(run: str, overrides: list[str], which: str | None, output: str | None, report: Report) -> dict[str, Any]:
    folder, job, record = RunFolder.find(run)
    fixed = [override for override in overrides if not override.startswith(_MAY_CHANGE)]
    if fixed:
        raise JobError(f"{fixed[0].partition('=')[0]}: an export takes only export.*, model.path and model.init_from.")
    refuse_secrets("--output", output)
    changed = load_job(job, overrides)
    is_uploaded = any(override.startswith("export.hub=") for override in overrides)  # the run's own names its result
    with storage_errors(folder.path):
        settings = job.export if changed.export.checkpoint == "auto" else changed.export
        catalog = Catalog(folder.checkpoints, record.id)
        if folder.result() and all(each.damage for each in catalog.newest_first()):
            raise _nothing_to_export(folder, job)
        checkpoint = _choose(catalog, job, which or settings.checkpoint, report)
        assert checkpoint.manifest
        source, _ = source_of(changed, recorded=Recorded.start_of(record, job.model))
        result = folder.result()
        target = _target(folder, checkpoint.step, output, job, changed)
        is_restored = target == folder.path and changed.export.dtype == job.export.dtype  # with the same weights
        replaced = [target / name for name in exported_folders(changed) if (target / name).exists()]
        if replaced and not is_restored:
            refuse_if_needed(
                folder.path, replaced, f"--output: this would replace {replaced[0]}", "Give another folder"
            )
    if is_uploaded:
        check_access(changed)
    with storage_errors(target):
        history = History.of(job, checkpoint.manifest.initial, checkpoint.lines())
        stop_ids = tuple(checkpoint.manifest.stop_ids)
        own_dtype = job.export.dtype
        job = job.derived(export=changed.export.model_dump())
        export = Export(job, source, Base.of(source), stop_ids, history, target, lambda: None)
        if result and result.metrics.get("exported_step") == checkpoint.step:
            export = _like_the_runs_own(export, ExportScores.in_result(result.metrics), folder, own_dtype)
        write_from_checkpoint(export, checkpoint)
    folders = {name: str(target / name) for name in exported_folders(job)}
    if is_uploaded:
        upload(changed.export, [target / name for name in exported_folders(job)], report)
    return {"step": checkpoint.step, "model": None, "adapter": None, **folders}


def write_from_checkpoint(export: Export, checkpoint: Checkpoint) -> Written:
    return write_export(export, _tuned_weights(export, TensorReader(checkpoint)))


def _like_the_runs_own(export: Export, scores: ExportScores | None, folder: RunFolder, own_dtype: str) -> Export:
    """Makes an export of the step that the run exported have the same weights, unless it asks for another type."""
    if export.job.export.dtype != own_dtype:
        return export
    if export.folder == folder.path:
        missing = {each.name for each in folder.missing_exports(export.job)}
        intact = tuple(name for name in exported_folders(export.job) if name not in missing)
        export = replace(export, intact=intact, is_format_1=scores is None)
    if scores is None:
        return export
    job = export.job.derived(export={"dtype": scores.dtype}) if scores.widened_from else export.job
    return replace(export, job=job, scores=scores)


def _nothing_to_export(folder: RunFolder, job: Job) -> JobError:
    missing = folder.missing_exports(job)
    remedy = f"restore {missing[0]} from a backup" if missing else f"use the export in {folder.path}"
    return JobError(
        f"{folder.checkpoints}: the run has finished, and has no whole checkpoint left to export; {remedy}, "
        "or train the run again with --fresh."
    )


def _choose(catalog: Catalog, job: Job, which: str, report: Report) -> Checkpoint:
    found = catalog.newest_first()
    kept = [each for each in found if not each.damage]
    if not kept:
        raise JobError(f"{catalog.folder}: there is no checkpoint that is whole; run the train command again.")
    if which == "best":
        last = _choose(catalog, job, "last", report)
        best_first = History.of(job, {}, last.lines()).best_first()
        wanted = [each for step in best_first for each in found if each.step == step]
        if not wanted:
            raise JobError("--checkpoint: no kept checkpoint was evaluated, so none is best; use last.")
    else:
        wanted = [each for each in found if which == "last" or (which.isdecimal() and each.step == int(which))]
    for checkpoint in wanted:
        damage = checkpoint.damage or checkpoint.checksum_damage()
        if not damage:
            return checkpoint
        report(Notice(f"Skipping the checkpoint {checkpoint.location.name}: {damage}."))
    steps = sorted({each.step for each in kept})
    raise JobError(f"--checkpoint: {which} is not kept, or is damaged; use {either(['last', 'best', *steps])}.")


def _target(folder: RunFolder, step: int, output: str | None, job: Job, changed: Job) -> Location:
    """Returns where to export. The run's folder only gets its own export back, so no other step passes for it."""
    if output:
        target = Location.of(output)
        taken = [name for name in ("model", "adapter") if (target / name).exists()]
        if taken:
            raise JobError(f"--output: {target / taken[0]} already exists; choose another folder, or remove that.")
        return target
    result = folder.result()
    is_missing = folder.missing_exports(job) and folder.missing_exports(changed)
    if result and step == result.metrics.get("exported_step") and is_missing:
        return folder.path
    return folder.path / "exports" / f"step-{step}"


def _tuned_weights(export: Export, reader: TensorReader) -> TunedWeights:
    method = tuning_method_for(export.job, export.source)
    model = Base.of(export.source).model
    transformed(Build(Purpose.EXPORT, model, export.source, method, torch.float32))
    parameters = dict(model.named_parameters(remove_duplicate=False))
    saved_names = {parameter: name for name, parameter in model.named_parameters()}  # a tied weight is saved once

    statistics = running_statistics(model) if export.job.model.batch_norm == "batch" else {}

    def read_trained(name: str, dtype: torch.dtype) -> torch.Tensor:
        if name in statistics:
            reader.fill({"model": {name: statistics[name]}})
            return statistics[name].to(dtype)
        if name not in parameters:  # a buffer
            return export.base.weights.read(name).to(dtype)
        tensor = torch.empty(parameters[name].shape, dtype=torch.float32)
        reader.fill({"model": {saved_names[parameters[name]]: tensor}})
        return tensor.to(dtype)

    return method.tuned_weights(export.base, model, read_trained)
