"""Exact, packed FSDP fine-tuning of Hugging Face models on Ray Train.

The names in `__all__` are public. Every submodule is internal.
"""

from raytrain_app.api import audit, evaluate, plan, predict, sweep, train
from raytrain_app.config.loading import load_job
from raytrain_app.config.schema.job import Job
from raytrain_app.errors import JobError, RaytrainError, RunError
from raytrain_app.planning.plan import Plan
from raytrain_app.reporting.callbacks import Callback
from raytrain_app.run.folder import Result
from raytrain_app.tools.sweep.results import SweepResult
from raytrain_app.training.evaluation.own_metrics import Metric

__all__ = [
    "Callback",
    "Job",
    "JobError",
    "Metric",
    "Plan",
    "RaytrainError",
    "Result",
    "RunError",
    "SweepResult",
    "audit",
    "evaluate",
    "load_job",
    "plan",
    "predict",
    "sweep",
    "train",
]
