"""What single-label classification, multi-label classification and regression have in common."""

import re
from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from itertools import chain, islice
from pkgutil import resolve_name
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from raytrain_app.config.schema.job import Job
from raytrain_app.config.schema.objective import MULTI_LABEL, REGRESSION, SINGLE_LABEL
from raytrain_app.data.examples import Example
from raytrain_app.data.formats.class_columns import RowsToClassify
from raytrain_app.data.formats.forms import Forms
from raytrain_app.data.rows import Row
from raytrain_app.data.tokenize.class_rows import encode_unlabelled
from raytrain_app.model.load.source import ModelSource
from raytrain_app.objectives.base import PREDICTION, Columns, Objective, judgements
from raytrain_app.objectives.classify.labels import class_names, distinct_labels, score_names
from raytrain_app.objectives.classify.problem_types import problem_type_of
from raytrain_app.objectives.classify.settings import MOST_CLASSES, ClassifySettings
from raytrain_app.objectives.outputs import Outputs
from raytrain_app.objectives.step import Outcome, Step
from raytrain_app.parallel.transfer import to_device

PROBABILITY = "prediction_probability"
TOP = "prediction_top"
_IMPLEMENTATIONS = {
    SINGLE_LABEL: "raytrain_app.objectives.classify.single_label:SingleLabel",
    MULTI_LABEL: "raytrain_app.objectives.classify.multi_label:MultiLabel",
    REGRESSION: "raytrain_app.objectives.classify.regression:Regression",
}


def objective_of_problem(job: Job) -> "Classify":
    return resolve_name(_IMPLEMENTATIONS[job.objective_settings.head_problem_type])(job)


class Classify(Objective[ClassifySettings]):
    """The loss is the mean over a step's rows. A subclass says what a row's loss and its prediction are."""

    prediction_columns = (PREDICTION, PROBABILITY, TOP)
    encode_input = staticmethod(encode_unlabelled)

    @abstractmethod
    def row_losses(self, logits: Tensor, examples: Sequence[Example]) -> Tensor:
        """Returns [examples], which must be finite for an example without targets too. logits: [examples, outputs]."""

    @abstractmethod
    def predicted(self, logits: Tensor) -> Tensor:
        """Returns what the metrics need of each row's logits: [examples, ...]."""

    @abstractmethod
    def outcome(self, example: Example, predicted: NDArray[Any]) -> Outcome:
        """Returns a row's label and its prediction."""

    def settings_from_data(
        self, rows: Iterable[tuple[Row, Forms]] | None, starting_model: Callable[[], ModelSource]
    ) -> dict[str, Any]:
        """Resolves `problem_type` and `labels`. Data that is not read is taken to have two classes, or one score."""
        problem_type = self.settings.problem_type
        listed = self.settings.class_names
        if rows is None or (problem_type and listed):
            assumed = ["score"] if problem_type == REGRESSION else ["0", "1"]
            return {"problem_type": problem_type or SINGLE_LABEL, "labels": listed or assumed}
        source = starting_model() if self.job.model.weights == "pretrained" else None
        known = source.known_classes if source else []
        labels = distinct_labels(rows)
        if problem_type is None:
            first = list(islice(labels, MOST_CLASSES + 1))  # any more can't be one class each
            problem_type = problem_type_of(first, listed, known, source.known_problem_type if source else None)
            labels = chain(first, labels)
        if listed:
            names = listed
        elif problem_type == REGRESSION:
            names = score_names(labels)
            if source and source.known_problem_type == REGRESSION and len(known) == len(names):
                names = known
        else:
            names = class_names(labels, problem_type == MULTI_LABEL, known)
        return {"problem_type": problem_type, "labels": names}

    def denominator(self, examples: Sequence[Example]) -> float:
        return len(examples)

    def loss(self, outputs: Outputs, step: Step) -> Tensor:
        logits = outputs.pooled_logits()
        examples = outputs.examples
        step.tally.outcomes.append(partial(self._outcomes, examples, self.predicted(logits.detach())))
        scales = np.array([example.targets for example in examples]) * step.scale / outputs.context_size
        return (self.row_losses(logits, examples) * to_device(scales, logits.device, torch.float32)).sum()

    def judge_examples(self, outputs: Outputs, step: Step) -> Tensor:
        logits = outputs.pooled_logits()
        return judgements(self.row_losses(logits, outputs.examples), self.likelier_classes(logits, outputs.examples))

    def likelier_classes(self, logits: Tensor, examples: Sequence[Example]) -> Tensor | None:
        """Returns the class about which the model most disagrees with each row, or `SAME_LABEL`: [examples]."""
        return None

    def _outcomes(self, examples: Sequence[Example], predicted: Tensor) -> list[Outcome]:
        rows = zip(examples, predicted.cpu().numpy(), strict=True)
        return [self.outcome(example, prediction) for example, prediction in rows if example.targets]

    def input_forms(self, trained_form: str) -> Forms:
        return RowsToClassify(self.job.data, trained_form)

    @cached_property
    def written_names(self) -> Sequence[str | int]:
        """The classes as `predict` writes them: as numbers, if they all are."""
        names = self.settings.class_names
        are_numbers = all(re.fullmatch(r"0|-?[1-9][0-9]{0,14}", name) for name in names)
        return list(map(int, names)) if are_numbers else names

    def top_classes(self, indices: Iterable[int], probabilities: Iterable[float]) -> Columns:
        """Returns the column that `top_k` asks for, given the likeliest classes in order."""
        if not self.settings.top_k:
            return {}
        ranked = islice(zip(indices, probabilities, strict=True), self.settings.top_k)
        return {TOP: [{"label": self.written_names[index], "probability": chance} for index, chance in ranked]}
