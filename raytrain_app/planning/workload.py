"""The micro-batches that a run will have, as far as its first steps tell."""

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from raytrain_app.data.examples import Examples
from raytrain_app.data.order import Order
from raytrain_app.data.packing import Pack, deal
from raytrain_app.data.prefixes import tails
from raytrain_app.job.schema import Job
from raytrain_app.model.attention.portable import KEYS_WORTH_RECOMPUTING
from raytrain_app.parallel.layout import Layout
from raytrain_app.planning.footprint import Footprint, terms

SAMPLED_EXAMPLES = 2048


@dataclass(frozen=True)
class Workload:
    first_steps: list[Pack]  # each one's examples
    steps: int | None  # of the whole run, if that is known
    heaviest: Pack  # if there are later steps: the longest example, and those of the step with the most tokens
    is_made_up: bool = False  # so what its examples have in common means nothing

    @classmethod
    def of(cls, job: Job, examples: Examples) -> "Workload":
        order = Order(len(examples), job.train.batch_size, job.data.shuffle, job.seed)
        steps = job.train.steps or order.steps_per_epoch
        sampled = min(steps, order.steps_per_epoch, math.ceil(SAMPLED_EXAMPLES / order.batch_size))
        lengths = examples.lengths() + examples.lengths("labels") * examples.encoder_decoder
        heaviest = examples.take(heaviest_rows(order, lengths, steps) if steps > sampled else [])
        return cls([examples.take(order.rows(step + 1)) for step in range(sampled)], steps, heaviest)


def heaviest_rows(order: Order, lengths: NDArray[np.int64], steps: int) -> list[int]:
    """Within the first epoch: the longest row, and then the rest of the heaviest step."""
    rows = np.array(replace(order, batch_size=order.examples).rows(1)[: steps * order.batch_size])
    step = np.add.reduceat(lengths[rows], np.arange(0, len(rows), order.batch_size)).argmax()
    heaviest = sorted(order.rows(int(step) + 1), key=lambda row: -lengths[row])
    return [int(rows[lengths[rows].argmax()]), *heaviest[1:]]


@dataclass(frozen=True)
class Packs:
    """A workload as it is dealt under one `micro_tokens`. A pack is that of all the context peers together."""

    rounds: float  # micro-batches in a step, on average
    accumulates: bool  # some step has several
    step_terms: NDArray[np.float64]  # [terms]: a data rank's in a step, on average
    terms: NDArray[np.float64]  # [packs, terms]
    kept_terms: NDArray[np.float64]  # the same, with only the pairs whose scores a kernel would keep
    repeated: NDArray[np.int64]  # [packs]: tokens that examples take from the one before
    targets: int  # the most in a pack
    longest: int  # tokens in an example

    @property
    def step_tokens(self) -> float:
        return self.step_terms[1] + self.step_terms[3]

    @classmethod
    def of(cls, workload: Workload, footprint: Footprint, layout: Layout, micro_tokens: int, share: bool) -> "Packs":
        capacity, share = micro_tokens * layout.context if footprint.packed else 1, share and not workload.is_made_up
        dealt = [deal(step, layout.data, capacity, footprint.cost, share) for step in workload.first_steps]
        packs = [pack for step in dealt for round_ in step for pack in round_ if pack]
        # However a later step is dealt, its fullest pack is about this.
        repeated = {tail.example: tail.shared for tail in tails(workload.heaviest, share)}
        tokens = np.cumsum([0, *(example.tokens - repeated[example] for example in workload.heaviest)])
        packs.append(workload.heaviest[: max(1, (tokens[1:] <= min(capacity, tokens[-1] / layout.data)).sum())])
        every = np.array([terms(pack, share) for pack in packs])
        most_keys = KEYS_WORTH_RECOMPUTING if footprint.packed else np.inf
        return cls(
            rounds=sum(map(len, dealt)) / len(dealt),
            accumulates=any(len(step) > 1 for step in dealt) or bool(tokens[-1] > capacity * layout.data),
            step_terms=every[:-1].sum(0) / len(dealt) / layout.data,
            terms=every,
            kept_terms=np.array([terms(pack, share, most_keys) for pack in packs]),
            repeated=np.array([sum(tail.shared for tail in tails(pack, share)) for pack in packs]),
            targets=max(sum(example.targets for example in pack) for pack in packs),
            longest=max(len(example.input_ids) for pack in packs for example in pack),
        )
