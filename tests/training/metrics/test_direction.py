"""Which value of `eval.best` is the best."""

import pytest

from raytrain_app import JobError
from tests.support.faults import StopAfter
from tests.support.jobs import spec_of, train_on

ROWS = [{"prompt": "sky?", "completion": "blue"}, {"prompt": "grass?", "completion": "green"}]
METRICS = """
def wer(predictions, rows):
    return sum(text != row["completion"] for text, row in zip(predictions, rows)) / len(rows)

def win_loss(predictions, rows):
    return 1 - wer(predictions, rows)

def length(predictions, rows):
    return sum(map(len, predictions))

def brevity(predictions, rows):
    return length(predictions, rows)

brevity.greater_is_better = False
"""


@pytest.fixture
def job(job_for, tmp_path, monkeypatch):
    (tmp_path / "directed.py").write_text(METRICS)
    monkeypatch.chdir(tmp_path)
    job = job_for("llama", rows=ROWS)
    job["data"]["eval"] = {"path": job["data"]["train"], "name": "colours"}
    metrics = [f"directed:{name}" for name in ("wer", "win_loss", "length", "brevity")]
    return job | {"eval": {"metrics": ["exact_match", *metrics], "every": 2, "max_new_tokens": 8}}


def test_each_metric_has_its_direction_or_the_job_is_asked_for_it(job):
    lowest, highest = (
        ["loss", "perplexity", "colours_perplexity", "wer", "colours_wer", "brevity"],
        ["exact_match", "win_loss"],
    )
    found = {name: spec_of(job, f"eval.best={name}").job.eval.direction for name in (*lowest, *highest)}
    assert found == dict.fromkeys(lowest, "min") | dict.fromkeys(highest, "max")
    with pytest.raises(JobError, match=r"eval\.direction: length scores right and wrong replies alike"):
        spec_of(job, "eval.best=length")
    assert spec_of(job, "eval.best=length", "eval.direction=max").job.eval.direction == "max"
    assert spec_of(job).job.export.checkpoint == "last"


@pytest.mark.slow
def test_the_checkpoint_with_the_fewest_errors_is_exported(job):
    settings = ["eval.best=wer", "train={steps: 24, learning_rate: 1e-2, precision: fp32}"]
    train_on(1, job, *settings, task=StopAfter(3))
    run = train_on(1, job, *settings)
    errors = {line["step"]: line["eval_wer"] for line in run.lines if "eval_wer" in line}
    assert errors[2] > run.metrics["eval_wer"] == min(errors.values())
    assert run.metrics["exported_step"] == min(errors, key=errors.get) < 24
