"""What the training loop needs of a back end: a sharded model and its sharded optimizer."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Protocol, TypeVar

import torch
from transformers import PreTrainedModel

from raytrain_app.data.batching.packing import Pack
from raytrain_app.data.examples import Example
from raytrain_app.generation import Generator, GeneratorSettings
from raytrain_app.model.transforms.tuning.method import ReadTensor
from raytrain_app.objectives.outputs import OfOutputs
from raytrain_app.parallel.stopwatch import Stopwatch
from raytrain_app.training.optim import Optimizer

T = TypeVar("T")

State = dict[str, Any]  # what a checkpoint holds: "model" and "optimizer", each by parameter name
WriteTrace = Callable[[Path], Iterable[str]]  # writes a gzipped Chrome trace, and returns lines that summarise it


class ShardedOptimizer(Protocol):
    """An optimizer over this rank's shards of the fp32 master weights. Biases and norm gains get no weight decay."""

    def sum_of_squares(self) -> torch.Tensor:
        """Returns the squared norm of the gradients that this rank holds."""

    def step(self, gradient_factor: float, learning_rate: float) -> None: ...

    def zero_grad(self) -> None: ...

    def state(self, copy: bool = False) -> State:
        """Returns the live state, or with `copy` a snapshot that is valid until the next snapshot."""

    def restore(self, fill: Callable[[State], T | None], parts: Sequence[str]) -> T | None:
        """Calls `fill`, which writes those parts of a state in place or returns None, and returns its result."""


class PreparedPack(Protocol):
    """A micro-batch in an engine's own form. Only the engine that made it can run it."""

    @property
    def pack(self) -> Pack:
        """The micro-batch's examples."""


PreparedT = TypeVar("PreparedT", bound=PreparedPack)


class Engine(Protocol[PreparedT]):
    """One worker's shard of the model. Every method that computes is a collective."""

    @property
    def model(self) -> PreTrainedModel:
        """The `transformers` model, for its config and its parameters' names."""

    @property
    def data_stopwatch(self) -> Stopwatch:
        """Times the work of preparing batches."""

    @property
    def measures_examples(self) -> bool:
        """Whether `forward` can give a value for each example, and not only a micro-batch's loss."""

    def describe(self) -> str: ...

    def kernel_faults(self) -> dict[str, str | None]:
        """Returns why each of the device's fast attention kernels can't be trusted, or None if it can."""

    def packs(self, examples: Sequence[Example]) -> list[Pack]:
        """Returns this rank's packs of the examples. Every rank gets the same number."""

    def micro_batches(self, examples: Sequence[Example]) -> list[PreparedT]:
        """Returns this rank's packs, prepared as far as is possible without waiting for the device."""

    def forward_backward(self, micro_batch: PreparedT, loss_of: OfOutputs, is_last: bool) -> torch.Tensor:
        """Returns the micro-batch's loss, and accumulates its gradient."""

    def build_optimizer(self, optimizer: Optimizer) -> ShardedOptimizer:
        """Makes the optimizer. Call it once, before the first step."""

    def evaluating(self) -> AbstractContextManager[None]:
        """Puts the model in eval mode, for `forward`."""

    def forward(self, pack: Pack, value_of: OfOutputs) -> torch.Tensor:
        """Returns a loss, or any other function of the model's outputs for the pack."""

    def generator(self, settings: GeneratorSettings) -> Generator:
        """Returns a generator that always has the current weights."""

    def weights(self) -> ReadTensor:
        """Returns a function that gathers a trained parameter or a buffer."""

    def gradient(self, name: str) -> torch.Tensor:
        """Gathers a trained parameter's gradient, on the CPU."""

    def assign(self, name: str, value: torch.Tensor) -> None:
        """Sets a trained parameter, given all of it."""

    def totals(self) -> dict[str, float]:
        """Waits for the device, and returns the back end's own counters. A step's metrics include their increase."""

    def profiling(self) -> AbstractContextManager[WriteTrace]: ...
