import pytest
import torch
from transformers import get_scheduler

from raytrain_app.job.schema import TrainSection
from raytrain_app.training.schedule import learning_rate


@pytest.mark.parametrize("schedule", ["cosine", "linear", "constant"])
@pytest.mark.parametrize(("warmup", "steps"), [(0, 0), (0.07, 7), (0.071, 8), (4, 4)])
def test_the_rate_climbs_to_its_peak_then_follows_transformers(schedule, warmup, steps):
    train = TrainSection(steps=100, learning_rate=0.5, schedule=schedule, warmup=warmup)
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=0.5)
    (theirs,) = get_scheduler(schedule.replace("constant", "constant_with_warmup"), optimizer, steps, 100).lr_lambdas
    expected = [0.5 * (step / steps if step <= steps else theirs(step - 1)) for step in range(1, 101)]
    assert [learning_rate(train, step) for step in range(1, 101)] == pytest.approx(expected)


def test_a_run_of_one_step_learns():
    assert learning_rate(TrainSection(steps=1, learning_rate=0.5), 1) == 0.5
