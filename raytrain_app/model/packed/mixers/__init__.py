"""Token mixers: layers that pass information between tokens without attention, such as Mamba 2 and Gated DeltaNet.

Each runs its own `forward`, but on whole examples instead of a slice of the pack.

A mixer is a part of a block that takes the generation cache and has no attention, since whatever mixes tokens has to
remember them while generating. Under context parallelism, each example's mixers run on one rank, because passing a
state from rank to rank would need each mixer's own code. A mixer is tried once to see whether it honours sequence
boundaries: it may have several kernels, and plain code may ignore the boundaries silently.
"""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache

from raytrain_app.model.packed.cache.states import StatefulBatches
from raytrain_app.model.packed.mixers.sequences import Sequences, boundaries_of
from raytrain_app.model.parts import CACHE_ARGUMENTS
from raytrain_app.parallel.compat import pytree

FUSED_DEVICES = {"cuda"}  # where a kernel that takes sequence boundaries may be installed
_TRIAL_LENGTHS = (256, 8)  # the first fills whole chunks, so a right kernel gives the second the same bits


class MixerForward:
    """Stands in for a mixer's `forward`. `current` returns the running pack's examples, or None while generating."""

    def __init__(
        self, mixer: nn.Module, current: Callable[[], Sequences | StatefulBatches | None], without: str = ""
    ) -> None:
        """The mixer is not given the argument named `without`, nor any that only its `**kwargs` would take."""
        self.takes_boundaries: bool | None = None  # until it has been tried
        self._forward = mixer.forward
        self._current = current
        self._in_order = list(inspect.signature(mixer.forward).parameters)
        self._names = set(self._in_order) - {without}
        self._cache_argument = min(CACHE_ARGUMENTS & self._names - {"use_cache"}, default="")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        sequences = self._current()
        if sequences is None:
            return self._forward(*args, **kwargs)
        named = {name: value for name, value in kwargs.items() if name in self._names}
        if isinstance(sequences, StatefulBatches):
            named = dict(zip(self._in_order, args, strict=False)) | named
            args = ()
            named.pop(self._cache_argument, None)
        arguments, structure = pytree.tree_flatten((args, named))
        tensors = {at: each for at, each in enumerate(arguments) if isinstance(each, Tensor)}
        hidden = next(iter(tensors.values()))
        by_token = {at: each[0] for at, each in tensors.items() if each.shape[:2] == hidden.shape[:2]}
        if any(each.ndim > 3 for each in tensors.values()):
            raise ValueError("its attention does not go through transformers' attention interface")
        extra_results: list[None] | None = None

        def call(*inputs: Tensor, **more: Tensor | Cache) -> Tensor:
            nonlocal extra_results
            given = dict(enumerate(arguments)) | dict(zip(by_token, inputs, strict=True))
            own_args, own_kwargs = pytree.tree_unflatten(list(given.values()), structure)
            output = self._forward(*own_args, **own_kwargs, **more)
            extra_results = [None] * (len(output) - 1) if isinstance(output, tuple) else None
            return output[0] if isinstance(output, tuple) else output

        inputs = list(by_token.values())
        if isinstance(sequences, StatefulBatches):
            mixed = sequences.mix(lambda cache, rows: call(*rows, **{self._cache_argument: cache}), inputs)
        else:
            mixed = self._mix_whole_examples(call, sequences, inputs)
        return mixed[None] if extra_results is None else (mixed[None], *extra_results)

    def _mix_whole_examples(self, call: Callable[..., Tensor], sequences: Sequences, inputs: list[Tensor]) -> Tensor:
        if self.takes_boundaries is None:
            hidden = inputs[0][None]
            may_be_fused = hidden.device.type in FUSED_DEVICES and hidden.is_floating_point() and len(inputs) == 1
            self.takes_boundaries = may_be_fused and _keeps_examples_apart(call, hidden)
        whole = list(map(sequences.gather, inputs))
        if self.takes_boundaries:
            return sequences.scatter(call(whole[0][None], **sequences.boundaries)[0])
        batches = zip(*map(sequences.batches.split, whole), strict=True)
        return sequences.scatter(sequences.batches.join([call(*rows) for rows in batches]))


@torch.no_grad()
def _keeps_examples_apart(call: Callable[..., Tensor], like: Tensor) -> bool:
    """Tells whether a mixer that is given boundaries lets nothing of one example reach the next."""
    first = _TRIAL_LENGTHS[0]
    generator = torch.Generator().manual_seed(0)
    rows = torch.randn(2, 1, sum(_TRIAL_LENGTHS), *like.shape[2:], generator=generator).to(like)
    rows[1, :, first:] = rows[0, :, first:]
    same_dropout = partial(torch.random.fork_rng, [like.device] if like.is_cuda else [])
    outputs = []
    try:
        for row in rows:
            with same_dropout():
                outputs.append(call(row, **boundaries_of(_TRIAL_LENGTHS, like.device))[0])
    except Exception:  # the plain code may refuse the boundaries, or not know these arguments
        return False
    one, other = outputs
    return torch.equal(one[first:], other[first:]) and not torch.equal(one[:first], other[:first])
