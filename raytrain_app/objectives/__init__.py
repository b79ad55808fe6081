"""Objectives: what a row teaches the model. `config/registry.py` lists the implementations."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pkgutil import resolve_name
from types import SimpleNamespace
from typing import Any, Protocol

from torch import Tensor

from raytrain_app.config.schema.job import Job
from raytrain_app.config.schema.objective import objective_settings
from raytrain_app.data.examples import Example
from raytrain_app.data.tokenize.encoder import Encoded, RowEncoder
from raytrain_app.objectives.step import Confusion, Step


class Outputs(Protocol):
    """What an objective may ask of the model for one micro-batch. Each method runs the forward pass."""

    @property
    def examples(self) -> Sequence[Example]:
        """The micro-batch's examples. A rank without any has one with no targets."""

    @property
    def peers(self) -> int:
        """The number of context-parallel ranks, which all get the same values for whole examples."""

    def summed_loss(self, scale: float) -> Tensor:
        """Returns `scale` times the cross-entropy, summed over this rank's targets."""

    def log_probabilities(self) -> Tensor:
        """Returns the log-probability of each example's targets: [examples], float64."""

    def scores(self) -> Tensor:
        """Returns a reward model's score of each example: [examples], float64."""

    def class_logits(self) -> Tensor:
        """Returns a classifier's logits for each example: [examples, classes], float32."""

    def distillation_loss(self, scale: float, temperature: float, sft_weight: float) -> tuple[Tensor, Tensor]:
        """Returns `scale` times the summed loss of this rank's targets, and its summed divergence and cross-entropy."""


class Objective(ABC):
    """A step's loss is the sum of its micro-batches' losses over all ranks, divided by `denominator`."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.settings = SimpleNamespace(**objective_settings(job.objective).values)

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

    def probes(self, examples: Sequence[Example]) -> list[Example]:
        """Returns more examples that a step compares with the reference before it trains, for `Step.probe_ratios`."""
        return []

    def trial_loss(self, outputs: Outputs, scale: float) -> Tensor:
        """Returns a loss that needs no other model, on which compiled code is compared with eager."""
        return outputs.summed_loss(scale)

    def metrics(self, means: dict[str, float]) -> dict[str, float]:
        """Returns what a step reports, given the mean of each value that `loss` recorded."""
        return means

    def confusion_metrics(self, confusion: Confusion, is_evaluation: bool) -> dict[str, float]:
        """Returns the metrics of the predictions that `loss` recorded, if it recorded any."""
        return {}

    def eval_metrics(self, loss: float) -> dict[str, float]:
        """Returns what only an evaluation reports."""
        return {}


def objective_for(job: Job) -> Objective:
    return resolve_name(objective_settings(job.objective).traits.path)(job)
