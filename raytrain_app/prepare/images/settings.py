"""Refuses the settings that only images would use, in a job that has none."""

from raytrain_app.config.schema.job import Job
from raytrain_app.errors import JobError
from raytrain_app.model.kinds.towers import patterns_of_towers
from raytrain_app.model.load.source import ModelSource


def refuse_settings_for_images(job: Job, source: ModelSource) -> None:
    """Raises `JobError` if a job that shows its model no images has a setting that only images would use."""
    fix = "remove it, or check data.image and model.vision"
    if job.model.processor:
        raise JobError(f"model.processor: this job trains on no images, so it would have no effect; {fix}.")
    if job.model.lora and not source.adapter:  # an adapter that is continued keeps its modules
        unreached = patterns_of_towers(source, job.model.lora.also_train)
        if unreached:
            raise JobError(f"model.lora.also_train: text never reaches {unreached[0]}, so it would not learn; {fix}.")
