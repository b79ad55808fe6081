"""`raytrain predict`, against plain `generate`."""

import csv
import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

import openpyxl
import pyarrow.parquet as pq
import pytest
from transformers import AutoTokenizer

from raytrain_app import JobError
from raytrain_app.generation.workers import WorkersGenerator
from raytrain_app.prepare.used_model.finished import FinishedRun
from raytrain_app.run.leases import Lease
from raytrain_app.storage.location import Location
from raytrain_app.tools.inference.prediction import (
    check_output,
    delete_unneeded_files,
    prepare_prediction,
    write_predictions,
)
from raytrain_app.tools.inference.task import PredictionTask
from tests.support import reference
from tests.support.commands import raytrain
from tests.support.jobs import job_dict, read_lines, train_on, write_rows
from tests.support.ranks import on_ranks
from tests.tools.inference.conftest import PAIRS

QUESTIONS = [*PAIRS, "sky?", "", "sky?", "two\n\nlines", "the user asks " * 30, *(f"red {n}?" for n in range(12))]
ROWS = [{"id": number, "q": question} for number, question in enumerate(QUESTIONS)]


def prepared_for(run, source, *overrides):
    finished = FinishedRun.open(str(run))
    source = str(source) if isinstance(source, Path) else source
    return prepare_prediction(finished, finished.job_for_questions(overrides), source, print, map)


def predicted(run, source, output, *overrides, workers=1):
    prepared = prepared_for(run, source, f"parallel.workers={workers}", *overrides)
    on_ranks(workers, PredictionTask(prepared.parts, chooses_resharding=workers != 2), prepared.spec)
    write_predictions(prepared, Location.of(output))
    delete_unneeded_files(prepared)
    return read_lines(output) if output.suffix == ".jsonl" else output


def plain(run, chats):
    return [columns["prediction"] for columns in plain_columns(run, chats)]


def plain_columns(run, chats):
    model, tokenizer, replies = reference.load(run / "model"), AutoTokenizer.from_pretrained(run / "model"), []
    for messages in chats:
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        output = model.generate(**prompt, max_new_tokens=16, do_sample=False)[0, prompt.input_ids.shape[1] :]
        text = tokenizer.decode(output, skip_special_tokens=True).strip()
        has_stopped = tokenizer.decode(output[-1:]) in ("<|im_end|>", "</s>")
        replies.append({"prediction": text, "prediction_finish": "stop" if has_stopped else "length"})
    return replies


def asking(*texts, system="be brief"):
    turns = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]
    return [{"role": "system", "content": system}, *turns]


@pytest.fixture(scope="module")
def expected(fitted):
    chats = [asking(f"Q: {question}") for question in QUESTIONS]
    replies = plain(fitted, chats)
    assert replies[:4] == list(PAIRS.values()) and len(set(replies)) > 4
    return [row | reply for row, reply in zip(ROWS, plain_columns(fitted, chats), strict=True)]


@pytest.fixture
def rows(tmp_path):
    return write_rows(tmp_path / "rows.jsonl", ROWS)


@pytest.mark.parametrize("workers", [1, 2, 3])
def test_every_row_gets_plain_generates_reply_on_any_number_of_workers(fitted, rows, expected, tmp_path, workers):
    assert predicted(fitted, rows, tmp_path / "out.jsonl", workers=workers) == expected
    assert not (fitted.parent / ".raytrain-predictions").exists()


@dataclass
class CountingThenFailing:
    task: PredictionTask
    parts_before_failing: int = 99

    def __call__(self, spec, host):
        def counting(*arguments):
            if len(calls) == self.parts_before_failing:
                raise RuntimeError("lost")
            calls.append([request.stream[1] for request in arguments[1]])
            return real(*arguments)

        calls, real = [], WorkersGenerator.generate
        with patch.object(WorkersGenerator, "generate", counting):
            self.task(spec, host)
        return calls


