"""Puts prompts into the cache. Only the tokens that no other sequence has there are computed."""

from collections.abc import Callable, Hashable, Sequence

import numpy as np
from torch import Tensor

from raytrain_app.data.batching.prefixes import common_prefix_length
from raytrain_app.generation import Prompt
from raytrain_app.generation.paged.blocks import BlockTable, BlockTree, Copies
from raytrain_app.generation.paged.passes import CachedSequence, Passes, Prefill, PromptPart
from raytrain_app.model.packed.cache.states import MixerState, stacked
from raytrain_app.model.packed.cache.store import BLOCK_TOKENS
from raytrain_app.planning.estimates.generation import PREFILL_TOKENS

_KEYS_PER_TOKEN = 16  # limits the stored keys that a prefill gathers
_COMMON_PREFIX = "the beginning of all prompts"  # kept as if it were a conversation


class PromptCache:
    """Owns the blocks of the running sequences, and of the conversations that are kept for their next turn."""

    def __init__(self, passes: Passes) -> None:
        self._passes = passes
        passes.give_stores_their_shapes()
        self._own = BlockTree()
        self._sources = BlockTree()
        self._kept: dict[Hashable, CachedSequence] = {}  # the oldest first
        self._plan = Prefill()
        self._last: tuple[Prompt, CachedSequence] | None = None  # the plan's last prompt
        self._copied_states: list[tuple[CachedSequence, CachedSequence]] = []  # after the pass, from and to
        self._released: list[CachedSequence] = []  # after the pass, which may copy from them
        self._most_tokens = PREFILL_TOKENS["cuda" if passes.device.type == "cuda" else "cpu"]

    @property
    def bytes(self) -> int:
        passes = self._passes
        blocks = self._own.used * passes.own.bytes_per_block + self._sources.used * passes.sources.bytes_per_block
        return blocks + len(self._kept) * passes.bytes_per_state

    def expect(self, prompts: Sequence[Prompt]) -> None:
        """Computes and keeps the beginning that these sorted prompts share. A mixer's state can't be cut back to it."""
        passes = self._passes
        if len(prompts) < 2 or any(passes.kind.inseparable_tokens(passes.config, prompt) for prompt in prompts):
            return
        shared = common_prefix_length(np.array(prompts[0]), np.array(prompts[-1]))
        shared = min(shared, *(len(prompt) - 1 for prompt in prompts))
        if passes.has_mixers and shared >= BLOCK_TOKENS and prompts[0] != prompts[-1]:
            sequence = self.start(prompts[0][: shared + 1], _COMMON_PREFIX)
            self.prefill()
            self.finish(sequence, _COMMON_PREFIX)

    def start(self, prompt: Prompt, conversation: Hashable = None) -> CachedSequence:
        """Plans to compute what the cache lacks of the prompt. The sequence is ready after `prefill`."""
        passes = self._passes
        inseparable = passes.kind.inseparable_tokens(passes.config, prompt)
        context = (getattr(prompt, "digest", None), tuple(prompt[:inseparable])) if inseparable else None
        is_repeated = self._last is not None and self._last[0] == prompt
        if passes.has_encoder:
            sequence = CachedSequence([passes.start_token], BlockTable(object()))
            sequence.source, copies = self._sources.table_for(prompt, context)
            self._plan_rest(
                self._sources, PromptPart(prompt, sequence.source, sequence.source.length, sequence), copies
            )
        else:
            sequence = CachedSequence(list(prompt), BlockTable(None))
            if passes.has_mixers:
                sequence.table, copies = self._own.fork(self._take_state(sequence, context, is_repeated))
            else:
                sequence.table, copies = self._own.table_for(prompt[:-1], context)
            self._plan_rest(self._own, PromptPart(prompt, sequence.table, sequence.table.length, sequence), copies)
        self._last = (prompt, sequence)
        if conversation in self._kept:
            self._released.append(self._kept.pop(conversation))
        return sequence

    def prefill(self) -> None:
        self._reserve()
        self._passes.prefill(self._plan)
        for source, target in self._copied_states:
            target.state = source.state
        for sequence in self._released:
            self._release(sequence)
        self._plan = Prefill()
        self._last = None
        self._copied_states = []
        self._released = []

    def steps(self, sequences: Sequence[CachedSequence], count: int) -> Callable[[Tensor], Tensor]:
        """Returns `Passes.steps`, with room for `count` of them."""
        for sequence in sequences:
            self._own.make_room(sequence.table, count)
        self._reserve()
        return self._passes.steps(sequences)

    def extend(self, sequence: CachedSequence, new: list[int]) -> None:
        """Records the tokens that some steps chose. Each step stored the token before its own."""
        sequence.tokens += new
        self._own.append(sequence.table, sequence.tokens[sequence.table.length : -1])

    def finish(self, sequence: CachedSequence, conversation: Hashable) -> None:
        if conversation is None:
            self._release(sequence)
            return
        if sequence.state:  # or it would hold on to the whole batch's
            sequence.state = MixerState(stacked([sequence.state]))
        self.forget(conversation)
        self._kept[conversation] = sequence

    def forget(self, conversation: Hashable) -> None:
        if conversation in self._kept:
            self._release(self._kept.pop(conversation))

    def evict(self) -> bool:
        """Forgets the oldest kept conversation. Returns False if there is none."""
        if not self._kept:
            return False
        self.prefill()  # which may copy from it
        self.forget(next(iter(self._kept)))
        return True

    def _take_state(self, sequence: CachedSequence, context: Hashable, is_repeated: bool) -> BlockTable:
        """Gives the sequence the latest state of the mixers that fits it. Returns the table that goes with it."""
        if is_repeated and self._last:
            self._copied_states.append((self._last[1], sequence))
            return self._last[1].table
        before_last = sequence.tokens[:-1]
        fitting = (
            kept
            for kept in self._kept.values()
            if kept.table.context == context and before_last[: kept.table.length] == kept.tokens[:-1]
        )
        longest = max(fitting, key=lambda kept: kept.table.length, default=None)
        if longest is None:
            return BlockTable(context)
        sequence.state = longest.state
        return longest.table

    def _plan_rest(self, tree: BlockTree, part: PromptPart, copies: Copies) -> None:
        """Plans to fill the part's table: with an encoder's whole prompt, or else all but its last token."""
        for source, target in copies:
            self._plan.copy(source, target)
        missing = part.prompt[part.start :] if self._passes.has_encoder else part.prompt[part.start : -1]
        if not missing:
            return
        is_whole = part.table.context is not None and not part.start
        plan = self._plan
        is_full = plan.tokens + len(missing) > self._most_tokens or plan.keys >= _KEYS_PER_TOKEN * self._most_tokens
        if plan.parts and (is_full or plan.is_whole != is_whole):
            self.prefill()
        self._plan.is_whole = is_whole
        tree.append(part.table, missing)
        self._plan.add(part)

    def _release(self, sequence: CachedSequence) -> None:
        self._own.release(sequence.table)
        if sequence.source:
            self._sources.release(sequence.source)

    def _reserve(self) -> None:
        self._passes.own.reserve(self._own.size)
        self._passes.sources.reserve(self._sources.size)
