"""What the micro-batches of one step, or of one evaluation batch, have in common."""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from raytrain_app.data.examples import Example

References = Mapping[int, float]  # the reference model's log-probability of each example, by `key_of`
Outcome = tuple[Any, Any]  # a row's label and its prediction, in a hashable form that the objective chooses
Confusion = Counter[Outcome]  # the number of rows that have each


def key_of(example: Example) -> int:
    return int.from_bytes(hashlib.blake2b(example.content(), digest_size=8).digest(), "little")


def reference_values(references: References, examples: Iterable[Example]) -> NDArray[np.float64]:
    return np.array([references[key_of(example)] if example.targets else 0.0 for example in examples])


@dataclass
class Tally:
    """The sum and the count of each metric's values on this rank. Every rank must record the same names."""

    sums: dict[str, torch.Tensor] = field(default_factory=dict)
    counts: dict[str, float] = field(default_factory=dict)
    summed: set[str] = field(default_factory=set)  # the metrics that are not divided by a count
    device_totals: dict[str, torch.Tensor] = field(default_factory=dict)  # sums that are no metrics
    # Each reads one micro-batch's outcomes from the device, which is put off so that no micro-batch waits for it.
    outcomes: list[Callable[[], list[Outcome]]] = field(default_factory=list)

    def record(self, values: Mapping[str, torch.Tensor]) -> None:
        """Records a vector of values for each metric."""
        for name, vector in values.items():
            self.add(name, vector.detach().double().sum(), len(vector))

    def add(self, name: str, total: torch.Tensor, count: float) -> None:
        self.sums[name] = self.sums.get(name, 0) + total
        self.counts[name] = self.counts.get(name, 0) + count

    def add_share(self, name: str, share: torch.Tensor) -> None:
        """Adds to a metric that is a plain sum over all ranks and micro-batches."""
        self.add(name, share, 0)
        self.summed.add(name)


@dataclass(frozen=True)
class Step:
    scale: float  # of the summed loss: fp16's loss scale over the denominator, or 1 in evaluation
    references: References
    kl_log_ratios: NDArray[np.float64]  # for each of `Objective.kl_examples`: log p - log p of the reference
    tally: Tally
    replies: int = 0  # in the whole step
    targets: int = 0


@dataclass(frozen=True)
class Totals:
    """What all ranks' tallies add up to."""

    means: dict[str, float]  # a metric of no rows is left out
    confusion: Confusion
