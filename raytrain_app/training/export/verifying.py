"""The end of a run: its export is loaded from its files and scored, and is widened if it has lost too much."""

import gc
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
import torch.distributed as dist

from raytrain_app.config.schema.job import ModelSection
from raytrain_app.errors import RunError
from raytrain_app.model.load.base import DTYPES, Base
from raytrain_app.model.load.files import ADAPTER, MODEL, Files, find_files
from raytrain_app.objectives.step import References
from raytrain_app.parallel.mesh import on_rank_zero, waiting_for_all
from raytrain_app.planning.room import fits_every_worker
from raytrain_app.reporting.amounts import figure
from raytrain_app.reporting.card import model_card
from raytrain_app.reporting.events import Notice
from raytrain_app.reporting.export_scores import ExportScores
from raytrain_app.run.ownership import rewrite_card
from raytrain_app.training.checkpoints.catalog import Catalog
from raytrain_app.training.export.files import Export, Written
from raytrain_app.training.export.from_checkpoint import write_from_checkpoint
from raytrain_app.training.export.from_workers import export
from raytrain_app.training.export.scoring import Sample, SampleScores, falls_short, score
from raytrain_app.training.metrics.history import History
from raytrain_app.training.metrics.starts import Starts
from raytrain_app.training.preflight import Attempt
from raytrain_app.training.spec import RunSpec
from raytrain_app.training.worker import Host, QuietHost, Worker

_TRIES = 2  # at scoring, after which a run finishes without it
_MEMORY_MARGIN = 1.25

StartWorker = Callable[[RunSpec, Host], Worker]


@dataclass(frozen=True)
class Exported:
    """All that is needed of a trained model after its export, so that the model itself can be freed."""

    spec: RunSpec
    history: History  # up to the exported step
    written: Written
    sample: Sample
    trained: SampleScores
    references: References
    scored: str  # model or adapter

    @classmethod
    def by(cls, worker: Worker, history: History, attempt: Attempt) -> "Exported":
        """Writes the export, and scores the trained model. This is a collective."""
        written = export(worker, history, attempt.refuse_if_replaced)
        sample = Sample.of(worker.spec)
        trained = score(worker, sample.examples(worker.spec), in_parts=not written.is_exact)
        has_model = "model" in written.subjects and (written.is_exact or _merged_model_fits(worker))
        scored = "model" if has_model else "adapter"
        return cls(worker.spec, history, written, sample, trained, worker.references, scored)


def verify(exported: Exported, host: Host, attempt: Attempt, start_worker: StartWorker) -> ExportScores:
    """Returns the scores of the export as it is left, and puts them in its card. This is a collective."""
    trained = exported.trained.metrics
    sample = exported.sample
    exact = ExportScores(exported.written.dtype, exported.scored, sample.data, len(sample.rows), None, trained, trained)
    scores = exact
    if not exported.written.is_exact:
        if on_rank_zero(lambda: Starts(attempt).count_scoring()) > _TRIES:
            _say(
                host, f"Warning: the export is not scored, since {_TRIES} tries were cut short; use raytrain evaluate."
            )
            return ExportScores(exact.dtype)
        loaded = _score_files(exported, host, start_worker)
        scores = replace(exact, exported=loaded.metrics)
        main = loaded.main
        values = f"{figure(loaded.metrics[main])}, and the trained model's is {figure(trained[main])}"
        _say(host, f"On {scores.sample}, the {scores.dtype} export's {main} is {values}.")
        if falls_short(loaded, exported.trained, sample.gain(exported.history, exported.trained)):
            if exported.spec.job.export.dtype == "auto":
                return _widen(exported, replace(exact, dtype="fp32", widened_from=exact.dtype), host, attempt)
            _say(
                host,
                "Warning: that export.dtype loses part of what was learned; try raytrain export export.dtype=fp32.",
            )
    if dist.get_rank() == 0:
        history = exported.history
        subject = exported.written.subjects[exported.scored]
        card = model_card(exported.spec.job, subject, history.initial, history.lines, scores)
        attempt.refuse_if_replaced()
        rewrite_card(attempt.folder.path / exported.scored, card)
    return scores


def _merged_model_fits(worker: Worker) -> bool:
    """Tells whether every worker has room for the merged model, which only QLoRA has not shown.

    This is a collective.
    """
    execution = worker.execution
    if not worker.job.model.quantize:
        return True
    bytes_per_parameter = _MEMORY_MARGIN * DTYPES[execution.precision].itemsize / worker.mesh.layout.shards
    device = torch.device("cpu") if execution.offload else worker.mesh.device
    return fits_every_worker(worker.spec.source, bytes_per_parameter, device, worker.host.node, worker.mesh.host_group)


def _score_files(exported: Exported, host: Host, start_worker: StartWorker) -> SampleScores:
    gc.collect()  # the trained model refers to itself, and there may be no room for two
    files = None
    with waiting_for_all():  # fingerprinting reads all the weights
        if dist.get_rank() == 0:
            kind = MODEL if exported.scored == "model" else ADAPTER
            files = find_files("storage", str(exported.spec.folder.path / exported.scored), kind)
    files = on_rank_zero(lambda: files)
    assert files
    worker = start_worker(_spec_of_export(exported, files), QuietHost(host))
    worker = replace(worker, references=exported.references)
    with worker.resources:
        scores = score(worker, exported.sample.examples(exported.spec))
    files.delete_copy()
    return scores


def _spec_of_export(exported: Exported, files: Files) -> RunSpec:
    """Returns the spec that loads the export for evaluation, in the run's own layout and precision."""
    spec = exported.spec
    job = spec.job.derived(train={"compile": False, "balancing_loss": 0.0}, model={"batch_norm": "frozen"})
    source = replace(spec.source, has_new_classes=False, trains_tower=False)
    if exported.scored == "adapter":
        source = replace(source, adapter=files)
    else:
        source = replace(source, files=files, adapter=None, quantization=None, added_tokens=())
        frozen = ModelSection(path=files.location, freeze=["*"], vision=job.model.vision, batch_norm="frozen")
        job = job.derived(model=frozen)
    sampled = spec.eval if exported.sample.data == "eval" else spec.train  # a back end may size its batches from this
    return replace(spec, job=job, source=source, train=None, eval=sampled, earlier=None)


def _widen(exported: Exported, scores: ExportScores, host: Host, attempt: Attempt) -> ExportScores:
    """Exports the checkpoint again in fp32, which holds the trained weights exactly."""
    _say(host, f"{scores.widened_from} loses part of what was learned, so the export is written again in fp32.")
    spec = exported.spec
    history = exported.history
    with waiting_for_all():
        if dist.get_rank() == 0:
            kept = Catalog(spec.folder.checkpoints, spec.record.id).newest_first()
            checkpoint = next((each for each in kept if each.step == history.step and not each.damage), None)
            if checkpoint is None:
                raise RunError(f"The checkpoint of step {history.step} has gone; run the same command again.")
            job = spec.job.derived(export={"dtype": "fp32"})
            base = Base.of(spec.source)
            refuse = attempt.refuse_if_replaced
            wide = Export(job, spec.source, base, spec.stop_ids, history, spec.folder.path, refuse, scores)
            write_from_checkpoint(wide, checkpoint)
    return scores


def _say(host: Host, text: str) -> None:
    if dist.get_rank() == 0:
        host.report(Notice(text))
