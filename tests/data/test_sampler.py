from hypothesis import given, settings
from hypothesis import strategies as st

from raytrain_app.data.batching.sampler import Mixture, _order


def one_source(rows, batch_size, shuffle, seed):
    return Mixture(((rows, 1.0),), batch_size, shuffle, seed)


def test_without_shuffling_steps_take_rows_in_file_order_past_an_epoch():
    assert [one_source(5, 2, False, 0).rows(step) for step in range(1, 6)] == [[0, 1], [2, 3], [4], [0, 1], [2, 3]]


def test_each_epoch_takes_each_row_once_in_an_order_of_its_own():
    def epoch(number, seed):
        return [row for step in range(1, 8) for row in one_source(50, 8, True, seed).rows(7 * number + step)]

    orders = [epoch(0, seed=0), epoch(1, seed=0), epoch(0, seed=1)]
    assert all(sorted(order) == list(range(50)) != order for order in orders)
    assert len(set(map(tuple, orders))) == 3
    assert epoch(0, seed=0) == orders[0]


@settings(derandomize=True, database=None, deadline=None)
@given(st.integers(1, 300), st.integers(1, 40), st.booleans(), st.integers(0, 2**63 - 1), st.randoms())
def test_a_steps_rows_do_not_depend_on_which_steps_were_asked_for_before(examples, size, shuffle, seed, random):
    order = one_source(examples, size, shuffle, seed)
    per_epoch = order.steps_per_epoch
    batches = {step: order.rows(step) for step in range(1, 2 * per_epoch + 1)}
    for first in (1, per_epoch + 1):
        epoch = [batches[step] for step in range(first, first + per_epoch)]
        assert sorted(row for batch in epoch for row in batch) == list(range(examples))
        assert all(len(batch) == size for batch in epoch[:-1]) and epoch[-1]
    for step in random.sample(list(batches), 2):
        _order.cache_clear()
        assert order.rows(step) == batches[step]
