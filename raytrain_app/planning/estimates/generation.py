"""How the generator divides its memory, and what a worker therefore needs to generate or to score."""

import math
from dataclasses import dataclass, replace

from raytrain_app.config.resolved import Execution
from raytrain_app.config.schema.job import Job
from raytrain_app.model.packed.cache.store import BLOCK_TOKENS, POOL_GROWTH
from raytrain_app.parallel.layout import Layout
from raytrain_app.planning.estimates.footprint import DECODER_TOKENS, TOKENS, Footprint
from raytrain_app.planning.estimates.memory import CPU_PROCESS_BYTES, Memory
from raytrain_app.planning.estimates.parameters import (
    Unit,
    gathered_in_training,
    gathered_units,
    local_share,
    temporary_weight_bytes,
)
from raytrain_app.planning.plan import InferenceNeeds, OnlineStep
from raytrain_app.planning.workload import Workload

# Of the unused memory. The rest is for a prefill's activations, and for the pools as they grow.
SHARE_FOR_WEIGHTS = 0.8
SHARE_FOR_CACHE = 0.6
# Beyond these, a larger batch is hardly faster.
MOST_RUNNING = {"cpu": 64, "cuda": 512}
# A prefill takes prompts until it has this many tokens. A longer prompt is a pass of its own.
PREFILL_TOKENS = {"cpu": 512, "cuda": 8192}
# The `micro_tokens` of a model that is not trained, or whose memory can't be estimated.
UNSIZED_MICRO_TOKENS = {"cpu": 2048, "cuda": 4096}
_HELD_BETWEEN_STEPS = ("parameters", "optimizer", "teacher", "reference", "reward_model")
_COPIES_OF_LOGITS = 4
_COPIES_OF_SCORES = 5
_WORKER_COUNTS = {"cpu": (1,), "cuda": (1, 2, 4, 8, 16, 32, 64)}  # more CPU workers would share the same memory


def step_bytes(vocabulary: int, heads: int, keys: int) -> int:
    """Returns the bytes of one reply's logits and attention scores in a decoding step."""
    return 4 * (_COPIES_OF_LOGITS * vocabulary + _COPIES_OF_SCORES * heads * keys)


