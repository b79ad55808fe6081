"""What a back end is given to make a plan."""

from dataclasses import dataclass
from functools import partial
from typing import Protocol

from raytrain_app.config.resolved import Execution
from raytrain_app.config.schema.job import Job
from raytrain_app.errors import JobError, first_line
from raytrain_app.model.load.frozen import FrozenModel
from raytrain_app.model.load.source import ModelSource
from raytrain_app.planning.estimates.footprint import Footprint, trace
from raytrain_app.planning.plan import Plan
from raytrain_app.planning.workload import Workload
from raytrain_app.training.optim import optimizer_for, state_bytes


@dataclass(frozen=True)
class JobToPlan:
    """A job whose model has been checked, and whose first steps have been sampled."""

    job: Job
    source: ModelSource
    frozen: FrozenModel | None
    packed: bool
    workload: Workload

    def footprint(self, execution: Execution, job: Job | None = None) -> Footprint:
        """Measures the model without its weights. Another `job` may train it by another method."""
        job = job or self.job
        teacher = self.frozen if self.frozen and self.frozen.is_teacher else None
        optimizer_bytes = partial(state_bytes, optimizer_for(job.train.optimizer))
        try:
            return trace(job, execution, self.source, self.packed, optimizer_bytes, teacher)
        except JobError:
            raise
        except Exception as error:  # whatever the model's own code raises
            raise JobError(
                f"model.path: this model can't be sized without its weights ({first_line(error)}); "
                "train a step, and read peak_memory_bytes in metrics.jsonl."
            ) from None


class Planner(Protocol):
    """Making a planner places the workers, so a layout that can't be placed is refused before the model is read."""

    job: Job  # with its workers and its device placed
    notes: list[str]  # on that placement

    def plan(self, subject: JobToPlan) -> Plan: ...
