"""The whole job file, and the rules that span its sections."""

from collections.abc import Mapping
from typing import Annotated, Any, Self, TypeVar

from pydantic import Field, PlainSerializer, ValidationError, model_validator

from raytrain_app.config.registry import OBJECTIVES
from raytrain_app.config.schema.cluster import ClusterSection
from raytrain_app.config.schema.data import DataSection, listed
from raytrain_app.config.schema.evaluation import BUILT_IN_SCORES, EvalSection, SamplingSection
from raytrain_app.config.schema.fields import Count, Section, Text, field
from raytrain_app.config.schema.model import ModelSection
from raytrain_app.config.schema.objective import ObjectiveName, ObjectiveSettings, default_settings
from raytrain_app.config.schema.online import OnlineSettings
from raytrain_app.config.schema.outputs import CheckpointSection, ExportSection, ReportSection
from raytrain_app.config.schema.parallel import ParallelSection
from raytrain_app.config.schema.rewards import RewardList, reward_entries
from raytrain_app.config.schema.train import TrainSection
from raytrain_app.config.support import IMAGES, VISION_LANGUAGE, Combination
from raytrain_app.errors import either


def _keys_of(value: Any) -> Any:
    """Returns a section as a dict, and anything else as it is. An objective's defaults are left out."""
    if isinstance(value, ObjectiveSettings):
        return {"kind": value.kind, **value.model_dump(exclude_unset=True)}
    return dict(value) if isinstance(value, Section) else value


# Its defaults are not dumped, so that an override of `objective.kind` does not inherit another kind's.
_Objective = Annotated[ObjectiveSettings, PlainSerializer(_keys_of)]


class Job(Section):
    """A job as the user wrote it, which is never changed. `load_job` builds one, and turns mistakes into `JobError`."""

    name: Annotated[str, Field(pattern=r"^\w[\w .+=@,()-]*$", max_length=128)] = field(
        "run", "a folder name made of letters, digits, dots, dashes and underscores"
    )
    storage: Text = field("~/ray_results", "a folder or a URI")
    seed: Annotated[int, Field(ge=0, lt=2**63)] = field(0, "a whole number from 0 up")
    objective: ObjectiveName | _Objective = field(
        "sft", f"{either(OBJECTIVES)}, or a mapping such as {{kind: dpo, beta: 0.1}}"
    )
    model: ModelSection
    data: DataSection
    train: TrainSection = TrainSection()
    parallel: ParallelSection = ParallelSection()
    checkpoint: CheckpointSection = CheckpointSection()
    eval: EvalSection = EvalSection()
    sampling: SamplingSection = SamplingSection()
    export: ExportSection = ExportSection()
    report: ReportSection = ReportSection()
    profile: Count | list[Count] | None = field(None, "a step, a list of steps such as [3, 4], or null")
    cluster: ClusterSection = ClusterSection()

    @model_validator(mode="after")
    def _best_is_measured(self) -> "Job":
        metrics = meanings_of_best(self)
        main = self.objective_settings.main_metric
        own = [main, *self.objective_settings.eval_metrics, *self.eval.reward_metrics]
        if self.eval.best == "auto" or not set(own).isdisjoint(metrics):
            return self
        needed = next(filter(None, map(BUILT_IN_SCORES.get, metrics)), None)
        needed = needed or next((name for name in metrics if name.startswith("pass@")), None)
        if needed in self.eval.metrics:
            return self
        if self.online and any(name.startswith("rewards/") for name in metrics):  # checked with the rewards
            return self
        has_functions = any(":" in metric for metric in self.eval.metrics)
        if has_functions and not needed:  # a user's function may report a score of any name
            return self
        fix = f"add {needed} to eval.metrics"
        if needed in (None, "loss"):
            scores = [name for name in BUILT_IN_SCORES if name != "loss"]
            fix = f"use {either([main, *scores, *own[1:]])}"
        raise ValueError(f"eval.best: {self.eval.best} is not measured; {fix}.")

    @model_validator(mode="after")
    def _can_score_samples(self) -> "Job":
        sampling = self.sampling
        objective = self.objective_settings
        for key in ("n", "rewards"):
            if not objective.generates and getattr(sampling, key) != getattr(SamplingSection(), key):
                raise ValueError(f"sampling.{key}: {objective.model_name} generates nothing; remove it.")
        if sampling.keep != "all" and not (sampling.rewards or self.online):
            raise ValueError(
                f"sampling.rewards: keep: {sampling.keep} chooses by reward; give one, such as [exact_match]."
            )
        if "reward" in self.eval.metrics and not (sampling.rewards or self.online):
            raise ValueError("sampling.rewards: the metric reward needs some; give one, such as [exact_match].")
        if not self.eval.pass_at:
            return self
        if sampling.temperature == 0 or sampling.top_k == 1:
            key = "top_k" if sampling.top_k == 1 else "temperature"
            raise ValueError(f"sampling.{key}: pass@k needs replies that differ; set a higher number.")
        key, rewards = self.eval_rewards
        if rewards and reward_entries(rewards)[0].model:
            raise ValueError(
                f"{key}: under pass@k the first reward says whether a reply is right, which a reward model "
                "can't; put one such as exact_match first."
            )
        return self

    @model_validator(mode="after")
    def _suits_the_objective(self) -> "Job":
        self.objective_settings.check_job(self)
        if self.model.vision in ("frozen", "train"):
            problem = Combination(self.objective_settings.kind, VISION_LANGUAGE, IMAGES).problem()
            if problem:
                raise ValueError(problem)
        return self

    @property
    def objective_settings(self) -> ObjectiveSettings:
        """The objective's typed settings, whether the job gives a mapping or only a name."""
        return default_settings(self.objective) if isinstance(self.objective, str) else self.objective

    @property
    def online(self) -> OnlineSettings | None:
        """The objective's settings, if it samples its own replies."""
        settings = self.objective_settings
        return settings if isinstance(settings, OnlineSettings) else None

    @property
    def has_reward_functions(self) -> bool:
        """Whether functions of the user's, which are given every column of a row, score an online run's replies."""
        entries = reward_entries([*self.online.rewards, *self.sampling.rewards]) if self.online else []
        return any(entry.is_users for entry in entries)

    @property
    def eval_rewards(self) -> tuple[str, RewardList]:
        """The rewards that score an evaluation's replies, after the key that lists them."""
        if self.online and not self.sampling.rewards:
            return "objective.rewards", self.online.rewards
        return "sampling.rewards", self.sampling.rewards

    @property
    def scores_predictions(self) -> bool:
        """Whether `predict` scores its replies, which it does with `eval_rewards`."""
        has_environment = bool(self.online and self.online.environment)
        return bool(self.sampling.rewards) or self.sampling.keep != "all" or has_environment

    @property
    def evaluates_replies(self) -> bool:
        """Whether an evaluation generates replies, unless only a metric that Python passes asks for them."""
        return bool(self.eval.metrics or self.online)

    def derived(self, **changes: Any) -> Self:
        """Returns another job, validated like any other: `job.derived(train={"steps": 3}, name="short")`.

        A dict is merged into its section, and any other value takes the key's place.
        """
        return self.derived_from(self, **changes)

    @classmethod
    def derived_from(cls, job: "Job", **changes: Any) -> Self:
        values = {name: _keys_of(value) for name, value in job}
        for name, change in changes.items():
            current = _keys_of(job.objective_settings) if name == "objective" else values[name]
            values[name] = current | change if isinstance(change, dict) else _keys_of(change)
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            from raytrain_app.config.loading import to_job_error  # which imports this module

            if any(each["type"] == "value_error" for each in error.errors()):
                raise to_job_error(error, values) from None
            raise


