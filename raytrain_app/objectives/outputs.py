"""What an objective may ask of the model. These are primitives: each objective builds its own loss from them."""

from collections.abc import Callable, Sequence
from typing import Protocol

from torch import Tensor

from raytrain_app.data.examples import Example
from raytrain_app.model.loss.chunked import LogitRule, LogitsOfTargets
from raytrain_app.model.loss.distribution import UNCHANGED, Decoding
from raytrain_app.model.packed.micro_batch import Targets, TokenValues


class TokenLoss(Protocol):
    """A loss of each target's logits, in place of the cross-entropy. Targets are indexed as in `Outputs.targets`."""

    def of_chunk(
        self, logits: Tensor, rows: Tensor, factors: Tensor, rule: LogitRule, with_grad: bool
    ) -> tuple[Tensor, Tensor | None]:
        """Returns the sum of each loss times its factor and, if asked, the gradient for the head's output.

        logits: [rows, vocabulary], before `rule` is applied; rows (the targets' indices) and factors: [rows, 1].
        """

    def plainly(self, logits: Tensor) -> Tensor:
        """Returns the summed loss through autograd, as `raytrain check`'s reference. logits: [targets, vocabulary]."""


class Outputs(Protocol):
    """The model on one micro-batch. Each method runs a forward pass."""

    @property
    def examples(self) -> Sequence[Example]:
        """The micro-batch's examples. A rank without any has one with no targets."""

    @property
    def context_size(self) -> int:
        """The number of context-parallel ranks, which all get the same values for whole examples."""

    @property
    def targets(self) -> Targets:
        """This rank's targets. Examples that share a prefix share its targets too."""

    def token_log_probabilities(self, decoding: Decoding = UNCHANGED) -> TokenValues:
        """Returns the log-probability of each target, in the distribution that `decoding` draws from."""

    def token_loss(self, scale: float, loss: TokenLoss | None = None) -> Tensor:
        """Returns `scale` times a loss summed over this rank's targets, without ever holding all their logits."""

    def pooled_logits(self) -> Tensor:
        """Returns the head's output for each whole example, if the head pools: [examples, outputs]."""

    def teacher_logits(self) -> LogitsOfTargets:
        """Runs the teacher, and returns a function that gives its logits for some of `targets`."""


OfOutputs = Callable[[Outputs], Tensor]
