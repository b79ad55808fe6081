"""The settings of classification."""

from typing import Annotated, Any

from pydantic import Field, model_validator

from raytrain_app.config.schema.data import DataSection, listed
from raytrain_app.config.schema.fields import COUNT, Count, Text, field, where
from raytrain_app.config.schema.objective import MULTI_LABEL, REGRESSION, SINGLE_LABEL, ObjectiveSettings, ProblemType
from raytrain_app.data.formats.meanings import CLASS_LABELS, CLASSIFIED_IMAGES, CLASSIFIED_TEXTS
from raytrain_app.data.formats.templates import Template

MOST_CLASSES = 25_000
_Names = Annotated[list[Text | int], Field(min_length=1, max_length=MOST_CLASSES)]
_Labels = Annotated[_Names, where(lambda labels: len(set(map(str, labels))) == len(labels))]
_EVAL_METRICS = {
    SINGLE_LABEL: ("accuracy", "macro_f1"),
    MULTI_LABEL: ("accuracy", "micro_f1", "macro_f1"),
    REGRESSION: ("mae", "rmse", "pearson", "spearman"),
}


class ClassifySettings(ObjectiveSettings):
    implementation = "raytrain_app.objectives.classify.objective:objective_of_problem"
    title = "Classification"
    head = "classes"
    rows = "classes"
    labelling_keys = ("label", "text_pair")
    unread_keys = ("prompt", "completion", "messages", "system", "references")
    keys_to_use = "data.text or data.image"
    metrics = ("accuracy", "micro_f1", "mae")  # a step reports those of its problem type
    lower_is_better = ("mae", "rmse")
    default_learning_rate = 5e-5
    is_cross_entropy = True

    problem_type: ProblemType | None = field(None, f"{SINGLE_LABEL}, {MULTI_LABEL} or {REGRESSION}")
    labels: _Labels | None = field(None, f"a list of up to {MOST_CLASSES:,} different names or whole numbers")
    top_k: Count | None = field(None, f"{COUNT}, or null")

    @model_validator(mode="after")
    def _suits_the_problem_type(self) -> "ClassifySettings":
        if self.problem_type == REGRESSION and self.top_k:
            raise ValueError("objective.top_k: a regression has no classes to rank; remove it.")
        if self.problem_type != REGRESSION and len(self.class_names) == 1:
            raise ValueError(
                "objective.labels: a classifier needs two classes; list them all, or to name one score, "
                f"set objective.problem_type: {REGRESSION}."
            )
        return self

    @property
    def class_names(self) -> list[str]:
        return list(map(str, self.labels or ()))

    @property
    def head_problem_type(self) -> ProblemType:
        return self.problem_type or SINGLE_LABEL

    @property
    def eval_metrics(self) -> tuple[str, ...]:
        """Until the data has decided the problem type, a job may name the metrics of any."""
        if self.problem_type:
            return _EVAL_METRICS[self.problem_type]
        return tuple(dict.fromkeys(name for names in _EVAL_METRICS.values() for name in names))

    @property
    def hyperparameters(self) -> dict[str, Any]:
        """Leaves out `top_k`, which only `predict` reads."""
        return self.model_dump(exclude={"kind", "top_k"})

    @property
    def specific_title(self) -> str:
        titles = {MULTI_LABEL: "Multi-label classification", REGRESSION: "Regression"}
        return titles.get(self.head_problem_type, self.title)

    def describe(self) -> str:
        count = len(self.class_names)
        outputs = "scores" if self.problem_type == REGRESSION else "classes"
        return f"{self.specific_title} ({outputs} {count})" if count > 1 else self.specific_title

    def wanted_columns(self, data: DataSection) -> list[tuple[str, ...]]:
        inputs: list[tuple[str, ...]] = [*CLASSIFIED_TEXTS, *((name,) for name in CLASSIFIED_IMAGES)]
        labels: list[tuple[str, ...]] = [(name,) for name in CLASS_LABELS]
        for reading in (data, *listed(data.train), *listed(data.eval)):
            if reading.image:
                inputs.append((reading.image.strip("{ }"),))
            if reading.text or reading.text_pair:
                text = reading.text or data.text or "{text}"
                inputs.append(_fields("data.text", text) + _fields("data.text_pair", reading.text_pair or ""))
            if reading.label:
                labels.append(_fields("data.label", reading.label))
        # A header that has only the label is still the header, so that the error is about the missing column.
        return [*(columns + label for columns in inputs for label in labels), *inputs, *labels]


def _fields(key: str, template: str) -> tuple[str, ...]:
    return tuple(Template(key, template).fields)
