"""The job file's `objective` section: a union of each objective's own settings, discriminated by `kind`."""

from collections.abc import Callable, Mapping
from functools import cache
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Final, Literal

from pydantic import Field, model_validator

from raytrain_app.config.registry import OBJECTIVES
from raytrain_app.config.schema.data import LABELLING_KEYS, DataSection
from raytrain_app.config.schema.fields import Section, Text, field, where
from raytrain_app.errors import either

if TYPE_CHECKING:
    from raytrain_app.config.schema.job import Job

ObjectiveName = Annotated[str, where(lambda name: name in OBJECTIVES)]
Positive = Annotated[float, Field(gt=0, le=1e6)]
Weight = Annotated[float, Field(ge=0, le=1e6)]
MODEL_LOCATION = "a hub name, a folder or a URI"
OTHER_MODELS = ("reference", "teacher")  # the keys that name a frozen model
# What the model's head gives: the next token's logits, one score for a text, or a logit for each class.
HeadKind = Literal["tokens", "score", "classes"]
MODEL_NAMES: dict[HeadKind, str] = {"tokens": "a language model", "score": "a reward model", "classes": "a classifier"}
# What a row holds: one right reply, a better and a worse reply, a reply that is good or bad, a class, or only a prompt.
RowKind = Literal["replies", "pairs", "unpaired_preferences", "classes", "prompts"]
# What a head of classes is trained for, as `transformers` names it.
ProblemType = Literal["single_label_classification", "multi_label_classification", "regression"]
SINGLE_LABEL: Final = "single_label_classification"
MULTI_LABEL: Final = "multi_label_classification"
REGRESSION: Final = "regression"


