import random

import numpy as np
import pytest

from raytrain_app.backends.xla.engines.shapes import Shapes
from raytrain_app.data.examples import IGNORED
from tests.support.jobs import example_of


def some_examples(pair, count=200, longest=700):
    generator = random.Random(0)

    def tokens(length):
        return np.array([generator.randrange(1, 99) for _ in range(length)], np.int32)

    rows = [tokens(generator.randrange(2, longest)) for _ in range(count)]
    return [example_of(row, tokens(generator.randrange(1, 200)) if pair else row, pair) for row in rows]


@pytest.mark.parametrize(("pair", "most_shapes"), [(False, 5), (True, 15)])
def test_every_target_is_scored_once_in_a_few_shapes(pair, most_shapes):
    shapes, examples, seen, targets = Shapes(4, 512, 10, None), some_examples(pair), set(), []
    for pack in (pack for start in range(0, 200, 10) for pack in shapes.packs(examples[start : start + 10])):
        inputs, wanted = shapes.padded(pack)
        rows, length = inputs["input_ids"].shape
        assert rows % 4 == 0 and rows <= 12 and (rows == 4 or rows * (length + pair * wanted.shape[1]) <= 4 * 512)
        assert inputs["attention_mask"].any(1).all()
        seen.add((rows, length, wanted.shape))
        targets += [tuple(row[row != IGNORED]) for row in wanted if (row != IGNORED).any()]
    assert sorted(targets) == sorted(tuple(example.labels[not pair :]) for example in examples)
    assert 1 < len(seen) <= most_shapes


def test_padding_stops_at_the_models_last_position():
    assert [Shapes(4, 512, 8, 100).length(tokens) for tokens in (1, 64, 65, 100)] == [64, 64, 100, 100]
