"""`torch.compile` for each block and for the chunked loss, with dynamic shapes and an eager fallback.

Blocks are compiled inside FSDP's hooks and inside gradient checkpointing, so one graph serves every layer of a kind, in
any layout.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from raytrain_app.errors import first_line
from raytrain_app.model.loss.chunked import chunk_loss
from raytrain_app.model.loss.root import ModelWithLoss
from raytrain_app.model.packed.micro_batch import MicroBatch
from raytrain_app.model.packed.mixers import MixerForward
from raytrain_app.model.parts import blocks
from raytrain_app.parallel.compat import compile_errors, compiler_settings

# Dropout draws the masks that eager code would, so the two can be compared, and a run may change between them.
_BACKEND: dict[str, Any] = {"backend": "inductor", "options": {"fallback_random": True}}


class Compiler:
    """Compiled code runs only inside `training_on`. Evaluating and generating stay eager, and compile nothing."""

    def __init__(self) -> None:
        self.fault: str | None = None  # why compiling failed; from then on everything is eager
        self.on_fault: Callable[[str], None] = lambda _: None
        self.calls = 0  # how many calls ran compiled
        self._is_on = False
        self._has_run: set[Callable[..., Any]] = set()  # the functions that ran compiled in this micro-batch

    def attach(self, root: ModelWithLoss) -> None:
        """Compiles each block's `forward`, not FSDP's hooks. Call this before gradient checkpointing wraps it."""
        if not root.records_routers:  # transformers records the routers' logits with hooks that can't be compiled
            for block in filter(_has_fixed_steps, blocks(root.model)):
                block.forward = self._with_fallback(block.forward)
                if any(parameter.requires_grad for parameter in block.parameters()):
                    block.register_forward_pre_hook(_input_needs_gradient)
        compiled = self._with_fallback(chunk_loss)

        def loss_of_chunk(logits: torch.Tensor, *rest: Any) -> tuple[torch.Tensor, torch.Tensor | None]:
            function = compiled if len(logits) > 1 else chunk_loss  # torch specialises on size 1
            return function(logits, *rest)

        root.chunk_loss = loss_of_chunk

    @contextmanager
    def training_on(self, batch: MicroBatch) -> Iterator[None]:
        """Runs a forward and backward pass compiled. One-token slices stay eager, as torch specialises on size 1."""
        self._is_on = batch.fewest_tokens > 1
        try:
            with compiler_settings():
                yield
        finally:
            self._is_on = False
            self._has_run.clear()

    def _with_fallback(self, eager: Callable[..., Any]) -> Callable[..., Any]:
        compiled = torch.compile(eager, fullgraph=True, dynamic=True, **_BACKEND)

        def run(*args: Any, **kwargs: Any) -> Any:
            # A block that is recomputed has to run as it did the first time, even if a later one has failed.
            if self._is_on and (self.fault is None or eager in self._has_run):
                try:
                    result = compiled(*args, **kwargs)
                except compile_errors() as error:  # raised before any of the graph, or its collectives, has run
                    self.fault = first_line(getattr(error, "inner_exception", error))
                    self.on_fault(self.fault)
                else:
                    self._has_run.add(eager)
                    self.calls += 1
                    return result
            return eager(*args, **kwargs)

        return run


def _has_fixed_steps(block: nn.Module) -> bool:
    """Tells whether one graph can serve every pack. It can't with a mixer, or a part that sets `varies_by_pack`."""
    return not any(
        isinstance(part.forward, MixerForward) or getattr(part, "varies_by_pack", False) for part in block.modules()
    )


def _input_needs_gradient(block: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """Makes the first block's input require a gradient under LoRA too. That costs less than a second compilation."""
    if args and torch.is_grad_enabled() and not args[0].requires_grad:
        return (args[0].detach().requires_grad_(), *args[1:])
    return None