class ObjectiveSettings(Section):
    """The base of each objective's settings. Its class attributes are all that the driver needs without torch.

    A key that is null has its default.
    """

    kind: ObjectiveName = field("sft", either(OBJECTIVES))

    implementation: ClassVar[str]  # the import path of what makes its `Objective` from a job
    title: ClassVar[str]
    head: ClassVar[HeadKind] = "tokens"
    rows: ClassVar[RowKind] = "replies"
    row_name: ClassVar[str] = "example"
    batch_source: ClassVar[str] = "rows"  # a key of `BATCH_SOURCES`
    labelling_keys: ClassVar[tuple[str, ...]] = ()  # those of `LABELLING_KEYS` that it reads
    unread_keys: ClassVar[tuple[str, ...]] = ()  # the other keys of `data` that it refuses
    keys_to_use: ClassVar[str] = ""  # what to use in their place
    sampling_keys: ClassVar[tuple[str, ...]] = ()  # the keys of `sampling` on which training depends
    main_metric: ClassVar[str] = "loss"  # what every evaluation reports, and what an export must keep
    metrics: ClassVar[tuple[str, ...]] = ()  # what each step and evaluation reports beside the loss
    eval_only_metrics: ClassVar[tuple[str, ...]] = ()
    lower_is_better: ClassVar[tuple[str, ...]] = ()  # for its other metrics, higher is better
    default_learning_rate: ClassVar[float | None] = None  # for full tuning, if it is not that of supervised tuning
    uses_dropout: ClassVar[bool] = True
    uses_reference: ClassVar[bool] = False  # whether it compares the model with a frozen reference
    is_cross_entropy: ClassVar[bool] = False  # any other loss is a difference of sums, which loses more digits
    extra_passes: ClassVar[int] = 0  # forward passes without gradients in each step, over as many tokens as its own

    @classmethod
    def variants(cls) -> list[type[Section]]:
        return list(map(settings_class, OBJECTIVES))

    @classmethod
    def variant_for(cls, given: Mapping[str, Any]) -> type[Section]:
        kind = given.get("kind", "sft")
        return settings_class(kind) if isinstance(kind, str) and kind in OBJECTIVES else ObjectiveSettings

    @model_validator(mode="wrap")
    @classmethod
    def _as_its_variant(cls, given: Any, validate: Callable[[Any], Any]) -> Any:
        if cls is not ObjectiveSettings or not isinstance(given, Mapping):
            return validate(given)
        variant = cls.variant_for(given)
        if variant is ObjectiveSettings:
            return validate({"kind": given["kind"]})  # which reports the unknown kind
        return variant.model_validate(_own_keys(given, variant))

    @property
    def specific_title(self) -> str:
        """The title, unless these settings choose a loss that has a name of its own."""
        return self.title

    @property
    def model_name(self) -> str:
        return MODEL_NAMES[self.head]

    @property
    def generates(self) -> bool:
        return self.head == "tokens"

    @property
    def eval_metrics(self) -> tuple[str, ...]:
        return (*self.metrics, *self.eval_only_metrics)

    @property
    def updates_per_step(self) -> int:
        return 1

    @property
    def class_names(self) -> list[str]:
        """The names of the head's classes, if it has classes and they are known."""
        return []

    @property
    def head_problem_type(self) -> ProblemType:
        """What the head's classes are trained for, if it has classes."""
        return SINGLE_LABEL

    @property
    def other_model(self) -> tuple[str, str] | None:
        """The key and the location of the reference or teacher that the job names."""
        for key in OTHER_MODELS:
            location = getattr(self, key, None)
            if location:
                return f"objective.{key}", location
        return None

    @property
    def other_revision(self) -> str | None:
        return getattr(self, "revision", None)

    @property
    def hyperparameters(self) -> dict[str, Any]:
        """The value of each key, except those that say where a model is."""
        return self.model_dump(exclude={"kind", "revision", *OTHER_MODELS})

    def describe(self) -> str:
        """Describes the objective for the report and the model card, without naming any location."""
        shown = [f"{key.replace('_', ' ')} {value}" for key, value in self.hyperparameters.items() if value]
        return f"{self.title} ({', '.join(shown)})" if shown else self.title

    def wanted_columns(self, data: DataSection) -> list[tuple[str, ...]]:
        """Returns the sets of columns that this objective reads, besides those of the usual forms."""
        return []

    def check_job(self, job: "Job") -> None:
        """Raises `ValueError` if another section of the job does not suit this objective."""
        for key in LABELLING_KEYS:
            if key not in self.labelling_keys and job.data.is_set_anywhere(key):
                readers = either(name for name in OBJECTIVES if key in settings_class(name).labelling_keys)
                raise ValueError(f"data.{key}: {self.kind} does not read it; remove it, or set objective to {readers}.")
        for key in self.unread_keys:
            if job.data.is_set_anywhere(key):
                raise ValueError(f"data.{key}: {self.kind} does not read it; use {self.keys_to_use}.")
        if job.eval.metrics and not self.generates:
            raise ValueError(f"eval.metrics: {self.model_name} generates nothing; remove them.")


class OtherModelSettings(ObjectiveSettings):
    """The settings of an objective that can name a reference or a teacher."""

    revision: Text | None = field(None, "a branch, tag or commit of the reference or teacher, in quotes")

    @model_validator(mode="after")
    def _revision_has_a_model(self) -> "OtherModelSettings":
        if self.revision and not self.other_model:
            raise ValueError("objective.revision: no reference or teacher is named; for the base, use model.revision.")
        return self


def settings_class(kind: str) -> type[ObjectiveSettings]:
    return _class_at(OBJECTIVES[kind])


def default_settings(kind: str) -> ObjectiveSettings:
    return settings_class(kind)(kind=kind)


@cache
def _class_at(path: str) -> type[ObjectiveSettings]:
    return resolve_name(path)


def _own_keys(given: Mapping[str, Any], variant: type[Section]) -> dict[str, Any]:
    """Drops the keys that are null, and refuses any other that belongs to another kind."""
    own = {}
    for key, value in given.items():
        if key in variant.model_fields:
            if value is not None:
                own[key] = value
            continue
        kinds = [kind for kind in OBJECTIVES if key in settings_class(kind).model_fields]
        if not kinds:
            own[key] = value  # so that it is reported as unknown
        elif value is not None:
            kind = given.get("kind", "sft")
            raise ValueError(
                f"objective.{key}: {kind} has no such setting; remove it, or use the kind {either(kinds)}."
            )
    return own


def objectives_for(*rows: RowKind) -> list[str]:
    """Returns the names of the objectives that read these kinds of row."""
    return [name for name in OBJECTIVES if settings_class(name).rows in rows]
