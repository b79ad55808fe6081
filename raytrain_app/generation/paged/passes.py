"""The forward passes of generation: a prefill of packed prompts, and a step that adds one token to each reply."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import Cache, DynamicCache
from transformers.modeling_outputs import BaseModelOutput

from raytrain_app.generation import Prompt
from raytrain_app.generation.paged.blocks import BlockTable
from raytrain_app.model.kinds import kind_of
from raytrain_app.model.loss.root import ModelWithLoss
from raytrain_app.model.packed.attention.cached import BlockReading, CachedSpans
from raytrain_app.model.packed.attention.routing import EncoderDecoderSpans
from raytrain_app.model.packed.attention.spans import Spans
from raytrain_app.model.packed.attention.windows import chunk_size
from raytrain_app.model.packed.cache.states import MixerState, StatefulBatches, stacked, tensors_of
from raytrain_app.model.packed.cache.store import KeyValueStore, Remembering, Slots
from raytrain_app.model.packed.micro_batch import CachedPass, Collator
from raytrain_app.model.parts import mixers
from raytrain_app.parallel.context import ContextParallelGroup
from raytrain_app.parallel.slices import Slices
from raytrain_app.parallel.transfer import to_device

_NO_CACHE = Cache(layers=[])  # for a model without mixers


@dataclass(eq=False)
class CachedSequence:
    """What the cache holds of one sequence: all of its tokens but the last, which the next step reads."""

    tokens: list[int]  # the decoder's
    table: BlockTable
    source: BlockTable | None = None  # the prompt, if an encoder reads it
    state: MixerState | None = None


@dataclass(frozen=True)
class PromptPart:
    """The tokens of a prompt, from `start` to the end of its table, that a prefill computes."""

    prompt: Prompt
    table: BlockTable
    start: int
    sequence: CachedSequence


@dataclass
class Prefill:
    """One pass over the parts of prompts that the cache lacks."""

    is_whole: bool = False  # whether the parts begin with tokens that only the model kind's collator can lay out
    parts: list[PromptPart] = field(default_factory=list)
    tokens: int = 0
    keys: int = 0  # that the parts attend to
    rows: dict[int, int] = field(default_factory=dict)  # by slot, the token of the pass that fills it
    copies: dict[int, int] = field(default_factory=dict)  # by slot, the filled slot that it is copied from

    def add(self, part: PromptPart) -> None:
        slots = part.table.slots(part.start, part.table.length)
        self.parts.append(part)
        self.rows |= zip(slots, range(self.tokens, self.tokens + len(slots)), strict=True)
        self.tokens += len(slots)
        self.keys += part.table.length

    def copy(self, source: int, target: int) -> None:
        if source in self.rows:
            self.rows[target] = self.rows[source]
        else:
            self.copies[target] = self.copies.get(source, source)


@dataclass(frozen=True)
class _FirstPass:
    """What a pass over a made-up example shows of the model."""

    inputs: dict[str, Any]
    encoded: Tensor | None  # [1, tokens, hidden]
    empty_state: MixerState | None


class Passes:
    """Runs a packed model on its cache. Every pass calls the same FSDP units, so ranks can run any two in step."""

    def __init__(self, root: ModelWithLoss, collator: Collator) -> None:
        self.device = collator.device
        self.config = collator.config
        self.kind = kind_of(self.config)
        self.has_encoder: bool = self.config.is_encoder_decoder
        self.has_mixers = bool(mixers(root.model))
        self.own = KeyValueStore()
        self.sources = KeyValueStore()
        self.before_each: Callable[[], object] | None = None  # set while the ranks have to run in step
        self._root = root
        self._collator = replace(collator, context=ContextParallelGroup(), share_prefixes=False, keep_tails=True)
        self._shifts: dict[Hashable, int] = {}  # by context, the position of a later token minus its index
        self._running = _NO_CACHE  # the mixers' cache in the last step
        self._running_rows = 0

    @cached_property
    def first(self) -> _FirstPass:
        """Runs a pass that gives the stores their shapes."""
        batch = self._collator([])
        store = self.sources if self.has_encoder else self.own
        self._prompt_spans(batch.inputs).remember = self._remembering(store, {}, [])
        encoded: list[Tensor] = []
        cache = self._new_cache()
        step = CachedPass(batch.inputs, StatefulBatches([cache], [(1, batch.inputs["input_ids"].shape[1])]))
        if self.has_encoder:
            batch.inputs["spans"].target.remember = self._remembering(self.own, {}, [])
            encoder = self._root.model.get_encoder()
            with encoder.register_forward_hook(lambda *call: encoded.append(call[-1][0])):
                self._run(step)
        else:
            self._run(step)
        for tensor in tensors_of(cache):
            tensor.zero_()
        empty_state = MixerState(cache) if self.has_mixers else None
        return _FirstPass(self._collator([]).inputs, encoded[0] if encoded else None, empty_state)

    @cached_property
    def start_token(self) -> int:
        """The token with which an encoder-decoder's reply begins."""
        return int(self.first.inputs["decoder_input_ids"][0, 0])

    @cached_property
    def bytes_per_state(self) -> int:
        state = self.first.empty_state
        return sum(tensor.nbytes for tensor in tensors_of(state.cache)) if state else 0

    def give_stores_their_shapes(self) -> None:
        """Runs the first pass, unless it has run. The stores can't be sized before it."""
        _ = self.first

    def idle(self) -> None:
        """Runs a pass only so that the other ranks' collectives complete."""
        self._root(self._collator([]), output=self._root.hidden_states)

    def clear(self) -> None:
        self.own.clear()
        self.sources.clear()
        self._shifts.clear()
        self._running = _NO_CACHE

    def prefill(self, plan: Prefill) -> None:
        store = self.sources if self.has_encoder else self.own
        if plan.copies:
            store.copy(Slots.of(list(plan.copies.values()), self.device), Slots.of(list(plan.copies), self.device))
        if not plan.parts:
            return
        caches = [self._cache_for(part.sequence) for part in plan.parts]
        sequences = StatefulBatches(caches, [(1, part.table.length - part.start) for part in plan.parts])
        step = self._whole(plan, sequences) if plan.is_whole else CachedPass(self._continued(plan), sequences)
        earlier = [slot for part in plan.parts for slot in part.table.slots(0, part.start)]
        self._prompt_spans(step.inputs).remember = self._remembering(store, plan.rows, earlier)
        self._run(step)
        if self.has_mixers:
            for part, cache in zip(plan.parts, caches, strict=True):
                part.sequence.state = MixerState(cache)

    def steps(self, sequences: Sequence[CachedSequence]) -> Callable[[Tensor], Tensor]:
        """Returns a function from each sequence's next token to the logits after it. It reads nothing from the device.

        Each call is one position further on. The tables must have room for all the calls.
        """
        reading = BlockReading([each.table.numbers for each in sequences], self.device)
        indices = self._tensor([each.table.length for each in sequences])
        shifts = self._tensor([self._shifts.get(each.table.context, 0) for each in sequences])
        states = StatefulBatches([self._cache_of_all(sequences)], [(len(sequences), 1)])
        sources = [each.source for each in sequences if each.source]
        cross = None
        if sources:
            source_reading = BlockReading([source.numbers for source in sources], self.device)
            ends = self._tensor([source.length - 1 for source in sources])
            cross = CachedSpans(self.sources, source_reading, ends, is_cross=True)

        def step(tokens: Tensor) -> Tensor:
            nonlocal indices
            spans = CachedSpans(self.own, reading, indices, chunk=chunk_size(self.config))
            if cross:
                inputs = self._without_a_source(spans, cross) | {"decoder_input_ids": tokens[None]}
            else:
                inputs = {"input_ids": tokens[None], "position_ids": (indices + shifts)[None], "spans": spans}
            indices = indices + 1
            return self._run(CachedPass(inputs, states), self._root.next_logits)

        return step

    def _without_a_source(self, target: CachedSpans, cross: CachedSpans) -> dict[str, Any]:
        """Returns an encoder-decoder's inputs for a step. The source is made up: the real one's keys are stored."""
        made_up = self.first.inputs
        spans = EncoderDecoderSpans(made_up["spans"].source, target, cross)
        if self.before_each:  # another rank may be running its encoder
            return {"input_ids": made_up["input_ids"], "spans": spans}
        return {"encoder_outputs": BaseModelOutput(self.first.encoded), "spans": spans}

    def _whole(self, plan: Prefill, sequences: StatefulBatches) -> CachedPass:
        examples = []
        for part in plan.parts:
            tokens = np.array(part.prompt[: part.table.length], np.int32)
            example = self._collator.example_class.synthetic(tokens, tokens[:1])
            examples.append(replace(example, images=getattr(part.prompt, "images", ())))
        batch = self._collator(examples)
        if batch.pending:
            positions = batch.pending.on(torch.device("cpu"), torch.float32).get("position_ids")
            if positions is not None:
                self._record_shifts(plan.parts, positions)
        return CachedPass(batch.inputs, sequences, batch.pending)

    def _record_shifts(self, parts: Sequence[PromptPart], positions: Tensor) -> None:
        """An image that is numbered by row and column takes up fewer positions than it has tokens."""
        for part, end in zip(parts, accumulate(part.table.length for part in parts), strict=True):
            highest = int(positions[..., end - part.table.length : end].max())
            self._shifts[part.table.context] = highest + 1 - part.table.length

    def _continued(self, plan: Prefill) -> dict[str, Any]:
        """Returns the inputs for parts that attend to the stored keys before them, which follow the pack's own."""
        parts = plan.parts
        slices = Slices.of([part.table.length - part.start for part in parts], 1)
        bounds = accumulate((part.start for part in parts), initial=plan.tokens)
        prefixes = [(range(start, stop),) if start < stop else () for start, stop in pairwise(bounds)]
        indices = [np.arange(part.start, part.table.length) for part in parts]
        shifted = [own + self._shifts.get(part.table.context, 0) for part, own in zip(parts, indices, strict=True)]
        tokens = [token for part in parts for token in part.prompt[part.start : part.table.length]]
        spans = Spans(
            slices,
            slices,
            causal=True,
            context=self._collator.context,
            device=self.device,
            kernels=self._collator.kernels,
            prefixes=prefixes,
            positions=to_device(np.concatenate(indices), self.device)[None],
            chunk=chunk_size(self.config),
        )
        positions = to_device(np.concatenate(shifted), self.device)
        return {"input_ids": self._tensor(tokens)[None], "position_ids": positions[None], "spans": spans}

    def _prompt_spans(self, inputs: dict[str, Any]) -> Spans:
        return inputs["spans"].cross if self.has_encoder else inputs["spans"]

    def _remembering(self, store: KeyValueStore, rows: dict[int, int], earlier: list[int]) -> Remembering:
        targets = Slots.of(list(rows), self.device)
        return Remembering(store, self._tensor(list(rows.values())), targets, Slots.of(earlier, self.device))

    def _new_cache(self) -> Cache:
        return DynamicCache(config=self.config.get_text_config()) if self.has_mixers else _NO_CACHE

    def _cache_for(self, sequence: CachedSequence) -> Cache:
        return stacked([sequence.state]) if sequence.state else self._new_cache()

    def _cache_of_all(self, sequences: Sequence[CachedSequence]) -> Cache:
        """Returns a cache with a row for each sequence. It is the last step's, unless a sequence has come or gone."""
        empty = self.first.empty_state
        if empty is None:
            return _NO_CACHE
        states = [each.state or empty for each in sequences]
        cache = states[0].cache
        if cache is not self._running or states != [MixerState(cache, row) for row in range(self._running_rows)]:
            cache = stacked(states)
        self._running = cache
        self._running_rows = len(states)
        for row, sequence in enumerate(sequences):
            sequence.state = MixerState(cache, row)
        return cache

    def _run(self, step: CachedPass, output: Callable[..., Tensor] | None = None) -> Tensor:
        if self.before_each:
            self.before_each()
        self.own.begin_pass()
        self.sources.begin_pass()
        return self._root(step, output=output or self._root.hidden_states)

    def _tensor(self, values: list[int]) -> Tensor:
        return to_device(np.array(values, np.int64), self.device)