JobT = TypeVar("JobT", bound=Job)


def meanings_of_best(job: Job) -> list[str]:
    """Returns the metrics that `eval.best` may name, since it may begin with the name of an eval source."""
    names = [source.name for source in listed(job.data.eval or job.data.train) if source.name]
    return [job.eval.best, *(job.eval.best.removeprefix(f"{name}_") for name in names)]


def built_in_metrics(job: Job) -> list[str]:
    """Returns the names of raytrain's own metrics that the job's evaluations report."""
    scores = [name for name, needed in BUILT_IN_SCORES.items() if needed in job.eval.metrics]
    return [job.objective_settings.main_metric, *scores, *job.eval.reward_metrics, *job.objective_settings.eval_metrics]


def model_locations(job: Job) -> dict[str, str]:
    """Returns every model that the job names, by its key."""
    named = [("model.path", job.model.path), ("model.init_from", job.model.init_from)]
    found = {key: path for key, path in filter(None, [*named, job.objective_settings.other_model]) if path}
    return found | reward_models(job)


def reward_lists(job: Job) -> dict[str, RewardList]:
    """Returns each of the job's lists of rewards, by its key."""
    of_objective = {"objective.rewards": job.online.rewards} if job.online else {}
    return of_objective | {"sampling.rewards": job.sampling.rewards}


def reward_models(job: Job) -> dict[str, str]:
    """Returns the run of each reward model, by a key such as `objective.rewards[0].model`."""
    return {
        f"{key}[{index}].model": entry.model
        for key, rewards in reward_lists(job).items()
        for index, entry in enumerate(reward_entries(rewards))
        if entry.model
    }


def with_model_locations(job: JobT, locations: Mapping[str, str]) -> JobT:
    """Returns the job with these models in other places. The keys are among those of `model_locations`."""
    for key, location in locations.items():
        list_key, is_reward, index = key.removesuffix("].model").partition("[")
        section, _, name = list_key.partition(".")
        value: str | RewardList = location
        if is_reward:
            value = list(reward_lists(job)[list_key])
            value[int(index)] = reward_entries(value)[int(index)].model_copy(update={"model": location})
        job = job.derived(**{section: {name: value}})
    return job


def profiled_steps(job: Job) -> list[int]:
    if isinstance(job.profile, int):
        return [job.profile]
    return job.profile or []


def exported_folders(job: Job) -> list[str]:
    """Returns which of `model/` and `adapter/` the job exports."""
    if job.model.lora is None:
        return ["model"]
    return ["model", "adapter"] if job.export.merge else ["adapter"]
