"""Assigns a step's examples to packs of even cost, with the same number of packs for every data-parallel rank."""

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from raytrain_app.data.batching.prefixes import unshared_suffixes
from raytrain_app.data.examples import Example, micro_batch_groups

Pack = list[Example]

# Attention copies a prefix's keys and values for each example. The copy takes about this share of a token's memory.
SHARED_TOKEN_SIZE = 1 / 16
_BISECTION_STEPS = 12


@dataclass(frozen=True)
class Cost:
    """The compute cost of an example, in units of one token's pass through the layers' weight matrices."""

    per_target: float = 0.0
    per_token_squared: float = 0.0

    def of(self, example: Example, shared: int = 0) -> float:
        attention = example.tokens**2 - shared**2
        return example.tokens - shared + self.per_target * example.targets + self.per_token_squared * attention


class _Load(NamedTuple):
    cost: float
    size: float


class _Item(NamedTuple):
    examples: Pack  # one example, or a group that has to be in one micro-batch
    alone: _Load  # the load as the first item of a pack
    joining: _Load  # the load added to a pack that already has the item's prefix


_Filled = list[tuple[float, Pack]]  # each pack, with its cost


def assign_to_ranks(
    examples: Sequence[Example], ranks: int, capacity: int, cost: Cost, share: bool = False
) -> list[list[Pack]]:
    """Returns the packs, indexed by [micro-batch][data rank]. A pack may be empty.

    A pack holds at most `capacity` tokens, or one example or pair that is longer than that. If prefixes are shared,
    each repeat of a token counts as `SHARED_TOKEN_SIZE`.
    """

    def load_of(parts: Sequence[tuple[Example, int]]) -> _Load:
        size = sum(example.tokens - shared * (1 - SHARED_TOKEN_SIZE) for example, shared in parts)
        return _Load(sum(cost.of(example, shared) for example, shared in parts), size)

    def item_of(index: int, shared: int) -> _Item:
        group = groups[index]
        in_group = unshared_suffixes(group, share and len(group) > 1)
        first, *rest = [(each.example, each.shared) for each in in_group]
        example, _ = first
        joining = (example, min(shared, example.tokens))
        return _Item(group, load_of([first, *rest]), load_of([joining, *rest]))

    groups = micro_batch_groups(examples)
    suffixes = unshared_suffixes([group[0] for group in groups], share)
    common = min((suffix.shared for suffix in suffixes[1:]), default=0)
    by_cost = sorted((item_of(suffix.index, common) for suffix in suffixes), key=lambda item: -item.alone.cost)
    # Greedy assignment balances best, but separates examples that share more than the prefix common to all.
    ways = [(_pack_greedily, by_cost)]
    if any(suffix.shared > common for suffix in suffixes):
        ways.append((_pack_contiguously, [item_of(suffix.index, suffix.shared) for suffix in suffixes]))

    def fill_every_way(count: int) -> list[_Filled]:
        attempts = [fill(items, count, capacity) for fill, items in ways]
        return [filled for filled in attempts if filled]

    def step_cost(filled: _Filled) -> float:
        """Sums the highest cost of each micro-batch, given the packs in descending order of cost."""
        return sum(cost for cost, _ in filled[::ranks])

    _, most_shared = ways[-1]
    least_size = sum(min(item.joining.size, capacity) for item in most_shared)
    rounds = max(1, math.ceil(least_size / (capacity * ranks)))
    fitting = fill_every_way(rounds * ranks)
    while not fitting:
        rounds += max(1, rounds // 16)
        fitting = fill_every_way(rounds * ranks)
    # Ranks wait for each other in every micro-batch, so packs of similar cost run together.
    ordered = [sorted(filled, key=lambda entry: -entry[0]) for filled in fitting]
    packs = [pack for _, pack in min(ordered, key=step_cost)]
    return [packs[start : start + ranks] for start in range(0, len(packs), ranks) if packs[start]]


def _pack_greedily(items: Sequence[_Item], count: int, capacity: int) -> _Filled | None:
    """Adds each example in turn to the cheapest pack. Returns None if an example does not fit."""
    packs: list[Pack] = [[] for _ in range(count)]
    loads = [(0.0, index, 0.0) for index in range(count)]  # a heap of (cost, pack, size)
    for item in items:
        cost, index, size = loads[0]
        added = item.joining if size else item.alone
        if size and size + added.size > capacity:
            return None
        packs[index] += item.examples
        heapq.heapreplace(loads, (cost + added.cost, index, size + added.size))
    return [(cost, packs[index]) for cost, index, _ in sorted(loads, key=lambda load: load[1])]


def _pack_contiguously(items: Sequence[_Item], count: int, capacity: int) -> _Filled | None:
    """Cuts the examples into contiguous packs, minimising the highest cost. Returns None if they don't fit."""

    def cut(max_cost: float) -> _Filled:
        runs: _Filled = []
        size = math.inf
        for examples, alone, joining in items:
            size += joining.size
            if size <= capacity and runs[-1][0] + joining.cost <= max_cost:
                cost, pack = runs[-1]
                pack.extend(examples)
                runs[-1] = (cost + joining.cost, pack)
            else:
                runs.append((alone.cost, list(examples)))
                size = alone.size
        return runs

    best = cut(math.inf)
    if len(best) > count:
        return None
    low = 0.0
    high = max(cost for cost, _ in best)
    for _ in range(_BISECTION_STEPS):
        middle = (low + high) / 2
        runs = cut(middle)
        if len(runs) <= count:
            best = runs
            high = middle
        else:
            low = middle
    return best + [(0.0, []) for _ in range(count - len(best))]
