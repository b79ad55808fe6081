import random

import numpy as np
import pytest

from raytrain_app.data.batching.packing import Cost, assign_to_ranks
from raytrain_app.data.examples import Example


def examples_of(lengths):
    return [Example(np.ones(length, np.int32), np.ones(length, np.int32)) for length in lengths]


@pytest.mark.parametrize("seed", range(40))
def test_every_example_is_dealt_once_within_capacity_to_equally_many_packs(seed):
    generator = random.Random(seed)
    examples = examples_of(generator.randint(2, 300) for _ in range(generator.randint(1, 90)))
    ranks, capacity = generator.randint(1, 8), generator.choice([1, 64, 256, 4096])
    rounds = assign_to_ranks(examples, ranks, capacity, Cost(0.3, 1e-3))

    packs = [pack for packs in rounds for pack in packs]
    assert sorted(id(example) for pack in packs for example in pack) == sorted(map(id, examples))
    assert all(len(packs) == ranks and any(packs) for packs in rounds)
    assert all(len(pack) <= 1 or sum(example.tokens for example in pack) <= capacity for pack in packs)


def test_ranks_wait_little_and_packs_are_full():
    generator, cost = random.Random(0), Cost(0.3, 1e-4)
    examples = examples_of(int(generator.lognormvariate(5, 0.7)) + 2 for _ in range(256))
    rounds = assign_to_ranks(examples, 4, 2048, cost)
    slowest = sum(max(sum(map(cost.of, pack)) for pack in packs) for packs in rounds)
    assert slowest < 1.02 * sum(map(cost.of, examples)) / 4
    assert sum(example.tokens for example in examples) > 0.8 * len(rounds) * 4 * 2048


def questions(generator, documents, each, system=0, length=400):
    def tokens(count):
        return [generator.randrange(50_000) for _ in range(count)]

    start = tokens(system)
    texts = [start + tokens(length) for _ in range(documents)]
    rows = [text + tokens(generator.randint(10, 60)) for text in texts for _ in range(each)]
    generator.shuffle(rows)
    return [Example(*[np.array(row, np.int32)] * 2) for row in rows]


def distinct(pack):
    seen = {}
    for example in pack:
        node = None
        for token in example.input_ids.tolist():
            node = seen.setdefault((node, token), len(seen))
    return len(seen)


@pytest.mark.parametrize("seed", range(20))
def test_examples_that_share_prefixes_are_dealt_once_and_fit(seed):
    generator = random.Random(seed)
    examples = questions(generator, generator.randint(1, 6), generator.randint(1, 9), generator.choice([0, 200]))
    ranks, capacity = generator.randint(1, 8), generator.choice([1, 700, 1500, 9000])
    rounds = assign_to_ranks(examples, ranks, capacity, Cost(0.3, 1e-3), share=True)

    packs = [pack for packs in rounds for pack in packs]
    assert sorted(id(example) for pack in packs for example in pack) == sorted(map(id, examples))
    assert all(len(packs) == ranks and any(packs) for packs in rounds)
    for pack in packs:
        repeats = sum(example.tokens for example in pack) - distinct(pack)
        assert len(pack) <= 1 or distinct(pack) + repeats / 16 <= capacity


def test_a_documents_questions_stay_on_one_rank():
    examples = questions(random.Random(0), documents=4, each=8, system=50, length=1000)
    (packs,) = assign_to_ranks(examples, 4, 2048, Cost(), share=True)
    assert [len({example.input_ids[:1050].tobytes() for example in pack}) for pack in packs] == [1] * 4


def test_a_prefix_that_all_have_takes_room_once_in_each_pack_and_ranks_stay_even():
    examples = questions(random.Random(0), documents=32, each=1, system=1000, length=0)
    (packs,) = assign_to_ranks(examples, 2, 4096, Cost(), share=True)
    assert abs(distinct(packs[0]) - distinct(packs[1])) < 20 and len(assign_to_ranks(examples, 2, 4096, Cost())) > 4
