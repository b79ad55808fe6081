"""A frozen model beside the one that trains: a teacher, or a reference."""

from dataclasses import dataclass

from raytrain_app.config.schema.job import JobT, ModelSection
from raytrain_app.model.load.source import ModelSource


@dataclass(frozen=True)
class FrozenModel:
    key: str  # the job's key that names it
    model: ModelSection
    source: ModelSource
    packed: bool

    @property
    def is_teacher(self) -> bool:
        return self.key == "objective.teacher"

    def job_like(self, job: JobT) -> JobT:
        """Returns a job that loads this model in the layout and precision of `job`."""
        return job.derived(
            model=dict(self.model) | {"batch_norm": "frozen"},
            parallel={"wrap": "block", "reshard": True},
            train={"compile": False, "balancing_loss": 0.0},
        )
