"""Starting a new run where an earlier one ended."""

import pytest

from raytrain_app import JobError
from tests.support.jobs import LORA, spec_of, train_on

TOKENS = 'model.add_tokens=["<a>"]'


@pytest.fixture
def job(job_for, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    job = job_for("llama")
    job["data"]["eval"] = job["data"]["train"]
    job["train"] |= {"steps": 2, "learning_rate": 1e-2}
    return job


@pytest.mark.cases(fast=1, ci=4)
@pytest.mark.parametrize(
    ("first", "second", "part"),
    [
        ([], [], ""),
        ([], [LORA], "/model"),
        ([LORA], [], ""),
        ([LORA], [LORA], ""),
        ([LORA, TOKENS, "export.merge=false"], [LORA, TOKENS], "/adapter"),
        ([TOKENS], [TOKENS], ""),
        ([LORA, TOKENS], [LORA], ""),
    ],
)
def test_the_new_run_starts_at_the_earlier_runs_last_eval_loss(job, first, second, part):
    earlier = train_on(1, job, "name=first", *first)
    later = train_on(2, job, "name=second", f"model.init_from={earlier.folder}{part}", *second)
    assert later.metrics["initial_eval_loss"] == pytest.approx(earlier.metrics["eval_loss"], rel=1e-5)
    assert later.metrics["eval_loss"] < earlier.metrics["eval_loss"] < earlier.metrics["initial_eval_loss"]


def test_an_adapter_that_does_not_fit_is_refused(job, tiny):
    start = f"model.init_from={train_on(1, job, 'name=first', LORA, 'export.merge=false').folder}"
    for settings, message in [
        ([], "is an adapter; set model.lora"),
        ([LORA, "model.lora.rank=4"], "model.lora.rank: the adapter in model.init_from has 3, not 4"),
        ([LORA, "model.lora.alpha=6"], "model.lora.alpha: .* has 5, not 6"),
        ([LORA, "model.lora.targets=[q_proj]"], "model.lora.targets: the adapter"),
        ([LORA, "model.lora.rslora=true"], "model.lora.rslora: the adapter"),
        ([LORA, f"model.path={tiny('llama-untied')}"], f"adapter was trained on; .* which was {tiny('llama')}"),
    ]:
        with pytest.raises(JobError, match=message):
            spec_of(job, start, *settings)


def test_another_model_an_unfinished_run_and_an_empty_folder_are_refused(job, tiny, tmp_path):
    folder = train_on(1, job, "name=first").folder
    with pytest.raises(JobError, match=r"has model_type llama, but model\.path has gpt2"):
        spec_of(job, f"model.init_from={folder}", f"model.path={tiny('gpt2')}")
    (folder / "result.json").unlink()
    with pytest.raises(JobError, match="has not finished"):
        spec_of(job, f"model.init_from={folder}")
    with pytest.raises(JobError, match="there is no run, model or adapter"):
        spec_of(job, f"model.init_from={tmp_path / 'nothing'}")
