from raytrain_app.data.order import Order


def test_without_shuffling_steps_take_rows_in_file_order_past_an_epoch():
    assert [Order(5, 2, False, 0).rows(step) for step in range(1, 6)] == [[0, 1], [2, 3], [4], [0, 1], [2, 3]]


def test_each_epoch_takes_each_row_once_in_an_order_of_its_own():
    def epoch(number, seed):
        return [row for step in range(1, 8) for row in Order(50, 8, True, seed).rows(7 * number + step)]

    orders = [epoch(0, seed=0), epoch(1, seed=0), epoch(0, seed=1)]
    assert all(sorted(order) == list(range(50)) != order for order in orders)
    assert len(set(map(tuple, orders))) == 3
    assert epoch(0, seed=0) == orders[0]
