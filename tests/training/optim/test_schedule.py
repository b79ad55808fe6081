import pytest
import torch
from transformers import get_scheduler

from raytrain_app import JobError
from raytrain_app.config.schema.train import TrainSection
from raytrain_app.training.optim.schedule import learning_rate
from tests.support.jobs import spec_of


@pytest.mark.parametrize("schedule", ["cosine", "linear", "constant"])
@pytest.mark.parametrize(("warmup", "steps"), [(0, 0), (0.07, 7), (0.071, 8), (4, 4)])
def test_the_rate_climbs_to_its_peak_then_follows_transformers(schedule, warmup, steps):
    train = TrainSection(steps=100, learning_rate=0.5, schedule=schedule, warmup=warmup)
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=0.5)
    (theirs,) = get_scheduler(schedule.replace("constant", "constant_with_warmup"), optimizer, steps, 100).lr_lambdas
    expected = [0.5 * (step / steps if step <= steps else theirs(step - 1)) for step in range(1, 101)]
    assert [learning_rate(train, step) for step in range(1, 101)] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("settings", "name", "options"),
    [
        ({"schedule": "cosine"}, "cosine_with_min_lr", {"min_lr": 0.1}),
        ({"schedule": "linear"}, "polynomial", {"lr_end": 0.1}),
        ({"schedule": "wsd"}, "warmup_stable_decay", {"num_decay_steps": 10}),
        ({"schedule": "wsd", "decay": 33}, "warmup_stable_decay", {"num_decay_steps": 33}),
        ({"schedule": "wsd", "decay": 500}, "warmup_stable_decay", {"num_decay_steps": 96}),
    ],
)
def test_the_decay_to_a_minimum_follows_transformers(settings, name, options):
    train = TrainSection(steps=100, learning_rate=0.5, min_learning_rate=0.1, warmup=4, **settings)
    options = options | ({"decay_type": "linear", "min_lr_ratio": 0.2} if train.schedule == "wsd" else {})
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=0.5)
    (theirs,) = get_scheduler(name, optimizer, 4, 100, options).lr_lambdas
    expected = [0.5 * theirs(step - 1) for step in range(5, 101)]
    assert [learning_rate(train, step) for step in range(5, 101)] == pytest.approx(expected)


def test_a_run_of_one_step_learns():
    assert learning_rate(TrainSection(steps=1, learning_rate=0.5), 1) == 0.5


@pytest.mark.parametrize(("warmup", "share"), [(1000, "0.4%"), (1e308, "4e-306%"), (4, None), (0.99, None)])
def test_a_warmup_longer_than_the_run_gets_a_note(job_for, warmup, share):
    events = []
    spec_of(job_for("llama"), "train.steps=4", f"train.warmup={warmup}", events=events)
    notes = [event.text for event in events if getattr(event, "text", "").startswith("train.warmup")]
    assert [f"run's 4 steps, so the learning rate reaches only {share}" in note for note in notes] == [True] * bool(
        share
    )


@pytest.mark.parametrize(
    ("key", "value"), [("epochs", "1e308"), ("epochs", 10**400), ("steps", 10**400)], ids=["float", "int", "steps"]
)
@pytest.mark.parametrize("batch_size", [1, 8])
def test_a_run_too_long_to_count_is_refused(job_for, key, value, batch_size):
    with pytest.raises(JobError, match=f"train.{key}: "):
        spec_of(job_for("llama"), f"train.{key}={value}", f"train.batch_size={batch_size}")
