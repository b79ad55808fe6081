"""A job's plan, from its model's config and a sample of its data. No weights are read, and no worker starts."""

from contextlib import nullcontext, suppress
from dataclasses import replace

from raytrain_app.backends import backend_for
from raytrain_app.backends.planning import JobToPlan
from raytrain_app.config.schema.job import Job
from raytrain_app.config.support import UnsupportedError
from raytrain_app.errors import AmbiguousDataError, JobError
from raytrain_app.planning.devices import known_device, named_device
from raytrain_app.planning.estimates.rewards import notes_on_reward_models
from raytrain_app.planning.plan import Plan
from raytrain_app.prepare.model import can_pack_with, method_notes
from raytrain_app.prepare.pipeline import open_model, with_settings_from_rows
from raytrain_app.prepare.remote_rows import FirstRows, copying_first_rows
from raytrain_app.prepare.sampling import StatedSize, first_rows, sampled_workload
from raytrain_app.prepare.stages import with_earlier_stage

_NOTHING = StatedSize()


def with_settings_from_first_rows(job: Job) -> Job:
    """Fills in what follows from the start of the training data, or returns the job if that can't be read here."""
    try:
        return with_settings_from_rows(job, first_rows(job))
    except (UnsupportedError, AmbiguousDataError):
        raise
    except JobError:
        return job


def make_plan(job: Job, device_name: str | None, stated: StatedSize = _NOTHING, reads_remote: bool = False) -> Plan:
    """Plans the job. With `reads_remote`, the start of remote data is downloaded, unless its length is `stated`."""
    device_name = device_name or (known_device(job.cluster.gpu) if job.parallel.device in ("auto", "cuda") else None)
    device = named_device(device_name) if device_name else None
    kind = device.kind if device and device.kind else job.parallel.device
    planner = backend_for(kind).planner(job, device)
    job = planner.job
    with suppress(JobError):  # a plan may be made before the earlier stage has run
        job = with_earlier_stage(job, lambda _: None)
    copies = reads_remote and not stated.tokens
    with copying_first_rows(job) if copies else nullcontext(FirstRows(job, {})) as start:
        # If the rows can't be read, `sampled_workload` says why.
        job = with_settings_from_first_rows(start.job).derived(data={"train": job.data.train})
        model = open_model(job, None, weights=False)
        job = model.job
        source = model.source
        workload, guesses = sampled_workload(job, source.config(), model.vocabulary, start, stated)

    notes = [*planner.notes, *method_notes(job, source), *notes_on_reward_models(job)]
    packed = can_pack_with(job.parallel, source, model.frozen, notes.append, first_layers_only=True)
    plan = planner.plan(JobToPlan(job, source, model.frozen, packed, workload))
    return replace(plan, notes=[*notes, *plan.notes, *guesses])
