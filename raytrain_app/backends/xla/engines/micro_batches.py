"""A micro-batch on XLA, and the parts of `Outputs` that each engine offers for it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import cast

from torch import Tensor

from raytrain_app.data.batching.packing import Pack
from raytrain_app.data.examples import Example
from raytrain_app.objectives.outputs import OfOutputs, Outputs


@dataclass(frozen=True)
class TokenLossOutputs:
    """The outputs of a language model, which are only its summed cross-entropy."""

    token_loss: Callable[[float], Tensor]  # takes the scale


@dataclass(frozen=True)
class PooledOutputs:
    """The outputs of a model whose head pools, which are only its logits."""

    examples: Sequence[Example]  # with the rows that fill the batch up
    pooled_logits: Callable[[], Tensor]
    context_size: int = 1


@dataclass(frozen=True)
class XlaMicroBatch:
    """A pack and its outputs. The model does not run until an objective asks for one of them."""

    pack: Pack
    outputs: TokenLossOutputs | PooledOutputs

    def run(self, value_of: OfOutputs) -> Tensor:
        # The back end has refused the objectives that ask for the rest of `Outputs`.
        return value_of(cast(Outputs, self.outputs))
