"""One forward pass with placeholder weights, and what it shows of each block.

The weights are placeholders because SDPA uses a different kernel on the meta device, and fake tensors can't follow
routing that depends on values.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn
from transformers import PreTrainedModel

from raytrain_app.data.batching.packing import Pack
from raytrain_app.model.kinds import kind_of, output_layer
from raytrain_app.model.loss.root import ModelWithLoss
from raytrain_app.model.packed.attention.routing import EncoderDecoderSpans
from raytrain_app.model.packed.micro_batch import MicroBatch
from raytrain_app.model.packed.mixers.sequences import Batches
from raytrain_app.model.parts import blocks, mixers
from raytrain_app.model.verify.placeholders import DryRunMode, is_placeholder

# Token mixers work in chunks of up to this many tokens, so a short example would show only the padding. They are given
# one row of this length instead, and their figures are counted apart, under names with the prefix below.
MIXER_TOKENS = 256
IN_MIXERS = "in mixers: "
_OUTSIDE = -1  # the index, after the blocks, for whatever lies outside them

Figures = dict[str, NDArray[np.float64]]  # by name, each [blocks + 1]
Record = Callable[[str, int], None]  # adds an amount to the named figure of the block that is running
# Hooks into a model to record figures of its own. The hooks that it puts on the stack are removed after the pass.
Watcher = Callable[[PreTrainedModel, Record, ExitStack], None]


class DryRun:
    """A forward pass with placeholder weights that counts the bytes saved and the FLOPs of each block."""

    def __init__(self, root: ModelWithLoss, watchers: Sequence[Watcher]) -> None:
        self._root = root
        self._watchers = watchers
        self._blocks = blocks(root.model)
        self._figures: Figures = defaultdict(lambda: np.zeros(len(self._blocks) + 1))
        self._block = _OUTSIDE
        self._prefix = ""
        self._mode = DryRunMode()
        self._seen = weakref.WeakSet(parameter.untyped_storage() for parameter in root.parameters())
        self._outputs: dict[Hashable, list[tuple[int, object]]] = defaultdict(list)  # (block, output), by its kind

    def run(self, pack: Pack) -> Figures:
        """Returns an array for each figure, with an entry for each block and a last one for outside the blocks."""
        model = self._root.model
        batch = kind_of(model.config).collator(model.config, torch.device("cpu"), self._root.packed)(pack)
        self._watch_attention(batch)
        with ExitStack() as stack:
            for index, block in enumerate(self._blocks):
                block.forward = partial(self._forward, index, block.forward)
                stack.callback(delattr, block, "forward")
            self._watch_mixers(batch, stack)
            for watch in self._watchers:
                watch(model, self._record, stack)
            head = output_layer(model)
            stack.enter_context(head.register_forward_pre_hook(lambda *_: self._move_to(_OUTSIDE)))
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(self._save, lambda saved: saved))
            stack.enter_context(self._mode)
            self._root.trace(batch)
        return self._figures

    def _record(self, name: str, amount: int) -> None:
        self._figures[name][self._block] += amount

    def _watch_attention(self, batch: MicroBatch) -> None:
        spans = batch.inputs.get("spans")
        if isinstance(spans, EncoderDecoderSpans):
            for each in vars(spans).values():
                each.gather = self._gather
        elif spans:
            spans.gather = self._gather

    def _watch_mixers(self, batch: MicroBatch, stack: ExitStack) -> None:
        def enter(_: nn.Module, args: tuple[torch.Tensor, ...], kwargs: dict[str, Any]) -> None:
            self._move_to(self._block, IN_MIXERS)
            hidden = args[0] if args else kwargs["hidden_states"]
            self._figures[IN_MIXERS + "inputs"][self._block] += hidden[0, 0].nbytes * MIXER_TOKENS

        if not self._root.packed:
            return
        for mixer in mixers(self._root.model):
            rows = (torch.zeros(count, dtype=torch.long) for count in (MIXER_TOKENS, sum(batch.sequences.lengths)))
            batch.sequences.batches = Batches([(1, MIXER_TOKENS)], *rows)
            stack.enter_context(mixer.register_forward_pre_hook(enter, with_kwargs=True))
            stack.enter_context(mixer.register_forward_hook(lambda *_: self._move_to(self._block)))

    def _forward(self, index: int, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Runs two blocks of each kind, as the first may pay for tensors that all share. The rest copy the second."""
        hidden = args[0] if args else kwargs["hidden_states"]
        shapes = tuple((name, each.shape, each.requires_grad) for name, each in self._blocks[index].named_parameters())
        outputs = self._outputs[hidden.shape, hidden.requires_grad, shapes]
        if len(outputs) == 2:
            second, output = outputs[1]
            for figures in self._figures.values():
                figures[index] = figures[second]
            return output
        self._figures["inputs"][index] = hidden.nbytes
        self._move_to(index)
        output = forward(*args, **kwargs)
        outputs.append((index, output))
        self._move_to(_OUTSIDE)
        return output

    def _move_to(self, block: int, prefix: str = "") -> None:
        self._figures[self._prefix + "flops"][self._block] += self._mode.flops
        self._figures[self._prefix + "forward"][self._block] += self._mode.forward_flops
        self._mode.flops = self._mode.forward_flops = 0
        self._block = block
        self._prefix = prefix

    def _gather(self, key: torch.Tensor, value: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        self._record("kv", key.nbytes + value.nbytes)
        return key, value

    def _save(self, tensor: torch.Tensor) -> None:
        """Counts a tensor that autograd saves, and discards it, since there will be no backward pass."""
        if is_placeholder(tensor):
            return
        storage = tensor.untyped_storage()
        if storage not in self._seen:
            self._seen.add(storage)
            self._record(self._prefix + "saved", storage.nbytes())
            largest = self._figures[self._prefix + "largest"]
            largest[self._block] = max(largest[self._block], storage.nbytes())
