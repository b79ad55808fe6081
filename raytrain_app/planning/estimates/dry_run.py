"""One forward pass with placeholder weights, and what it shows of each block."""

import weakref
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from raytrain_app.data.batching.packing import Pack
from raytrain_app.model.kinds import kind_of, output_layer
from raytrain_app.model.loss.root import ModelWithLoss
from raytrain_app.model.packed.attention.routing import EncoderDecoderSpans
from raytrain_app.model.packed.mixers.sequences import Batches
from raytrain_app.model.parts import blocks, mixers
from raytrain_app.model.transforms.experts import fused_experts, is_given_every_token
from raytrain_app.model.transforms.experts.group import RunExperts
from raytrain_app.model.verify.placeholders import DryRunMode, is_placeholder

# Token mixers work in chunks of up to this many tokens, so a short example would show only the padding. They are given
# one row of this length instead, and their figures are counted apart, under names with the prefix below.
MIXER_TOKENS = 256
IN_MIXERS = "in mixers: "
_OUTSIDE = -1  # the index, after the blocks, for whatever lies outside them


class DryRun:
    """A forward pass with placeholder weights that counts the bytes saved and the FLOPs of each block."""

    def __init__(self, root: ModelWithLoss) -> None:
        self._root = root
        self._blocks = blocks(root.model)
        self._figures: dict[str, Any] = defaultdict(lambda: np.zeros(len(self._blocks) + 1))
        self._block, self._prefix = _OUTSIDE, ""
        self._mode = DryRunMode()
        self._seen = weakref.WeakSet(parameter.untyped_storage() for parameter in root.parameters())
        self._outputs: dict[Any, list[tuple[int, Any]]] = defaultdict(list)  # (block, output), by kind of block

    def run(self, pack: Pack) -> dict[str, Any]:
        """Returns an array for each figure, with an entry for each block and a last one for outside the blocks."""
        model = self._root.model
        batch = kind_of(model.config).collator(model.config, torch.device("cpu"), self._root.packed)(pack)
        if spans := batch.inputs.get("spans"):
            for each in vars(spans).values() if isinstance(spans, EncoderDecoderSpans) else [spans]:
                each.gather = self._gather
        with ExitStack() as stack:
            for index, block in enumerate(self._blocks):
                block.forward = partial(self._forward, index, block.forward)
                stack.callback(delattr, block, "forward")
            self._watch_mixers(batch, stack)
            self._watch_experts(stack)
            head = output_layer(model)
            stack.enter_context(head.register_forward_pre_hook(lambda *_: self._move_to(_OUTSIDE)))
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(self._save, lambda saved: saved))
            stack.enter_context(self._mode)
            self._root.trace(batch)
        return self._figures

    def _watch_mixers(self, batch: Any, stack: ExitStack) -> None:
        def enter(_: Any, args: Any, kwargs: Any) -> None:
            self._move_to(self._block, IN_MIXERS)
            hidden = args[0] if args else kwargs["hidden_states"]
            self._figures[IN_MIXERS + "inputs"][self._block] += hidden[0, 0].nbytes * MIXER_TOKENS

        for mixer in mixers(self._root.model) if self._root.packed else ():
            rows = (torch.zeros(count, dtype=torch.long) for count in (MIXER_TOKENS, sum(batch.sequences.lengths)))
            batch.sequences.batches = Batches([(1, MIXER_TOKENS)], *rows)
            stack.enter_context(mixer.register_forward_pre_hook(enter, with_kwargs=True))
            stack.enter_context(mixer.register_forward_hook(lambda *_: self._move_to(self._block)))

    def _watch_experts(self, stack: ExitStack) -> None:
        def run(rows: torch.Tensor, counts: torch.Tensor, run_local: RunExperts) -> torch.Tensor:
            self._figures["routed"][self._block] += rows.nbytes
            return run_local(rows, counts)

        def choose_first_experts(experts: Any, args: tuple[torch.Tensor]) -> torch.Tensor:
            """Placeholder weights make every row zero, which would mean that no expert was chosen."""
            chosen = self._root.model.config.get_text_config().num_experts_per_tok
            return args[0] + (torch.arange(len(args[0])) < len(args[0]) // experts.num_experts * chosen)[:, None]

        for experts in fused_experts(self._root.model).values():
            experts.group = SimpleNamespace(run=run)
            if is_given_every_token(experts):
                stack.enter_context(experts.register_forward_pre_hook(choose_first_experts))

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
        self._block, self._prefix = block, prefix

    def _gather(self, key: torch.Tensor, value: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        self._figures["kv"][self._block] += key.nbytes + value.nbytes
        return key, value

    def _save(self, tensor: torch.Tensor) -> None:
        """Counts a tensor that autograd saves, and discards it, since there will be no backward pass."""
        if not is_placeholder(tensor) and (storage := tensor.untyped_storage()) not in self._seen:
            self._seen.add(storage)
            self._figures[self._prefix + "saved"][self._block] += storage.nbytes()
            largest = self._figures[self._prefix + "largest"]
            largest[self._block] = max(largest[self._block], storage.nbytes())
