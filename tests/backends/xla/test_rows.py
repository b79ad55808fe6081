"""Packing and the hosts' shares, which need no PyTorch/XLA."""

import math

import numpy as np
import pytest
import torch

from raytrain_app.backends.xla.engines.rows import RowShapes
from raytrain_app.backends.xla.share import Share
from raytrain_app.config.tpus import shard_size
from raytrain_app.data.examples import IGNORED
from tests.backends.xla.test_shapes import some_examples


@pytest.mark.parametrize(
    ("batch_size", "micro_tokens", "most_padding"), [(32, 2048, 0.1), (100, 512, 0.1), (8, 8192, 0.3)]
)
def test_every_example_is_placed_once_in_two_shapes_and_each_host_fills_its_own_rows(
    batch_size, micro_tokens, most_padding
):
    examples = some_examples(False, count=800, longest=400)
    steps = [examples[start : start + batch_size] for start in range(0, 800, batch_size)]
    shapes = RowShapes.fitted([[each.tokens for each in step] for step in steps[::2]], 400, 4, micro_tokens)
    packs = [pack for step in steps for pack in shapes.packs(step)]
    assert len({pack.shape for pack in packs}) <= 2
    assert all(math.prod(pack.shape) <= 4 * micro_tokens and pack.shape[0] in (4, 8, 16) for pack in packs)
    assert 1 - sum(each.tokens for each in examples) / sum(math.prod(pack.shape) for pack in packs) < most_padding

    found = []
    for pack in packs:
        for own in (Share(4, 2, host, 4).rows(pack.shape[0]) for host in (0, 1)):
            arrays = pack.arrays(own)
            assert not np.delete(arrays["segments"], own, 0).any()
            assert (arrays["targets"][arrays["segments"] == 0] == IGNORED).all()
            for row in own:
                for segment in range(1, arrays["segments"][row].max() + 1):
                    at = arrays["segments"][row] == segment
                    assert arrays["position_ids"][row, at].tolist() == list(range(at.sum()))
                    found.append((arrays["input_ids"][row, at].tolist(), arrays["targets"][row, at].tolist()))
    assert sorted(found) == sorted((each.input_ids.tolist(), [*each.labels[1:], IGNORED]) for each in examples)


def test_one_long_example_does_not_lengthen_every_step():
    shapes = RowShapes.fitted([[100] * 16] * 20, longest=5000, devices=4, micro_tokens=2048)
    assert shapes.shapes == [(4, 5056), (4, 448)]


@pytest.mark.parametrize(("shard", "copies"), [("all", 1), (2, 2), ("node", 4), ("none", 4)])
@pytest.mark.parametrize("shape", [(64, 8), (5, 37), (3,), ()])
def test_the_hosts_parts_tile_a_weight(shard, copies, shape):
    held = torch.zeros(shape)
    for host in range(4):
        held[Share(16, 4, host, shard_size(shard, 16, 4)).part(shape)] += 1
    assert (held == (copies if shape else 4)).all()
