"""Copies are counted, and leaked eval rows are left out of the scores, with no command asked for."""

from pathlib import Path
from unittest.mock import patch

import pytest

from raytrain_app import api
from raytrain_app.reporting.events import Notice
from tests.support import reference
from tests.support.jobs import read_lines, spec_of, token_rows, train_on, write_rows

NEW = token_rows([(4, 9), (2, 3), (7, 20)], seed=1)


@pytest.fixture
def job(job_for, tmp_path):
    rows = token_rows()
    job = job_for("llama", rows=[*rows, rows[2], rows[2]])
    job["data"]["eval"] = write_rows(tmp_path / "eval.jsonl", [NEW[0], rows[0], *NEW[1:]])
    return job


def notices_of(job, *overrides):
    events = []
    spec = spec_of(job, *overrides, events=events)
    return spec, "\n".join(event.text for event in events if isinstance(event, Notice))


def test_training_and_a_later_evaluation_score_only_the_rows_that_were_not_trained_on(job, tmp_path, capfd):
    run = train_on(1, job, "train.steps=3", "export.dtype=fp32")
    assert "2 training rows are exact copies" in run.notices and "train.jsonl, line 9 repeats" in run.notices
    assert "leave out 1 of 4 eval rows" in run.notices and "eval.jsonl, line 2)" in run.notices
    model = reference.load(run.folder / "model")
    assert run.metrics["eval_loss"] == pytest.approx(reference.loss(model, NEW).item(), rel=1e-5)

    other = write_rows(tmp_path / "test.jsonl", [*read_lines(job["data"]["train"])[3:5], NEW[2]])
    Path(job["data"]["train"]).unlink()
    scored = api.evaluate(run.folder, [f"data.eval={other}", "train.precision=fp32"])
    assert scored.metrics["eval_loss"] == pytest.approx(reference.loss(model, NEW[2:]).item(), rel=1e-5)
    assert "leave out 2 of 3 eval rows" in capfd.readouterr().err


def test_the_preview_counts_both(job):
    preview = api.preview(job)
    assert (preview["copies"], preview["eval"]["leaked"], preview["eval"]["examples"]) == (2, 1, 3)


def test_eval_data_or_a_named_source_that_has_only_training_rows_is_still_scored(job):
    train = job["data"]["train"]
    spec, notices = notices_of(job, f"data.eval={train}")
    assert len(spec.eval) == 10 and "every eval row is also a training row" in notices
    spec, notices = notices_of(job, f"data.eval=[{job['data']['eval']}, {{path: {train}, name: seen}}]")
    assert spec.eval.rows_by_source() == (3, 10) and "every row of the eval source seen" in notices


def test_a_run_that_began_by_scoring_its_leaks_goes_on_doing_so(job):
    with patch("raytrain_app.prepare.run.TOKENISATION", 4):
        spec = spec_of(job)
        with spec.folder.claim(spec.job, spec.record, False):
            pass
    assert len(spec_of(job).eval) == 4 and len(spec_of(job, "name=new").eval) == 3


def test_a_renamed_file_is_named_as_it_is_now(job, tmp_path):
    spec_of(job)
    moved = Path(job["data"]["train"]).rename(tmp_path / "moved.jsonl")
    _, notices = notices_of(job, f"data.train={moved}")
    assert "cached" in notices and f"{moved}, line 9 repeats {moved}, line 3" in notices
