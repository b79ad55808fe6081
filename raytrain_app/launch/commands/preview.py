"""Previewing a job's data. It runs no workers, so it needs no local Ray and no launcher."""

from datetime import date
from typing import Any

from raytrain_app.config.schema.job import Job
from raytrain_app.launch.commands.context import token_cache
from raytrain_app.launch.parallel_map import parallel_map
from raytrain_app.prepare.data import prepare_inputs
from raytrain_app.prepare.pipeline import open_vocabulary
from raytrain_app.prepare.stages import with_earlier_stage
from raytrain_app.reporting.preview import describe_data
from raytrain_app.reporting.progress import ProgressView
from raytrain_app.run.leases import Lease
from raytrain_app.storage.location import Location


def preview_data(job: Job) -> dict[str, Any]:
    """Tokenises the job's data into the token cache, and describes the examples."""
    storage = Location.of(job.storage)
    with ProgressView() as view, Lease(storage, "data") as lease:
        lease.hold([token_cache(storage)])
        model = open_vocabulary(with_earlier_stage(job, view.show))
        config = model.source.config()
        inputs = prepare_inputs(model.job, config, model.vocabulary, date.today(), view.show, parallel_map)
        return describe_data(inputs.job, inputs.examples, inputs.prepared, model.tokenizer)