@dataclass(frozen=True)
class InferenceEstimate:
    """Estimates memory as if every prompt were as long as the longest example, and every reply reached its limit."""

    job: Job
    execution: Execution
    model: Footprint  # as it trains
    workload: Workload
    room: int | None
    new_tokens: int  # the limit on a reply
    group_size: int = 1  # the replies that share a prompt's cache
    most_replies: float = math.inf  # that a worker is asked for

    def during_training(self, layout: Layout, training: Memory) -> InferenceNeeds:
        """Returns what an evaluation needs beside the training state. The gradients are freed by then."""
        held = {name: size for name, size in training.parts.items() if name in _HELD_BETWEEN_STEPS}
        return self._needs(self.model, layout, gathered_in_training(self.model, layout, self.execution), held)

    def online_step(self, layout: Layout, training: Memory) -> OnlineStep | None:
        """Describes a step of an online objective, with what its sampling needs beside the training state."""
        settings = self.job.online
        if settings is None:
            return None
        replies = len(self.workload.first_steps[0])
        reply_tokens = max(example.targets for example in self.workload.examples)
        own_replies = math.ceil(replies / (layout.data * layout.context))
        in_groups = replace(self, new_tokens=reply_tokens, group_size=settings.group_size, most_replies=own_replies)
        sampling = None if self.job.sampling.server else in_groups.during_training(layout, training)
        prompts = replies // settings.group_size
        has_reference = settings.keeps_starting_weights
        return OnlineStep(prompts, settings.group_size, reply_tokens, settings.updates, has_reference, sampling)

    def of_export(self) -> InferenceNeeds:
        """Returns what `predict` needs on the fewest workers that it fits, or else on one."""
        model = self.model.frozen()
        tried = []
        for workers in _WORKER_COUNTS[self.execution.device]:
            ranks = list(range(workers))
            layout = Layout([[rank] for rank in ranks], [ranks])
            held = {"parameters": local_share(model, layout).frozen_bytes}
            tried.append(self._needs(model, layout, gathered_units(model, layout, offload=False), held))
            if tried[-1].fits is not False:
                return tried[-1]
        return tried[0]

    def _needs(self, model: Footprint, layout: Layout, gathered: list[Unit], held: dict[str, int]) -> InferenceNeeds:
        room = math.inf if self.room is None else self.room
        device = self.execution.device
        parts: dict[str, float] = {**held, "process": CPU_PROCESS_BYTES if device == "cpu" else 0}
        root, *units = (unit.gathered_bytes(model.itemsize) for unit in gathered)
        whole = root + sum(units)
        gathers_once = whole <= SHARE_FOR_WEIGHTS * max(0, room - sum(parts.values()))
        parts["gathered_weights"] = whole if gathers_once else root + 2 * max(units, default=0)
        unused = room - sum(parts.values())

        # An online objective's examples have their made-up replies already.
        longest = max(each.reply_start if self.job.online else each.tokens for each in self.workload.examples)
        temporary = temporary_weight_bytes(model, layout)
        replies = 0
        if self.job.objective_settings.generates:
            replies = self._replies_at_once(longest, unused, temporary)
            parts |= self._generating(replies, longest)
        else:
            parts["activations"] = self._activations(max(longest, UNSIZED_MICRO_TOKENS[device]))
        parts["activations"] += temporary
        sizes = {name: int(size) for name, size in parts.items()}
        peak = sum(sizes.values())
        fits = None if self.room is None else peak <= self.room
        return InferenceNeeds(layout.data * layout.context, sizes, peak, replies, gathers_once, fits)

    def _replies_at_once(self, prompt: int, unused: float, temporary: float) -> int:
        """Returns the most replies that the generator admits and that fit. It always admits one."""
        batch_size = self.job.eval.batch_size
        most = MOST_RUNNING[self.execution.device] if batch_size == "auto" else batch_size
        own, shared, step = self._per_reply(prompt)
        share = SHARE_FOR_CACHE * unused / (own + shared / self.group_size + step)
        counts = range(int(max(0, min(most, share, self.most_replies))), 1, -1)
        fitting = (count for count in counts if sum(self._generating(count, prompt).values()) + temporary <= unused)
        return next(fitting, 1)

    def _generating(self, replies: int, prompt: int) -> dict[str, float]:
        own, shared, step = self._per_reply(prompt)
        prompts = math.ceil(replies / self.group_size)
        prompts_in_a_prefill = min(prompts, math.ceil(PREFILL_TOKENS[self.execution.device] / prompt))
        prefill = self._activations(prompts_in_a_prefill * prompt)
        return {"cache": POOL_GROWTH * (replies * own + prompts * shared), "activations": max(prefill, replies * step)}

    def _per_reply(self, prompt: int) -> tuple[float, float, int]:
        """Returns the bytes of a reply's own cache, of the cache that its group shares, and of its decoding step."""
        model = self.model
        keys = BLOCK_TOKENS * math.ceil((prompt + self.new_tokens) / BLOCK_TOKENS)
        per_token = float(model.kv[:, [TOKENS, DECODER_TOKENS]].max(1).sum())
        if not model.packed:  # the dry run sees only the keys of packed attention
            per_token = 2 * len(model.kv) * model.hidden * model.kv_heads / model.heads * model.itemsize
        shared = prompt - prompt % BLOCK_TOKENS if model.packed else 0
        return (keys - shared) * per_token, shared * per_token, step_bytes(model.vocabulary, model.heads, keys)

    def _activations(self, tokens: int) -> float:
        """Without gradients, a pass holds no more than one block would save for its backward pass."""
        model = self.model
        return tokens * float((model.saved[:, TOKENS] + model.mixed).max(initial=0))
