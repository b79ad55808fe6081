"""The Python API's rows, overrides, metrics and callbacks."""

from pathlib import Path

import pytest
from typer.testing import CliRunner

import raytrain_app
from raytrain_app import Callback, JobError, api, load_job
from raytrain_app.cli.main import app
from tests.support.faults import kept_steps
from tests.support.jobs import read_lines, spec_of, train_on

datasets = pytest.importorskip("datasets")  # a GPU host without it still collects this file

ROWS = [{"prompt": "sky?", "completion": "blue", "topic": "air"}, {"prompt": "grass?", "completion": "green"}]
SCORING = """
import statistics

def letters(predictions, rows):
    right = [text == row["completion"] for text, row in zip(predictions, rows)]
    return {"right": sum(right), "topics": len({row.get("topic") for row in rows})}

def length(predictions, rows):
    return statistics.fmean(map(len, predictions))

def wordy(predictions, rows):
    return "many"
"""


def test_overrides_may_be_a_dict_of_dotted_keys_or_of_sections(job_for):
    job, prompt = job_for("llama"), "null: {q}"
    expected = load_job(job, ["train.steps=3", "model.lora={rank: 2}", f"data.prompt={prompt}"])
    assert load_job(job, {"train.steps": 3, "model.lora": {"rank": 2}, "data.prompt": prompt}) == expected
    assert (
        load_job(job, {"train": {"steps": 3}, "model": {"lora": {"rank": 2}}, "data": {"prompt": prompt}}) == expected
    )
    with pytest.raises(JobError, match="did you mean steps"):
        load_job(job, {"train.stepz": 3})


def test_rows_in_a_list_or_a_dataset_give_the_tokens_of_the_same_rows_in_a_file(job_for):
    job = job_for("llama", rows=ROWS)
    expected, without_data = spec_of(job).record.content, job | {"data": {}}
    reordered = datasets.Dataset.from_list([ROWS[0], ROWS[1], ROWS[0]]).select([2, 1])
    for rows in (ROWS, iter(ROWS), reordered, reordered.to_iterable_dataset()):
        assert spec_of(api._with_rows(without_data, (), {"data.train": rows})).record.content == expected
    for rows, message in (
        (datasets.DatasetDict(train=reordered), "give one split"),
        ([{"a": {1}}], r"\[0\]: not JSON"),
    ):
        with pytest.raises(JobError, match=message):
            api._with_rows(job, (), {"data.train": rows})


@pytest.mark.slow
def test_a_job_names_metrics_in_a_module_that_only_the_driver_has(job_for, tmp_path, monkeypatch):
    (tmp_path / "own_scoring.py").write_text(SCORING)
    monkeypatch.chdir(tmp_path)
    job = job_for("llama", rows=[*ROWS, {"prompt": "bad"}, ROWS[0]])
    job["data"] |= {"eval": job["data"]["train"], "bad_rows": "skip"}
    job["eval"] = {"metrics": ["own_scoring:letters", "own_scoring:length"], "max_new_tokens": 8, "every": "epoch"}
    settings = ["train={epochs: 20, batch_size: 2, learning_rate: 1e-2, precision: fp32}", "checkpoint.every=epoch"]
    run = train_on(2, job, *settings, "eval.best=right", "export.checkpoint=best")
    assert [run.metrics[f"eval_{name}"] for name in ("right", "topics", "length")] == [3, 2, pytest.approx(13 / 3)]
    evaluated = [line for line in run.lines if "eval_right" in line]
    assert [line["step"] for line in evaluated] == list(range(2, 41, 2)) and kept_steps(run.folder)[-2:] == [38, 40]
    assert run.metrics["exported_step"] == next(line["step"] for line in evaluated if line["eval_right"] == 3) < 40
    for override, message in {
        "eval.metrics=[own_scoring:absent]": "can't import own_scoring:absent",
        "eval.metrics=[own_scoring:wordy]": "wordy gave 'many' as wordy; return a number",
        "eval.best=rigth": "no metric is named rigth; use .*right",
    }.items():
        with pytest.raises(JobError, match=message):
            train_on(1, job, "name=wrong", override, fresh=True)


def test_the_version_and_shell_completion():
    assert CliRunner().invoke(app, ["--version"]).stdout.startswith("raytrain 0.")
    asked = {"_RAYTRAIN_COMPLETE": "complete_bash", "COMP_WORDS": "raytrain pr", "COMP_CWORD": "1"}
    assert CliRunner().invoke(app, [], env=asked, prog_name="raytrain").stdout.split() == ["predict"]


class StopsAtAGoodScore(Callback):
    def __init__(self):
        self.steps, self.saves = [], []

    def on_step(self, step, metrics):
        self.steps.append((step, metrics["loss"]))

    def on_evaluation(self, step, metrics):
        return metrics["eval_known"] == 2

    def on_save(self, step):
        self.saves.append(step)


@pytest.mark.release
def test_a_callback_stops_a_run_on_a_metric_of_the_callers(job_for):
    def known(predictions, rows):
        return sum(text == answers[row["prompt"]] for text, row in zip(predictions, rows, strict=True))

    answers, watcher = {row["prompt"]: row["completion"] for row in ROWS}, StopsAtAGoodScore()
    overrides = {"train": {"steps": 10**6, "learning_rate": 1e-2}, "eval": {"every": 20, "max_new_tokens": 8}}
    given = {"data": datasets.Dataset.from_list(ROWS), "eval_data": ROWS, "callbacks": [watcher], "metrics": [known]}
    result = raytrain_app.train(job_for("llama") | {"data": {}}, overrides, **given)
    lines = read_lines(Path(result.folder, "metrics.jsonl"))
    assert (result.state, result.model, result.metrics["steps"]) == ("stopped", None, len(lines))
    assert watcher.steps == [(line["step"], line["loss"]) for line in lines] and watcher.saves[-1] == len(lines)
