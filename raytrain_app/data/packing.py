"""Dealing a step's examples into packs of even cost, the same number for every data rank."""

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass

from raytrain_app.data.examples import Example

Pack = list[Example]


@dataclass(frozen=True)
class Cost:
    """The work of an example, in units of one token passing through the blocks' matrices."""

    per_target: float = 0.0
    per_token_pair: float = 0.0

    def of(self, example: Example) -> float:
        return example.tokens + self.per_target * example.targets + self.per_token_pair * example.tokens**2


def deal(examples: Sequence[Example], ranks: int, capacity: int, cost: Cost) -> list[list[Pack]]:
    """Packs by [micro-batch][data rank]. A pack may be empty.

    A pack holds at most `capacity` tokens, or one example that is longer than that.
    """
    costed = sorted(((cost.of(example), example) for example in examples), key=lambda pair: -pair[0])
    rounds = max(1, math.ceil(sum(min(example.tokens, capacity) for example in examples) / (capacity * ranks)))
    while (packs := _fill(costed, rounds * ranks, capacity)) is None:
        rounds += max(1, rounds // 16)
    # Ranks wait for each other in every micro-batch, so packs of like cost run together.
    return [packs[start : start + ranks] for start in range(0, len(packs), ranks) if packs[start]]


def _fill(costed: Sequence[tuple[float, Example]], count: int, capacity: int) -> list[Pack] | None:
    """Each example, dearest first, joins the cheapest pack. Returns the packs dearest first, if all fit."""
    packs: list[Pack] = [[] for _ in range(count)]
    loads = [(0.0, index, 0) for index in range(count)]  # a heap of (cost, pack, tokens)
    for cost, example in costed:
        total, index, tokens = loads[0]
        if tokens and tokens + example.tokens > capacity:
            return None
        packs[index].append(example)
        heapq.heapreplace(loads, (total + cost, index, tokens + example.tokens))
    return [packs[index] for _, index, _ in sorted(loads, key=lambda load: (-load[0], load[1]))]