def test_it_continues_after_a_failure_but_not_under_other_settings(fitted, rows, expected, tmp_path):
    first = prepared_for(fitted, rows, "parallel.workers=1")
    with pytest.raises(AssertionError, match="lost"):
        on_ranks(1, CountingThenFailing(PredictionTask(first.parts, True), 2), first.spec)
    assert len(prepared_for(fitted, rows, "eval.max_new_tokens=3").parts.missing()) == 3
    again = prepared_for(fitted, rows, "parallel.workers=1")
    assert on_ranks(1, CountingThenFailing(PredictionTask(again.parts, True)), again.spec) == [[[16, 17, 18, 19, 20]]]
    write_predictions(again, Location.of(tmp_path / "out.jsonl"))
    assert read_lines(tmp_path / "out.jsonl") == expected


def test_chats_keep_their_history_and_a_last_reply_is_not_given_away(fitted, tmp_path):
    history = asking("Q: sky?", "blue", "Q: grass?")
    rows = [
        {"messages": history},
        {"messages": [*history, {"role": "assistant", "content": "unseen"}]},
        {"conversations": [{"from": "human", "value": "Q: sky?"}], "system": "other"},
        {"instruction": "Q: grass?", "history": [["Q: sky?", "blue"]]},
        {"text": "who asks?"},
        {"unrelated": 1},
    ]
    source, output = write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "out.jsonl"
    with pytest.raises(JobError, match=r"line 6: the columns \(unrelated\) hold no question; give the row q"):
        prepared_for(fitted, source)
    replies = plain(fitted, [history, history, asking("Q: sky?", system="other"), history, asking("Q: who asks?")])
    assert [row["prediction"] for row in predicted(fitted, source, output, "data.bad_rows=skip")] == [*replies, None]
    write_rows(tmp_path / "rows.jsonl", [{"ask": "sky?", "q": "grass?"}])
    assert predicted(fitted, source, output, "data.prompt=Q: {ask}")[0]["prediction"] == "blue"


def test_a_spreadsheet_sees_formulas_as_text_and_parquet_keeps_types(fitted, tmp_path):
    rows = [
        {"q": "the sea\nat night?", "=sum": -1.5, "mixed": 1, "nested": {"a": [1]}, "sign": "-5", "empty": {}},
        {"q": "sky?", "=sum": 2, "mixed": "@one", "late": True, "sign": "-2+3"},
    ]
    source = write_rows(tmp_path / "rows.jsonl", rows)
    with predicted(fitted, source, tmp_path / "out.csv").open(newline="") as file:
        assert list(csv.reader(file)) == [
            ["q", "'=sum", "mixed", "nested", "sign", "empty", "prediction", "prediction_finish", "late"],
            [rows[0]["q"], "-1.5", "1", '{"a": [1]}', "-5", "{}", "'=red", "stop", ""],
            ["sky?", "2", "'@one", "", "'-2+3", "", "blue", "stop", "true"],
        ]
    assert pq.read_table(predicted(fitted, source, tmp_path / "out.parquet")).to_pylist() == [
        rows[0] | {"mixed": "1", "empty": "{}", "prediction": "=red", "prediction_finish": "stop", "late": None},
        rows[1] | {"nested": None, "empty": None, "prediction": "blue", "prediction_finish": "stop"},
    ]
    (tmp_path / "column.csv").write_text('q\nsky?\n""\ngrass?\n')
    assert [row["q"] for row in predicted(fitted, tmp_path / "column.csv", tmp_path / "out.jsonl")] == [
        "sky?",
        "",
        "grass?",
    ]


def test_sampled_replies_depend_on_the_seed_and_not_on_the_workers(fitted, rows, expected, tmp_path):
    def sampled(workers, *more):
        return predicted(fitted, rows, tmp_path / "out.jsonl", "sampling.temperature=3", *more, workers=workers)

    one = sampled(1)
    assert one == sampled(3, "eval.batch_size=3") != sampled(1, "seed=1") and one != expected
    assert one[4]["prediction"] != one[6]["prediction"] and sampled(1, "sampling.top_k=1") == expected


