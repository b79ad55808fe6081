import pytest

from raytrain_app import JobError
from raytrain_app.parallel.layout import Layout


@pytest.mark.parametrize(
    ("shard", "groups"),
    [
        ("all", [[0, 1, 2, 3]]),
        ("node", [[0, 1], [2, 3]]),
        (2, [[0, 1], [2, 3]]),
        ("data", [[0, 2], [1, 3]]),
        ("context", [[0, 1], [2, 3]]),
        ("none", [[0], [1], [2], [3]]),
    ],
)
def test_four_workers_at_context_2(shard, groups):
    assert Layout.of("aabb", 2, shard) == Layout(context_groups=[[0, 1], [2, 3]], shard_groups=groups)


def test_node_groups_follow_the_nodes():
    assert Layout.of("baba", 1, "node").shard_groups == [[0, 2], [1, 3]]
    with pytest.raises(JobError, match=r"parallel\.shard: node .* they have \[3, 1\]"):
        Layout.of("aaab", 1, "node")


@pytest.mark.parametrize(
    ("shard", "experts", "grid"),
    [
        ("all", 4, [[[0, 1, 2, 3], [4, 5, 6, 7]]]),
        (4, 2, [[[0, 1], [2, 3]], [[4, 5], [6, 7]]]),
        ("none", 4, [[[0, 1, 2, 3]], [[4, 5, 6, 7]]]),
        ("data", 2, [[[0, 2], [4, 6]], [[1, 3], [5, 7]]]),
        ("data", 8, [[[0, 1, 2, 3, 4, 5, 6, 7]]]),
    ],
)
def test_expert_groups_are_made_within_the_fewest_shard_groups(shard, experts, grid):
    assert Layout.of("aaaabbbb", 2, shard, experts).expert_grid == grid
