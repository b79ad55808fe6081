"""The protocol of an objective."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from pkgutil import resolve_name
from typing import Any, ClassVar, Generic, Protocol, TypeVar, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from raytrain_app.config.schema.data import listed
from raytrain_app.config.schema.job import Job
from raytrain_app.config.schema.objective import ObjectiveSettings
from raytrain_app.data.examples import Example
from raytrain_app.data.formats.forms import Forms
from raytrain_app.data.formats.questions import Questions, encode_question
from raytrain_app.data.rows import Row
from raytrain_app.data.tokenize.encoder import Encoded, RowEncoder
from raytrain_app.model.load.source import ModelSource
from raytrain_app.objectives.outputs import OfOutputs, Outputs
from raytrain_app.objectives.step import Step, Totals

SettingsT = TypeVar("SettingsT", bound=ObjectiveSettings)
Columns = dict[str, Any]  # what `predict` adds to a row
PREDICTION = "prediction"
SAME_LABEL = -1
FINISH = "prediction_finish"
MESSAGES = "prediction_messages"  # all that follows the prompt in an episode


class TrainedModel(Protocol):
    """What an objective may ask of the model in `predict`. Each method is a collective."""

    def measure(self, examples: Sequence[Example], values_of: OfOutputs) -> NDArray[np.float64]:
        """Returns the value, or the row of values, that `values_of` gives each example."""

    def reply_to(self, examples: Mapping[int, Example]) -> dict[int, Columns]:
        """Generates `sampling.n` replies to each numbered example's last prompt, and returns what holds them."""


class Objective(ABC, Generic[SettingsT]):
    """A step's loss is the sum of its micro-batches' losses over all ranks, divided by `denominator`."""

    prediction_columns: ClassVar[tuple[str, ...]] = (
        PREDICTION,
        "prediction_reasoning",
        "prediction_tool_calls",
        FINISH,
    )

    def __init__(self, job: Job) -> None:
        self.job = job
        self.settings = cast(SettingsT, job.objective_settings)

    def settings_from_data(
        self, rows: Iterable[tuple[Row, Forms]] | None, starting_model: Callable[[], ModelSource]
    ) -> dict[str, Any]:
        """Returns the values of any settings that follow from the training rows. A plan may have no rows to give."""
        return {}

    @staticmethod
    def encode_row(encoder: RowEncoder, columns: Mapping[str, Any]) -> Encoded:
        """Returns a row's examples."""
        return encoder.encode(columns)

    @abstractmethod
    def denominator(self, examples: Sequence[Example]) -> float:
        """Returns what the summed loss of these examples is divided by. It must be a sum over the examples."""

    @abstractmethod
    def loss(self, outputs: Outputs, step: Step) -> Tensor:
        """Returns `step.scale` times a micro-batch's summed loss. The total must not depend on the packing."""

    def judge_examples(self, outputs: Outputs, step: Step) -> Tensor:
        """Returns two values for each example, from which `audit` and a spike tell the bad rows: [examples, 2].

        The first is the example's part of its row's summed loss, by default of the cross-entropy. The second is the
        number that `likelier_label` names, or `SAME_LABEL` if the model agrees with the row.
        """
        return judgements(-outputs.token_log_probabilities().sum_by_example())

    def likelier_label(self, row: Sequence[Example], number: int) -> object:
        """Returns the label that the model would rather give the row, given `judge_examples`' number for it."""
        return None

    def kl_examples(self, examples: Sequence[Example]) -> list[Example]:
        """Returns the examples on which a step estimates its KL from the reference, as `Step.kl_log_ratios`."""
        return []

    def trial_loss(self, outputs: Outputs, scale: float) -> Tensor:
        """Returns a loss that needs no other model, on which compiled code is compared with eager."""
        return outputs.token_loss(scale)

    def metrics(self, totals: Totals) -> dict[str, float]:
        """Returns what a step or an evaluation reports, given what `loss` recorded on all ranks."""
        return totals.means

    def eval_metrics(self, totals: Totals, loss: float) -> dict[str, float]:
        """Returns what only an evaluation reports."""
        return {}

    def eval_details(self, totals: Totals) -> dict[str, dict[str, Any]]:
        """Returns the tables, by name, that the run's folder keeps of the exported step's evaluation."""
        return {}

    def input_forms(self, trained_form: str) -> Forms:
        """Returns how `predict` reads its rows, given the commonest form of the training rows."""
        if self.settings.generates:
            return Questions(self.job.data, trained_form)
        return Forms(self.job.data, listed(self.job.data.train)[0])

    @staticmethod
    def encode_input(encoder: RowEncoder, columns: Mapping[str, Any]) -> Encoded:
        """Returns the examples of a row that `predict` is given."""
        return encode_question(encoder, columns)

    def predict(self, model: TrainedModel, rows: Mapping[int, Sequence[Example]]) -> dict[int, Columns]:
        """Returns some of `prediction_columns` for each numbered row. This is a collective."""
        return model.reply_to({number: example for number, (example,) in rows.items()})


def judgements(losses: Tensor, likelier_labels: Tensor | None = None) -> Tensor:
    """Returns the result of `Objective.judge_examples`. Both arguments are [examples]."""
    losses = losses.double()
    labels = torch.full_like(losses, SAME_LABEL) if likelier_labels is None else likelier_labels.double()
    return torch.stack([losses, labels], dim=1)


def objective_for(job: Job) -> Objective[Any]:
    return resolve_name(job.objective_settings.implementation)(job)
