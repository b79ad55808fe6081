"""A run's memory settings, chosen for the memory that its workers really have."""

from collections import Counter
from collections.abc import Sequence, Set
from dataclasses import dataclass, replace
from functools import partial

from raytrain_app.config.resolved import Execution, open_keys
from raytrain_app.config.schema.fields import Auto
from raytrain_app.config.schema.job import Job
from raytrain_app.errors import JobError, first_line
from raytrain_app.planning.advice import WAITS_FOR_SAVES, changes_that_fit
from raytrain_app.planning.choices import ONE_PASS, Hardware, tokens_for_one_pass
from raytrain_app.planning.devices import usable
from raytrain_app.planning.display import describe_change
from raytrain_app.planning.estimates.footprint import Footprint, trace
from raytrain_app.planning.estimates.generation import UNSIZED_MICRO_TOKENS
from raytrain_app.planning.tuning import Estimate, Tuner
from raytrain_app.planning.workload import Workload
from raytrain_app.reporting.amounts import size
from raytrain_app.reporting.events import MemoryEstimated, Notice, Report
from raytrain_app.training.optim import state_bytes
from raytrain_app.training.spec import RunSpec

_MARGIN_AFTER_OOM = 0.8  # advice aims for this share of an estimate that seemed to fit, but ran out of memory


@dataclass(frozen=True)
class Sizing:
    execution: Execution
    model: Footprint | None  # None if the run only evaluates, or its model can't be traced
    saves_in_background: bool = True


def choose_memory_settings(
    spec: RunSpec, untuned: Execution, kept: Set[str], workers: Sequence[Hardware], report: Report
) -> Sizing:
    """Tunes the job's open keys. Those in `kept` have an earlier attempt's values, which stay if they fit."""
    if spec.train is None:
        return Sizing(_without_an_estimate(spec, untuned, kept), None)
    try:
        tuner = _tuner(spec, untuned, [worker.node for worker in workers])
    except Exception as error:  # whatever the model's own code raises; it may still train
        report(Notice(f"Warning: this model's memory can't be estimated ({first_line(error)})."))
        return Sizing(_without_an_estimate(spec, untuned, kept), None)

    per_node = Counter(worker.node for worker in workers if worker.device == "cpu")
    available = (worker.own_memory + worker.free_memory / (per_node[worker.node] or 1) for worker in workers)
    room = usable(min(available))
    fitting = _fitting_estimate(tuner, untuned, kept, room, report)
    estimate = tuner.with_speed_settings(fitting, open_keys(spec.job) - kept, room)
    sized = MemoryEstimated(fitting.execution, list(tuner.nodes), estimate.memory.peak, room)
    report(sized)
    if sized.peak > room and spec.job.model.batch_norm == "batch":
        raise JobError(f"{ONE_PASS}, which does not fit in memory. {_advice(spec, tuner, sized)}")
    if sized.peak > room:
        report(Notice(f"Warning: this may not fit. {_advice(spec, tuner, sized)}"))
    elif tuner.waits_for_saves(estimate):
        report(Notice(WAITS_FOR_SAVES))
    return Sizing(estimate.execution, tuner.model, estimate.saves_in_background)


def _without_an_estimate(spec: RunSpec, untuned: Execution, kept: Set[str]) -> Execution:
    job = spec.job
    keys = open_keys(job) - kept
    micro_tokens = UNSIZED_MICRO_TOKENS[untuned.device] if "micro_tokens" in keys else untuned.micro_tokens
    if spec.train is not None and job.model.batch_norm == "batch":
        asked: Auto | int = "auto" if "micro_tokens" in keys else untuned.micro_tokens
        example_tokens = int(spec.train.lengths()[0])
        micro_tokens = tokens_for_one_pass(job.train.batch_size, asked, untuned.workers, example_tokens)
    # Sharing prefixes needs dropout off. It is off in evaluation, but whether it is in training is not known here.
    has_no_dropout = spec.train is None or not job.objective_settings.uses_dropout
    share = has_no_dropout if "share_prefixes" in keys else untuned.share_prefixes
    return replace(
        untuned,
        micro_tokens=micro_tokens,
        share_prefixes=share and spec.packed and spec.source.kind.can_share_prefixes,
        compile=untuned.compile and spec.train is not None,
    )


def _fitting_estimate(tuner: Tuner, untuned: Execution, kept: Set[str], room: int, report: Report) -> Estimate:
    keys = open_keys(tuner.job)
    estimate = tuner.best(untuned, keys - kept, room)
    if estimate.memory.peak > room:
        retuned = tuner.best(untuned, keys, room)
        if retuned.memory.peak <= room:
            report(Notice("There is less memory than before, so the settings that are auto are chosen again."))
            return retuned
    return estimate


def advice_on_memory(spec: RunSpec, sized: MemoryEstimated) -> str:
    return _advice(spec, _tuner(spec, sized.execution, sized.nodes), sized)


def _tuner(spec: RunSpec, execution: Execution, nodes: Sequence[str]) -> Tuner:
    assert spec.train is not None
    model = _trace(spec, execution, spec.job)
    return Tuner(spec.job, model, Workload.of_examples(spec.job, spec.train), nodes)


def _trace(spec: RunSpec, execution: Execution, job: Job) -> Footprint:
    return trace(job, execution, spec.source, spec.packed, partial(state_bytes, spec.optimizer), spec.teacher)


def _advice(spec: RunSpec, tuner: Tuner, sized: MemoryEstimated) -> str:
    memory = tuner.best(sized.execution, set(), sized.room).memory  # like the changes, without a checkpoint's copy
    parts = memory.parts
    largest = max(parts, key=parts.__getitem__)
    needed = (
        f"A worker needs about {size(sized.peak)}, with room for {size(sized.room)}; "
        f"the most goes on {largest.replace('_', ' ')} ({size(parts[largest])})."
    )
    room = _MARGIN_AFTER_OOM * memory.peak if sized.peak <= sized.room else sized.room
    per_node = max(Counter(sized.nodes).values())
    changes = changes_that_fit(sized.execution, tuner, room, per_node, partial(_trace, spec, sized.execution))
    if not changes:
        return f"{needed} No train.micro_tokens or layout is enough; use shorter examples or larger devices."
    tries = ", or ".join(f"{describe_change(change)} ({size(change['peak_memory_bytes'])})" for change in changes)
    return f"{needed} Try {tries}."