def test_no_file_but_earlier_predictions_is_overwritten(fitted, rows, tmp_path):
    def check(output):
        check_output(Location.of(output), rows, FinishedRun.open(str(fitted)))

    for output, message in {
        rows: "is read as INPUT",
        shutil.copy(rows, tmp_path / "other.jsonl"): "raytrain did not write it",
        fitted / "metrics.jsonl": "belongs to the run",
        tmp_path / "out.txt": "tells no format",
        tmp_path / "absent/out.csv": "there is no folder",
    }.items():
        with pytest.raises(JobError, match=message):
            check(output)
    predicted(fitted, rows, tmp_path / "earlier.jsonl")
    check(tmp_path / "earlier.jsonl")
    with pytest.raises(JobError, match="line 1: there is a column prediction already"):
        prepared_for(fitted, tmp_path / "earlier.jsonl")


@pytest.mark.release
def test_the_command_writes_to_object_storage(fitted, rows, expected, s3):
    done = raytrain("predict", fitted, f"{{path: {rows}, limit: 9}}", "--output", s3("out.jsonl"), "parallel.workers=2")
    assert json.loads(done.stdout)["rows"] == 9 and "predicted 9/9" in done.stderr, done.stderr
    assert list(map(json.loads, Location.of(s3("out.jsonl")).read_bytes().splitlines())) == expected[:9]


def test_a_reviewed_file_is_kept_and_a_column_is_never_lost(fitted, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", ROWS[:2])
    output = tmp_path / "out.jsonl"
    reviewed = [row | {"prediction": "checked"} for row in predicted(fitted, rows, output)]
    prepared = prepared_for(fitted, rows)
    on_ranks(1, PredictionTask(prepared.parts, chooses_resharding=False), prepared.spec)
    write_rows(output, reviewed)
    with pytest.raises(JobError, match="has changed since"):
        check_output(Location.of(output), rows, FinishedRun.open(str(fitted)))
    with pytest.raises(JobError, match=r"has changed since.* The predictions are kept"):
        write_predictions(prepared, Location.of(output))
    assert read_lines(output) == reviewed

    with Lease(Location.of(fitted.parent), "predict") as other:  # the same command, started a moment later
        other.hold(prepared.working_files)
        delete_unneeded_files(prepared)
        assert write_predictions(prepared, Location.of(tmp_path / "other.jsonl")) == 2
    delete_unneeded_files(prepared)
    assert not any(location.exists() for location in prepared.working_files)

    with pytest.raises(JobError, match="line 101: there is a column prediction"):
        prepared_for(fitted, write_rows(tmp_path / "long.jsonl", [*ROWS[:1] * 100, reviewed[0]]))


def test_a_text_past_the_limit_is_continued_from_its_end(tiny, tmp_path):
    texts = ["the user asks what colour the sky is at night, " * 12 + "blue or red", "blue sky"]
    job = job_dict(tmp_path, tiny("llama"), [{"text": text} for text in texts])
    run = train_on(1, job, "train.steps=1", "train.learning_rate=0", "eval.max_new_tokens=4").folder
    found = predicted(run, job["data"]["train"], tmp_path / "out.jsonl", "data.max_length=16")
    model, tokenizer = reference.load(run / "model"), AutoTokenizer.from_pretrained(run / "model")
    for row, text in zip(found, texts, strict=True):
        prompt = tokenizer(text, return_tensors="pt").input_ids[:, -12:]
        reply = model.generate(prompt, max_new_tokens=4, do_sample=False)[0, prompt.shape[1] :]
        assert (row["text"], row["prediction"]) == (text, tokenizer.decode(reply, skip_special_tokens=True).strip())
    prepared = prepared_for(run, job["data"]["train"], "data.max_length=16")
    (example,) = prepared.spec.eval.take_rows([0])
    assert example.last_turn()[0].tolist() == tokenizer(texts[0]).input_ids[-12:]


def test_a_workbook_has_the_inputs_cells_and_a_skipped_row(fitted, tmp_path):
    (tmp_path / "rows.csv").write_text(',q\n+44 20,"the sea\nat night?"\n@bob,sky?,extra\n007,sky?\n')
    output = predicted(fitted, tmp_path / "rows.csv", tmp_path / "out.xlsx", "data.bad_rows=skip")
    columns = {column[0]: column[1:] for column in zip(*openpyxl.load_workbook(output).active.values, strict=True)}
    assert columns[None] == ("+44 20", "@bob", "007") and columns["prediction"] == ("=red", None, "blue")
    assert columns["unreadable_row"] == (None, "@bob,sky?,extra", None)
