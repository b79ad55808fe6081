"""Admits requests while there is room, adds tokens to all running replies, and drops each one as soon as it ends."""

from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import takewhile

import numpy as np
import torch

from raytrain_app.generation import Completion, OnTokens, Prompt, ReplyRequest
from raytrain_app.generation.padded import room_to_reply
from raytrain_app.generation.paged.blocks import blocks_for
from raytrain_app.generation.paged.passes import CachedSequence, Passes
from raytrain_app.generation.paged.prompts import PromptCache
from raytrain_app.generation.sampling import RandomStream, choose_tokens, refuse_nan
from raytrain_app.model.loss.distribution import Decoding
from raytrain_app.model.packed.cache.store import BLOCK_TOKENS
from raytrain_app.parallel.transfer import to_device
from raytrain_app.planning.estimates.generation import MOST_RUNNING, step_bytes

# The host waits for a GPU only after this many steps. A reply that has ended runs on until then, and is then cut.
STEPS_BETWEEN_READS = {"cpu": 1, "cuda": 8}


@dataclass(eq=False)
class RunningReply:
    number: int
    request: ReplyRequest
    sequence: CachedSequence
    limit: int
    stream: RandomStream
    generated: list[int] = field(default_factory=list)
    log_probabilities: list[float] = field(default_factory=list)


class Scheduler:
    """Generates for one rank. Its cache is valid only as long as the weights do not change."""

    def __init__(self, passes: Passes, stop_ids: Sequence[int], memory: int, batch_size: int | None = None) -> None:
        self.running: list[RunningReply] = []
        self.cache = PromptCache(passes)
        self._passes = passes
        self._device = "cuda" if passes.device.type == "cuda" else "cpu"
        self._stop_ids = frozenset(stop_ids)
        self._memory = memory
        self._batch_size = batch_size or MOST_RUNNING[self._device]
        self._waiting: deque[tuple[int, ReplyRequest]] = deque()

    @property
    def has_work(self) -> bool:
        return bool(self.running or self._waiting)

    def generate(
        self, requests: Sequence[ReplyRequest], decoding: Decoding, on_tokens: OnTokens | None = None
    ) -> list[Completion]:
        self.add(enumerate(requests))
        done: dict[int, Completion] = {}
        while self.has_work:
            done |= self.advance(decoding, on_tokens)
        return [done[number] for number in range(len(requests))]

    def add(self, numbered: Iterable[tuple[int, ReplyRequest]]) -> None:
        """Queues requests. Sorting puts those that begin alike together, so that they are running at the same time."""
        added = sorted(numbered, key=lambda item: (item[1].prompt, getattr(item[1].prompt, "digest", b"")))
        self.cache.expect([request.prompt for _, request in added])
        self._waiting += added

    def advance(self, decoding: Decoding, on_tokens: OnTokens | None = None) -> dict[int, Completion]:
        """Admits what fits, and takes a few steps. Returns the replies that have ended, by number."""
        done = self._admit()
        if self.running:
            self._step(decoding, on_tokens)
        ended = [reply for reply in self.running if self._has_ended(reply)]
        for reply in ended:
            self.running.remove(reply)
            self.cache.finish(reply.sequence, reply.request.conversation)
            done[reply.number] = Completion.of(reply.generated, reply.log_probabilities, list(self._stop_ids))
        return done

    def _admit(self) -> dict[int, Completion]:
        """Starts waiting requests. Returns those that have no room for even one token."""
        without_room = {}
        while self._waiting and len(self.running) < self._batch_size:
            number, request = self._waiting[0]
            limit = room_to_reply(self._passes.config, len(request.prompt), request.max_new_tokens)
            if not self._make_room(request.prompt, limit) and self.running:
                break
            self._waiting.popleft()
            if limit < 1:
                without_room[number] = Completion([], None, [])
                continue
            sequence = self.cache.start(request.prompt, request.conversation)
            self.running.append(RunningReply(number, request, sequence, limit, RandomStream(request.stream)))
        self.cache.prefill()
        return without_room

    def _make_room(self, prompt: Prompt, limit: int) -> bool:
        """Tells whether a reply fits even if all reach their limits, so that none ever has to be started again."""
        passes = self._passes
        needed = [reply.sequence.table.length + reply.limit - len(reply.generated) for reply in self.running]
        held = sum(len(reply.sequence.table.blocks) for reply in self.running)
        needed.append(passes.kind.prompt_positions(len(prompt)) + limit)
        to_come = (sum(map(blocks_for, needed)) - held) * passes.own.bytes_per_block
        to_come += blocks_for(len(prompt)) * passes.sources.bytes_per_block
        to_come += len(needed) * self._working_bytes(max(*needed, len(prompt)))
        while self.cache.bytes + to_come > self._memory:
            if not self.cache.evict():
                return False
        return True

    def _working_bytes(self, longest: int) -> int:
        """Returns what a step needs for each reply, besides its blocks."""
        config = self._passes.config.get_text_config()
        heads = getattr(config, "num_attention_heads", 0)
        keys = blocks_for(longest) * BLOCK_TOKENS
        return step_bytes(config.vocab_size, heads, keys) + 2 * self._passes.bytes_per_state

    def _step(self, decoding: Decoding, on_tokens: OnTokens | None) -> None:
        running = self.running
        device = self._passes.device
        count = self._steps_until_a_read()
        logits_after = self.cache.steps([reply.sequence for reply in running], count)
        draws = to_device(np.stack([reply.stream.draws(count) for reply in running], axis=1), device, torch.float64)
        tokens = to_device(np.array([reply.sequence.tokens[-1] for reply in running]), device)
        results = []
        for step_draws in draws:
            tokens, log_probabilities = choose_tokens(logits_after(tokens), decoding, step_draws)
            results.append(torch.stack([tokens.double(), log_probabilities.double()]))
        for reply, (chosen, values) in zip(running, torch.stack(results).permute(2, 1, 0).tolist(), strict=True):
            refuse_nan(values)
            self.cache.extend(reply.sequence, list(map(int, chosen)))
            new = reply.sequence.tokens[-count:][: reply.limit - len(reply.generated)]
            reply.generated += new
            reply.log_probabilities += values[: len(new)]
            if on_tokens:
                on_tokens(list(takewhile(lambda token: token not in self._stop_ids, new)))

    def _steps_until_a_read(self) -> int:
        """A reply may run past its limit, and is then cut, but never past the model's last position."""
        wanted = max(reply.limit - len(reply.generated) for reply in self.running)
        config = self._passes.config
        most = min(STEPS_BETWEEN_READS[self._device], wanted)
        if most == 1:
            return most
        for reply in self.running:
            done = len(reply.generated)
            most = min(most, room_to_reply(config, len(reply.request.prompt), done + most) - done)
        return most

    def _has_ended(self, reply: RunningReply) -> bool:
        recent = reply.generated[-STEPS_BETWEEN_READS[self._device] :]
        return len(reply.generated) >= reply.limit or not self._stop_ids.isdisjoint(recent)
