"""What the driver hands to every worker."""

import platform
from dataclasses import dataclass, field, replace
from importlib import metadata
from typing import Any

from raytrain_app.config.resolved import Execution, ResolvedJob
from raytrain_app.config.schema.job import Job
from raytrain_app.data.chat.replies.reply_format import ReplyFormat
from raytrain_app.data.dataset import Examples
from raytrain_app.episodes.agent import Agent
from raytrain_app.model.load.frozen import FrozenModel
from raytrain_app.model.load.source import ModelSource
from raytrain_app.model.transforms.tuning import tuning_method_for
from raytrain_app.model.transforms.tuning.inference import ForInference
from raytrain_app.model.transforms.tuning.method import TuningMethod
from raytrain_app.objectives.base import Objective
from raytrain_app.reporting.stored_run import DataSummary
from raytrain_app.run.folder import Record, RunFolder
from raytrain_app.storage.location import Location
from raytrain_app.training.evaluation.own_metrics import OwnMetrics
from raytrain_app.training.optim import Optimizer
from raytrain_app.training.rewards import EvalRewards, OnlineRewards

_LIBRARIES = ("raytrain", "torch", "transformers", "tokenizers", "peft", "ray")


@dataclass(frozen=True)
class RunSpec:
    job: ResolvedJob
    record: Record
    folder: RunFolder
    source: ModelSource
    objective: Objective[Any]
    optimizer: Optimizer
    packed: bool
    train: Examples | None  # None when the model only predicts or is evaluated
    eval: Examples | None
    stop_ids: tuple[int, ...]  # the tokens that end the data's replies
    added_ids: tuple[int, ...]  # the tokenizer's added tokens that the training data uses
    earlier: Job | None = None  # the job as the previous attempt resolved it
    reply_format: ReplyFormat = field(default_factory=ReplyFormat)
    own_metrics: OwnMetrics | None = None
    frozen: FrozenModel | None = None  # a teacher, or a reference that is not the model that this job loads
    rewards: EvalRewards | None = None  # if a metric of the evaluation needs them
    online_rewards: OnlineRewards | None = None
    agent: Agent | None = None  # if replies are episodes with tools or an environment
    data: dict[str, DataSummary] = field(default_factory=dict)  # of train and eval, for the report

    def executed_as(self, execution: Execution) -> "RunSpec":
        return replace(self, job=self.job.derived(**execution.by_section()))

    def of_frozen_model(self) -> "RunSpec":
        """Returns the spec that loads the frozen model. A teacher reads the micro-batches of the model that trains."""
        assert self.frozen
        packed = self.packed if self.frozen.is_teacher else self.frozen.packed
        job = self.frozen.job_like(self.job)
        return replace(self, job=job, source=self.frozen.source, packed=packed, train=None, frozen=None)

    @property
    def token_files(self) -> list[Location]:
        return [examples.file for examples in (self.train, self.eval) if examples is not None]

    @property
    def teacher(self) -> FrozenModel | None:
        return self.frozen if self.frozen and self.frozen.is_teacher else None

    @property
    def generates(self) -> bool:
        """Tells whether an evaluation generates replies."""
        return bool(self.job.evaluates_replies or self.own_metrics)

    @property
    def tuning_method(self) -> TuningMethod:
        method = tuning_method_for(self.job, self.source)
        return ForInference(method) if self.train is None else method


def library_versions() -> dict[str, str]:
    installed = {name: found.version for name in _LIBRARIES for found in metadata.distributions(name=name)}
    return {"python": platform.python_version(), **installed}
