"""A run on chats that format 1 stopped after step 2 of 4, under a template whose earlier replies it trained wrongly.

`unbroken-metrics.jsonl` is from the same job, run to its end by the same release.
"""

import shutil
from pathlib import Path

import pytest

from raytrain_app import JobError, load_job
from raytrain_app.prepare.used_model.finished import FinishedRun
from raytrain_app.reporting.page.writing import write_report
from raytrain_app.run.record import TOKENISATION
from raytrain_app.tools.inference.local_model import LocalModel
from raytrain_app.training.export.from_checkpoint import export_checkpoint
from tests.support.faults import StopAfter
from tests.support.jobs import read_lines, spec_of, train_on
from tests.support.storage import contents

STORED = Path(__file__).parents[2] / "stored"


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(STORED / "format-1-chats", tmp_path / "stored")


@pytest.fixture
def job(folder):
    moved = [f"storage={folder}", f"model.path={STORED / 'format-1/base'}", f"data.train={folder / 'rows.jsonl'}"]
    return load_job(folder / "chats/job.yaml", moved)


def needs_training(job):
    spec = spec_of(job)
    return spec.folder.needs_training(spec.job, spec.record)


def test_it_continues_on_its_own_tokens_and_still_opens_once_they_are_gone(job, folder):
    assert len(spec_of(job, "name=new").train) == 6 != len(spec_of(job).train)
    train_on(1, job, task=StopAfter(3))
    run = train_on(2, job)
    assert "keeps the tokens of data.train that it began with" in run.notices
    expected = [line["loss"] for line in read_lines(folder / "unbroken-metrics.jsonl")]
    assert run.losses == pytest.approx(expected, rel=1e-5)

    shutil.rmtree(folder / ".raytrain-tokens")
    assert not needs_training(job) and Path(write_report([str(run.folder)], None)).exists()
    assert isinstance(LocalModel(FinishedRun.open(str(run.folder))).answer("the sky?", 3), str)


def test_without_its_tokens_the_advice_leads_on_from_its_checkpoint(job, folder):
    shutil.rmtree(folder / ".raytrain-tokens")
    before = contents(folder / "chats")
    with pytest.raises(JobError, match=r"(?s)prompt that a server builds.*raytrain export .*model\.init_from"):
        needs_training(job)
    assert contents(folder / "chats") == before
    exported = export_checkpoint(str(folder / "chats"), [f"model.path={job.model.path}"], None, None, print)
    afresh, onwards = (
        train_on(1, job, "train.steps=1", *more).losses[0]
        for more in (["name=afresh"], ["name=onwards", f"model.init_from={exported['model']}"])
    )
    assert onwards < afresh


@pytest.mark.parametrize("change", [lambda text: text.replace("grass", "lawn"), lambda text: text + text])
def test_changed_data_is_still_another_run(job, folder, change):
    rows = folder / "rows.jsonl"
    rows.write_text(change(rows.read_text()))
    with pytest.raises(JobError, match=r"(?s)holds a different run.*data\.train: was .*Give this run another name"):
        needs_training(job)


def test_a_run_that_sampled_each_reply_of_a_chat_alone_goes_on_doing_so(job_for):
    messages = [{"role": role, "content": "red"} for role in ("user", "assistant") * 2]
    job = job_for("t5", rows=[{"messages": messages}] * 3)
    job["data"]["chat_template"] = "chatml"
    spec = spec_of(job, "train.steps=2")
    assert spec.train.rows_by_source() == (3,)
    spec.folder.store(spec.job, spec.record)
    for file in Path(spec.folder.path).glob("*job.yaml"):
        file.write_text(
            file.read_text()
            .replace(f"  tokenisation: {TOKENISATION}\n", "")
            .replace("special_tokens: error", "special_tokens: keep")
        )
    assert spec_of(job, "train.steps=2").train.rows_by_source() == (6,)
