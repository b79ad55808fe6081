"""A run that began before every column was accounted for reads its rows as it did."""

import openpyxl
import pytest

from raytrain_app.data.formats import forms
from raytrain_app.errors import JobError
from tests.support.faults import StopAfter
from tests.support.jobs import spec_of, train_on

ROWS = [{"ask": f"what is {word}?", "say": word} for word in ("red", "the sky", "blue at night", "green")]
TEMPLATES = ["data.prompt='{ask}'", "data.completion='{say}'"]


def begun_earlier(monkeypatch, job, *settings):
    with monkeypatch.context() as earlier:
        earlier.setattr("raytrain_app.prepare.run.TOKENISATION", 3)
        train_on(1, job, "train.steps=2", "data.special_tokens=keep", *settings, task=StopAfter(1))


def texts_of(spec):
    decode = spec.source.tokenizer().decode
    return [decode(example.input_ids) for example in spec.train.take(range(len(spec.train)))]


def test_its_unread_columns_stay_unread_and_do_not_stop_it(job_for, monkeypatch):
    job = job_for("llama", rows=[row | {"system": "Rhyme.", "context": "More."} for row in ROWS])
    begun_earlier(monkeypatch, job, *TEMPLATES)
    assert "Rhyme" not in texts_of(spec_of(job, "train.steps=2", *TEMPLATES))[0]
    assert "Resuming after step 1" in train_on(1, job, "train.steps=2", *TEMPLATES).notices
    with pytest.raises(JobError, match="the column context holds"):
        spec_of(job, "name=new", *TEMPLATES)
    assert "Rhyme" in texts_of(spec_of(job, "name=new", "data.ignore=[context]", *TEMPLATES))[0]


def test_a_merged_cell_stays_blank_below_its_first_row(job_for, monkeypatch, tmp_path):
    book = openpyxl.Workbook()
    for row in (["instruction", "input", "output"], ["Name it.", "Ferry", "a"], ["Spell it.", None, "b"]):
        book.active.append(row)
    book.active.merge_cells("B2:B3")
    book.save(tmp_path / "rows.xlsx")
    job = job_for("llama") | {"data": {"train": str(tmp_path / "rows.xlsx")}}
    begun_earlier(monkeypatch, job)
    assert ["Ferry" in text for text in texts_of(spec_of(job, "train.steps=2"))] == [True, False]
    assert ["Ferry" in text for text in texts_of(spec_of(job, "name=new"))] == [True, True]


def test_it_goes_on_without_the_rows_that_it_skipped_though_they_can_be_read_now(job_for, monkeypatch):
    rows = [{"prompt": row["ask"], "completion": row["say"]} for row in ROWS]
    job = job_for("llama", rows=[{"question": "Why?", "completion": "So."}, *rows])
    with monkeypatch.context() as earlier:
        earlier.delitem(forms._KNOWN, ("question", "completion"))
        earlier.setattr("raytrain_app.data.cache.files.CACHE_VERSION", 0)
        begun_earlier(monkeypatch, job, "data.bad_rows=skip")
    run = train_on(1, job, "train.steps=2", "data.bad_rows=skip")
    assert "Resuming after step 1" in run.notices and "train: 4 examples" in run.notices
    assert len(spec_of(job, "name=new").train) == 5
