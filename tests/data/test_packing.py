import random

import numpy as np
import pytest

from raytrain_app.data.examples import Example
from raytrain_app.data.packing import Cost, deal


def examples_of(lengths):
    return [Example(np.ones(length, np.int32), np.ones(length, np.int32)) for length in lengths]


@pytest.mark.parametrize("seed", range(40))
def test_every_example_is_dealt_once_within_capacity_to_equally_many_packs(seed):
    generator = random.Random(seed)
    examples = examples_of(generator.randint(2, 300) for _ in range(generator.randint(1, 90)))
    ranks, capacity = generator.randint(1, 8), generator.choice([1, 64, 256, 4096])
    rounds = deal(examples, ranks, capacity, Cost(0.3, 1e-3))

    packs = [pack for packs in rounds for pack in packs]
    assert sorted(id(example) for pack in packs for example in pack) == sorted(map(id, examples))
    assert all(len(packs) == ranks and any(packs) for packs in rounds)
    assert all(len(pack) <= 1 or sum(example.tokens for example in pack) <= capacity for pack in packs)


def test_ranks_wait_little_and_packs_are_full():
    generator, cost = random.Random(0), Cost(0.3, 1e-4)
    examples = examples_of(int(generator.lognormvariate(5, 0.7)) + 2 for _ in range(256))
    rounds = deal(examples, 4, 2048, cost)
    slowest = sum(max(sum(map(cost.of, pack)) for pack in packs) for packs in rounds)
    assert slowest < 1.02 * sum(map(cost.of, examples)) / 4
    assert sum(example.tokens for example in examples) > 0.8 * len(rounds) * 4 * 2048
