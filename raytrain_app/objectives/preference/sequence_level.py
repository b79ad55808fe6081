"""The parts that sequence-level objectives share. Their loss is a mean over the step's rows."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from raytrain_app.data.examples import Example, Role, by_reply, micro_batch_groups
from raytrain_app.data.formats.preferences import encode_pair
from raytrain_app.objectives.base import SAME_LABEL, Objective, SettingsT, judgements
from raytrain_app.objectives.outputs import Outputs
from raytrain_app.objectives.step import Step, Tally, reference_values
from raytrain_app.parallel.transfer import to_device

_TIE = 1e-5  # a smaller margin is rounding, which would make the first step's accuracy depend on the layout
_FIRST_ROLES = (Role.CHOSEN, Role.DESIRABLE, Role.UNDESIRABLE)


@dataclass
class _KeepingTally(Tally):
    """Keeps each row's metrics, in place of their sums."""

    kept: dict[str, Tensor] = field(default_factory=dict)

    def record(self, values: Mapping[str, Tensor]) -> None:
        self.kept.update(values)


class ReplyValues:
    """One value for each reply of a micro-batch, such as its log-probability."""

    def __init__(self, examples: Sequence[Example], values: Tensor) -> None:
        replies = by_reply(examples)
        self._examples = examples
        self._device = values.device
        self._roles = np.array([reply[0].role for reply in replies])
        owners = np.repeat(np.arange(len(replies)), [len(reply) for reply in replies])
        self._owners = to_device(owners, values.device)  # [examples]: the index of each example's reply
        self.values = self._summed(values)

    @classmethod
    def log_probabilities(cls, outputs: Outputs) -> "ReplyValues":
        return cls(outputs.examples, outputs.token_log_probabilities().sum_by_example())

    def lengths(self) -> Tensor:
        return self._summed_from_host(np.array([example.targets for example in self._examples])).clamp(min=1)

    def log_ratios(self, step: Step) -> Tensor:
        """Returns each reply's log-probability minus the reference model's."""
        return self.values - self._summed_from_host(reference_values(step.references, self._examples))

    def split(self, values: Tensor, roles: Sequence[Role] = (Role.CHOSEN, Role.REJECTED)) -> list[Tensor]:
        """Splits a value for each reply by the replies' roles. The two halves of the pairs are in the same order."""
        return [values[to_device(np.flatnonzero(self._roles == role), self._device)] for role in roles]

    def _summed_from_host(self, values: np.ndarray) -> Tensor:
        return self._summed(to_device(values, self._device, torch.float64))

    def _summed(self, values: Tensor) -> Tensor:
        return values.new_zeros(len(self._roles)).index_add(0, self._owners, values)


class SequenceLevelObjective(Objective[SettingsT]):
    def denominator(self, examples: Sequence[Example]) -> float:
        return len(micro_batch_groups(examples))

    def loss(self, outputs: Outputs, step: Step) -> Tensor:
        return self.row_losses(outputs, step).sum() * (step.scale / outputs.context_size)

    @abstractmethod
    def row_losses(self, outputs: Outputs, step: Step) -> Tensor:
        """Returns the losses of the micro-batch's rows, in the order of their roles, and records their metrics."""

    def judge_examples(self, outputs: Outputs, step: Step) -> Tensor:
        """A row's first example has all of its loss."""
        roles = np.array([example.role for example in outputs.examples])
        firsts = np.concatenate([np.flatnonzero(roles == role) for role in _FIRST_ROLES])
        tally = _KeepingTally()
        of_rows = judgements(self.row_losses(outputs, replace(step, tally=tally)), self._likelier_labels(tally.kept))
        of_examples = judgements(of_rows.new_zeros(len(roles)))
        return of_examples.index_copy(0, to_device(firsts, of_rows.device), of_rows)

    def _likelier_labels(self, metrics: Mapping[str, Tensor]) -> Tensor | None:
        """Returns `judge_examples`' second value for each row, given the rows' metrics."""
        return None


class PairwiseObjective(SequenceLevelObjective[SettingsT]):
    encode_row = staticmethod(encode_pair)
    margin_metric: ClassVar[str] = "rewards/margins"

    def likelier_label(self, row: Sequence[Example], number: int) -> object:
        return "rejected"

    def _likelier_labels(self, metrics: Mapping[str, Tensor]) -> Tensor | None:
        return torch.where(wins(-metrics[self.margin_metric]), Role.REJECTED.value, SAME_LABEL)


def wins(margins: Tensor) -> Tensor:
    return margins > _TIE


def record_pairs(step: Step, rewards: Sequence[Tensor], log_probabilities: Sequence[Tensor]) -> None:
    """Records the metrics of a pairwise objective. Each argument has the chosen and then the rejected replies."""
    margins = rewards[0] - rewards[1]
    step.tally.record({"rewards/accuracies": wins(margins), "rewards/margins": margins})
    record_sides(step, rewards, log_probabilities)


def record_sides(step: Step, rewards: Sequence[Tensor], log_probabilities: Sequence[Tensor]) -> None:
    for name, (good, bad) in (("rewards", rewards), ("logps", log_probabilities)):
        step.tally.record({f"{name}/chosen": good, f"{name}/rejected": bad})


def logistic_loss(margins: Tensor, smoothing: float = 0.0) -> Tensor:
    """Returns the Bradley-Terry loss, for preferences that are wrong with the probability `smoothing`."""
    return -(1 - smoothing) * F.logsigmoid(margins) - smoothing * F.logsigmoid(-margins)
