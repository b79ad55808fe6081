"""Runs of an earlier format. Each keeps the defaults that it began with."""

from typing import Any

from raytrain_app.config.schema.job import Job
from raytrain_app.config.schema.objective import SINGLE_LABEL
from raytrain_app.config.support import IMAGES, VISION_LANGUAGE, Combination
from raytrain_app.run.migrations.rules import (
    accounts_for_columns,
    limits_replies_by_the_data,
    reads_every_kind_of_label,
    reads_images_under_every_objective,
)

_SIMPO_BETA = 0.1
_MAX_NEW_TOKENS = 128


def from_format_1(stored: dict[str, Any]) -> dict[str, Any]:
    """Returns the content of a job.yaml with format 1's behaviour written out, wherever a default has changed since."""
    migrated = {key: dict(value) if isinstance(value, dict) else value for key, value in stored.items()}
    model = migrated.setdefault("model", {})
    evaluation = migrated.setdefault("eval", {})
    export = migrated.setdefault("export", {})
    migrated.setdefault("data", {}).setdefault("special_tokens", "keep")
    model.setdefault("batch_norm", "frozen")
    if isinstance(model.get("lora"), dict):
        model["lora"] = {"train_tokens": [], **model["lora"]}
    best = evaluation.setdefault("best", "loss")
    is_lower_better = f"_{best}".endswith(("loss", "perplexity", "_kl"))
    evaluation.setdefault("direction", "min" if is_lower_better else "max")
    export.setdefault("checkpoint", "last")
    objective = migrated.get("objective")
    if not isinstance(objective, dict):
        objective = {"kind": objective}
    if objective.get("kind") == "simpo":
        migrated["objective"] = objective | {"beta": objective.get("beta") or _SIMPO_BETA}
    return migrated


def with_problem_type(stored: dict[str, Any]) -> dict[str, Any]:
    """Returns the content of a job.yaml, in which a classifier from before `objective.problem_type` has one label."""
    objective = stored.get("objective")
    if not isinstance(objective, dict) or objective.get("kind") != "classify" or objective.get("problem_type"):
        return stored
    return stored | {"objective": objective | {"problem_type": SINGLE_LABEL}}


def with_first_classes(job: Job, earlier: Job, tokenisation: int) -> Job:
    """Keeps a classifier on the classes that it began with, if its labels would now be read in another way."""
    objective = job.objective_settings
    names = objective.class_names or earlier.objective_settings.class_names
    if reads_every_kind_of_label(tokenisation) or objective.head != "classes" or not names:
        return job
    return job.derived(objective={"labels": names, "problem_type": objective.head_problem_type})


def compared_vision(job: Job) -> str:
    """Returns `model.vision` for a run's identity. A stored run with `auto` began before the key was resolved."""
    return "none" if job.model.vision == "auto" else job.model.vision


def with_first_defaults(job: Job, first_format: int, tokenisation: int) -> Job:
    """Returns the job that continues a run, given the job file that began it and the rules that it began under."""
    if not accounts_for_columns(tokenisation) and job.data.special_tokens == "error":
        job = job.derived(data={"special_tokens": "keep"})
    if not limits_replies_by_the_data(tokenisation) and job.eval.max_new_tokens == "auto":
        job = job.derived(eval={"max_new_tokens": _MAX_NEW_TOKENS})
    if first_format > 1:
        return job
    if job.export.checkpoint == "auto":
        job = job.derived(export={"checkpoint": "last"})
    if job.model.batch_norm == "auto":
        job = job.derived(model={"batch_norm": "frozen"})
    objective = job.objective_settings
    if objective.kind == "simpo" and "beta" not in objective.model_fields_set:
        job = job.derived(objective={"beta": _SIMPO_BETA})
    return job


def trained_vision(job: Job, tokenisation: int) -> str:
    """Returns `model.vision` for a finished run's export. Objectives that read no images once left it at `auto`."""
    kind = job.objective_settings.kind
    reads_images = kind == "sft"
    if reads_images_under_every_objective(tokenisation):
        reads_images = Combination(kind, VISION_LANGUAGE, IMAGES).is_supported
    return job.model.vision if reads_images else compared_vision(job)
