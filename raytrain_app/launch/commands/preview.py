"""Previewing a job's data. It runs no workers, so it needs no local Ray and no launcher."""

from typing import Any

from raytrain_app.config.schema.job import Job
from raytrain_app.launch.commands.context import token_cache
from raytrain_app.launch.parallel_map import parallel_map
from raytrain_app.prepare.online.trial import try_rewards
from raytrain_app.prepare.run import prepare_preview
from raytrain_app.reporting.preview import describe_data
from raytrain_app.reporting.progress import ProgressView
from raytrain_app.run.leases import Lease
from raytrain_app.storage.location import Location
from raytrain_app.training.export.hub.upload import refuse_an_input


def preview_data(job: Job) -> dict[str, Any]:
    """Checks the job, tokenises its data into the token cache, and describes the examples."""
    refuse_an_input(job)
    storage = Location.of(job.storage)
    with ProgressView() as view, Lease(storage, "data") as lease:
        lease.hold([token_cache(storage)])
        model, inputs, spec = prepare_preview(job, view.show, parallel_map)
        described = describe_data(inputs.job, inputs.examples, inputs.prepared, model.tokenizer)
        rewards = try_rewards(spec)
        return described | {"rewards": rewards} if rewards else described
