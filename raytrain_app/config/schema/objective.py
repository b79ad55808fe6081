"""The keys of the job file's `objective` section. `kinds.py` says which objective takes which."""

from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from raytrain_app.config.registry import OBJECTIVES, ObjectiveKind
from raytrain_app.config.schema.fields import Section, Text, field, where
from raytrain_app.errors import either

ObjectiveName = Annotated[str, where(lambda name: name in OBJECTIVES)]
_Positive = Annotated[float, Field(gt=0, le=1e6)] | None
_Weight = Annotated[float, Field(ge=0, le=1e6)] | None
_MODEL = "a hub name, a folder or a URI"
OTHER_MODELS = ("reference", "teacher")
MOST_CLASSES = 25_000
_Names = Annotated[list[Text | int], Field(min_length=2, max_length=MOST_CLASSES)]
_Labels = Annotated[_Names, where(lambda labels: len(set(map(str, labels))) == len(labels))] | None


class ObjectiveSection(Section):
    """A key that is null has the objective's own default."""

    kind: ObjectiveName = field("sft", either(OBJECTIVES))
    beta: _Positive = field(None, "a number above 0, such as 0.1")
    loss: Literal["sigmoid", "ipo", "hinge"] | None = field(None, "sigmoid, ipo or hinge")
    label_smoothing: Annotated[float, Field(ge=0, lt=0.5)] | None = field(None, "a number from 0 to below 0.5")
    sft_weight: _Weight = field(None, "a number from 0 up")
    margin: _Weight = field(None, "a number from 0 up")
    desirable_weight: _Positive = field(None, "a number above 0")
    undesirable_weight: _Positive = field(None, "a number above 0")
    temperature: Annotated[float, Field(ge=0.01, le=100)] | None = field(None, "a number from 0.01 to 100")
    labels: _Labels = field(None, f"a list of 2 to {MOST_CLASSES:,} different names or whole numbers")
    reference: Text | None = field(None, _MODEL)
    teacher: Text | None = field(None, _MODEL)
    revision: Text | None = field(None, "a branch, tag or commit of the reference or teacher, in quotes")

    @property
    def traits(self) -> ObjectiveKind:
        return OBJECTIVES[self.kind]

    @property
    def values(self) -> dict[str, Any]:
        """The value of each key that this objective takes."""
        return {**self.traits.defaults, **self.model_dump(include=set(self.traits.defaults), exclude_none=True)}

    @property
    def class_names(self) -> list[str]:
        return list(map(str, self.labels or ()))

    @property
    def other_model(self) -> tuple[str, str] | None:
        """The key and the location of the reference or teacher that the job names."""
        return next(((f"objective.{key}", path) for key in OTHER_MODELS if (path := getattr(self, key))), None)

    def describe(self) -> str:
        """Describes the objective for the report and the model card, without naming any location."""
        shown = {key: value for key, value in self.values.items() if value and key not in OTHER_MODELS}
        if self.labels:
            shown = {"classes": len(self.labels)}
        listed = ", ".join(f"{key.replace('_', ' ')} {value}" for key, value in shown.items())
        return f"{self.traits.title} ({listed})" if listed else self.traits.title

    @model_validator(mode="after")
    def _has_only_its_own_keys(self) -> "ObjectiveSection":
        for key in self.model_dump(exclude={"kind", "revision", *self.traits.defaults}, exclude_none=True):
            takers = either(name for name, kind in OBJECTIVES.items() if key in kind.defaults)
            raise ValueError(f"objective.{key}: {self.kind} has no such setting; remove it, or use the kind {takers}.")
        if self.revision and not self.other_model:
            raise ValueError("objective.revision: no reference or teacher is named; for the base, use model.revision.")
        if self.label_smoothing and self.loss not in (None, "sigmoid"):
            raise ValueError(f"objective.label_smoothing: the {self.loss} loss has none; use 0, or the sigmoid loss.")
        if self.teacher and (self.sft_weight or 0) > 1:
            raise ValueError("objective.sft_weight: with a teacher, it is a share of the loss; use 0 to 1.")
        return self


def objective_settings(objective: str | ObjectiveSection) -> ObjectiveSection:
    return ObjectiveSection(kind=objective) if isinstance(objective, str) else objective
