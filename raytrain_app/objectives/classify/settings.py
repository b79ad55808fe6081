"""The settings of classification."""

from typing import Annotated

from pydantic import Field

from raytrain_app.config.schema.data import DataSection
from raytrain_app.config.schema.fields import Text, field, where
from raytrain_app.config.schema.objective import ObjectiveSettings
from raytrain_app.data.images.references import CLASSIFIER_COLUMNS

MOST_CLASSES = 25_000
_Names = Annotated[list[Text | int], Field(min_length=2, max_length=MOST_CLASSES)]
_Labels = Annotated[_Names, where(lambda labels: len(set(map(str, labels))) == len(labels))]


class ClassifySettings(ObjectiveSettings):
    implementation = "raytrain_app.objectives.classify.objective:Classify"
    title = "Classification"
    head = "classes"
    rows = "classes"
    labelling_keys = ("label",)
    unread_keys = ("prompt", "completion", "messages", "system", "references")
    keys_to_use = "data.text or data.image"
    metrics = ("accuracy", "macro_f1")
    default_learning_rate = 5e-5
    is_cross_entropy = True

    labels: _Labels | None = field(None, f"a list of 2 to {MOST_CLASSES:,} different names or whole numbers")

    @property
    def class_names(self) -> list[str]:
        return list(map(str, self.labels or ()))

    def describe(self) -> str:
        return f"{self.title} (classes {len(self.labels)})" if self.labels else self.title

    def wanted_columns(self, data: DataSection) -> list[tuple[str, ...]]:
        inputs = ["text", *CLASSIFIER_COLUMNS]
        if data.image:
            inputs.append(data.image.strip("{ }"))
        return [columns for name in inputs for columns in ((name, "label"), (name,))]
