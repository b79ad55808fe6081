"""A step whose loss spikes names its worst rows, and learns just what it would have learned."""

import math

import pytest

from raytrain_app.training.metrics.spikes import is_spike
from tests.support import reference
from tests.support.jobs import token_rows, train_on


@pytest.mark.parametrize(
    ("loss", "earlier", "expected"),
    [
        (3.0, [1.0, 1.1, 0.9, 1.0], True),
        (math.nan, [], True),
        (9.0, [1.0, 1.0], False),
        (1.4, [1.0] * 8, False),
        (0.05, [0.001] * 8, False),
        (4.0, [1.0, 3.0, 0.5, 2.5, 2.0], False),
    ],
)
def test_a_spike_stands_out_from_both_the_level_and_the_noise(loss, earlier, expected):
    assert is_spike(loss, earlier) == expected


@pytest.mark.cases(fast=1, ci=1)
@pytest.mark.parametrize(
    ("workers", "layout"), [(3, []), (1, []), (2, ["parallel.reshard=step"]), (4, ["parallel.context=2"])]
)
def test_the_junk_in_a_step_is_named_with_its_loss_before_the_update(job_for, workers, layout):
    usual = [{"input_ids": [7, 8, 9] * length, "labels": [-100, *[8, 9, 7] * length][:-1]} for length in (2, 3, 4)]
    (junk,) = token_rows([(3, 40)])
    batches = [usual] * 16 + [[usual[0], junk, usual[1]], usual]
    job = job_for("llama", rows=[row for batch in batches for row in batch])
    run = train_on(workers, job, "train.batch_size=3", "train.learning_rate=0.02", *layout)

    model = reference.load(job["model"]["path"])
    reference.train(model, batches[:16], [0.02] * 16)
    assert [line["step"] for line in run.lines if "worst_rows" in line] == [17]
    worst = run.lines[16]["worst_rows"]
    assert worst[0] == {
        "row": f"{job['data']['train']}, line 50",
        "loss": pytest.approx(reference.loss(model, [junk]).item(), rel=1e-3),
    }
    assert len(worst) == 3 and "The loss of step 17 is" in run.notices
    expected = reference.train(reference.load(job["model"]["path"]), batches, [0.02] * 18)
    assert run.losses == pytest.approx([loss for loss, _ in expected], rel=5e-3)
