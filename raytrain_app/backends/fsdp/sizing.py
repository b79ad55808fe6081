"""A run's memory settings, chosen for the memory that its workers really have."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from raytrain_app.config.schema.job import Job, traits_of, updated
from raytrain_app.errors import JobError, first_line
from raytrain_app.model.kinds import architecture_of
from raytrain_app.planning.advice import changes_that_fit
from raytrain_app.planning.choices import ONE_PASS, Hardware, tokens_for_one_pass
from raytrain_app.planning.devices import usable
from raytrain_app.planning.display import describe_change
from raytrain_app.planning.estimates.footprint import Footprint, trace
from raytrain_app.planning.tuning import Estimate, Tuner
from raytrain_app.planning.workload import Workload
from raytrain_app.reporting.amounts import size
from raytrain_app.reporting.events import MemoryEstimated, Notice, Report
from raytrain_app.training.optim import state_bytes
from raytrain_app.training.spec import RunSpec

_UNSIZED_MICRO_TOKENS = {"cpu": 2048, "cuda": 4096}
_MARGIN_AFTER_OOM = 0.8  # advice aims for this share of an estimate that seemed to fit, but ran out of memory


@dataclass(frozen=True)
class Sizing:
    job: Job  # with every `auto` resolved
    model: Footprint | None  # None if the run only evaluates, or its model can't be traced


def choose_memory_settings(spec: RunSpec, job: Job, workers: Sequence[Hardware], report: Report) -> Sizing:
    if spec.train is not None:
        try:
            tuner = _tuner(spec, job, [worker.node for worker in workers])
        except Exception as error:  # whatever the model's own code raises; it may still train
            report(Notice(f"Warning: this model's memory can't be estimated ({first_line(error)})."))
        else:
            per_node = Counter(worker.node for worker in workers if worker.device == "cpu")
            memory = [worker.own_memory + worker.free_memory / (per_node[worker.node] or 1) for worker in workers]
            room = usable(min(memory))
            fitting = _fitting_estimate(tuner, job, spec.job, room, report)
            estimate = tuner.with_speed_settings(fitting, room)
            sized = MemoryEstimated(fitting.job, list(tuner.nodes), estimate.memory.peak, room)
            report(sized)
            if sized.peak > room and job.model.batch_norm == "batch":
                raise JobError(f"{ONE_PASS}, which does not fit in memory. {_advice(spec, tuner, sized)}")
            if sized.peak > room:
                report(Notice(f"Warning: this may not fit. {_advice(spec, tuner, sized)}"))
            return Sizing(estimate.job, tuner.model)
    defaults = {"micro_tokens": _UNSIZED_MICRO_TOKENS[job.parallel.device], "recompute": "none"}
    if spec.train is not None and job.model.batch_norm == "batch":
        defaults["micro_tokens"] = tokens_for_one_pass(job, len(workers), int(spec.train.lengths()[0]))
    chosen = {key: defaults[key] for key in defaults if getattr(job.train, key) == "auto"}
    # Sharing prefixes needs dropout off. It is off in evaluation, but whether it is in training is not known here.
    has_no_dropout = spec.train is None or not traits_of(job).uses_dropout
    share = has_no_dropout if job.train.share_prefixes == "auto" else job.train.share_prefixes
    can_share = spec.packed and architecture_of(spec.source.config()).can_share_prefixes
    chosen["compile"] = spec.train is not None and job.train.compile is True
    return Sizing(updated(job, train={**chosen, "share_prefixes": share and can_share}), None)


def _fitting_estimate(tuner: Tuner, job: Job, asked: Job, room: int, report: Report) -> Estimate:
    """Keeps an earlier attempt's choices, which `job` has where `asked` has `auto`, unless only others would fit."""
    estimate = tuner.best(job, room)
    if estimate.memory.peak > room:
        retuned = tuner.best(updated(job, train=asked.train.model_dump(include={"micro_tokens", "recompute"})), room)
        if retuned.memory.peak <= room:
            report(Notice("There is less memory than before, so micro_tokens and recompute are chosen again."))
            return retuned
    return estimate


def advice_on_memory(spec: RunSpec, sized: MemoryEstimated) -> str:
    return _advice(spec, _tuner(spec, sized.job, sized.nodes), sized)


def _tuner(spec: RunSpec, job: Job, nodes: Sequence[str]) -> Tuner:
    assert spec.train is not None
    return Tuner(_trace(spec, job), Workload.of_examples(job, spec.train), nodes)


def _trace(spec: RunSpec, job: Job) -> Footprint:
    return trace(job, spec.source, spec.packed, partial(state_bytes, spec.optimizer), spec.teacher)


def _advice(spec: RunSpec, tuner: Tuner, sized: MemoryEstimated) -> str:
    parts = tuner.best(sized.job, sized.room).memory.parts
    largest = max(parts, key=parts.__getitem__)
    needed = (
        f"A worker needs about {size(sized.peak)}, with room for {size(sized.room)}; "
        f"the most goes on {largest.replace('_', ' ')} ({size(parts[largest])})."
    )
    room = _MARGIN_AFTER_OOM * sized.peak if sized.peak <= sized.room else sized.room
    changes = changes_that_fit(sized.job, tuner, room, max(Counter(sized.nodes).values()), partial(_trace, spec))
    if not changes:
        return f"{needed} No train.micro_tokens or layout is enough; use shorter examples or larger devices."
    tries = ", or ".join(f"{describe_change(change)} ({size(change['peak_memory_bytes'])})" for change in changes)
    return f"{needed} Try {tries}."
