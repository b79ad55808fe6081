"""Files into examples: what is kept, cut and counted."""

import gzip
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from raytrain_app import JobError
from raytrain_app.config.schema.data import SourceSection
from raytrain_app.data.readers import open_sources
from raytrain_app.data.tokenize.stats import DataStats
from tests.data.chat.test_tools import call, chat
from tests.support.encoding import everything, prepared
from tests.support.jobs import spec_of, token_rows, write_rows
from tests.support.models import tiny_tokenizer

CLEAN = '{"prompt": "café\u2028{0:>9}?", "completion": 1.50}\n{"prompt": "null", "completion": "007"}\n'
TABLE = 'Colours\r\n\r\n Prompt ;COMPLETION\r\n"café\u2028{0:>9}?";1.50\r\n;\r\nnull;007\r\n'
SAVED = {
    "clean.jsonl": CLEAN.encode(),
    "mark.jsonl": CLEAN.encode("utf-8-sig"),
    "utf16.jsonl": CLEAN.encode("utf-16"),
    "crlf.jsonl": CLEAN.replace("\n", "\r\n").encode(),
    "cr.jsonl": CLEAN.replace("\n", "\r").encode(),
    "blank.jsonl": ("\n" + CLEAN.replace("\n", "\n  \n")).encode(),
    "joined.jsonl": CLEAN.replace("\n", "\n\ufeff").encode(),
    "array.jsonl": f"[{CLEAN.replace(chr(10), ',', 1)}]".encode(),
    "rows.jsonl.gz": gzip.compress(CLEAN.encode(), mtime=0),
    "excel.csv": TABLE.encode("utf-16"),
    "excel.txt": TABLE.replace(";", "\t").encode("utf-16"),
    "titled.csv": TABLE.replace("Colours", "Conversation").encode(),
}


@pytest.mark.parametrize("name", SAVED)
def test_however_it_was_saved(tmp_path, name):
    (tmp_path / name).write_bytes(SAVED[name])
    texts = [tiny_tokenizer().decode(example.input_ids) for example in everything(prepared(tmp_path / name).examples)]
    assert texts == ["café\u2028{0:>9}?1.50</s>", "null007</s>"]


def test_chats_in_parquet_equal_those_in_json(tmp_path):
    rows = [chat(call({"at": "night"})), chat(call({"hour": 9}), content="wait")]
    write_rows(tmp_path / "rows.jsonl", rows)
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "rows.parquet")
    both = [prepared(path, limits=(999, 999), chat_template="chatml") for path in sorted(tmp_path.glob("rows.*"))]
    assert both[0].fingerprint == both[1].fingerprint


@pytest.mark.parametrize(
    ("line", "message"),
    [('{"prompt": "q", "completion": "a"', "not JSON"), ('{"prompt": "q", "completion": ""}', "data.completion has")],
)
def test_a_bad_row_stops_the_job_unless_skipping_is_asked_for(tmp_path, line, message):
    path = tmp_path / "rows.jsonl"
    path.write_text(f"{CLEAN}\n{line}\n{CLEAN}")
    with pytest.raises(JobError, match=f"rows.jsonl, line 4: {message}.* data.bad_rows: skip"):
        prepared(path)
    assert list((tmp_path / "runs").rglob("*.*/*")) == []
    kept = prepared(path, bad_rows="skip")
    assert (len(kept.examples), kept.stats.skipped) == (4, 1) and "line 4" in kept.stats.bad[0]


def test_skipping_hides_neither_a_wrong_template_nor_one_that_leaves_out_tools(tmp_path):
    write_rows(tmp_path / "rows.jsonl", [chat()])
    with pytest.raises(JobError, match=r"every row is bad\. .*line 1: data\.text names the column txt"):
        prepared(tmp_path / "rows.jsonl", bad_rows="skip", text="{txt}")
    with pytest.raises(JobError, match=r"every row is bad\. .*line 1: the chat template leaves out"):
        prepared(tmp_path / "rows.jsonl", tiny_tokenizer(), bad_rows="skip")


def test_an_empty_file(tmp_path):
    (tmp_path / "rows.jsonl").write_text("\n")
    with pytest.raises(JobError, match="has no rows"):
        prepared(tmp_path / "rows.jsonl")


def test_overlong_rows_follow_the_setting_and_are_counted(tmp_path):
    def counts(overlong):
        done = prepared(path, limits=(10, 10), overlong=overlong)
        return (
            done.examples.token_counts().sum(),
            done.examples.target_counts().sum(),
            done.stats.dropped,
            done.stats.truncated,
        )

    path = tmp_path / "rows.jsonl"
    write_rows(path, token_rows([(4, 6), (4, 7), (10, 2)]))
    with pytest.raises(JobError, match=r"2 of 3 rows are too long; .*line 2 has 11 tokens.* drop or truncate"):
        counts("error")
    assert counts("drop") == (10, 6, 2, 0)
    assert counts("truncate") == (20, 12, 1, 1)  # which leaves the third row no target
    with pytest.raises(JobError, match="no row has a target within the length limit"):
        prepared(path, limits=(4, 4), overlong="truncate")


def test_a_source_and_a_target_each_have_a_limit(tmp_path):
    path = tmp_path / "rows.jsonl"
    write_rows(path, token_rows([(9, 2), (2, 9)], pair=True))
    with pytest.raises(JobError, match=r"line 2 has 9 target tokens, past data\.max_target_length of 4"):
        prepared(path, limits=(9, 4), pair=True)
    examples = everything(prepared(path, limits=(5, 4), pair=True, overlong="truncate").examples)
    assert [(len(example.input_ids), len(example.labels)) for example in examples] == [(5, 2), (2, 4)]


@pytest.mark.parametrize("limit", [2, 7, 20, 21, 22])
def test_a_long_document_is_cut_into_windows_that_score_each_token_once(tmp_path, limit):
    (tmp_path / "book.txt").write_text("0123456789" * 4)
    tokens = [*tiny_tokenizer()("0123456789" * 4).input_ids, 2]
    done = prepared(tmp_path / "book.txt", limits=(limit, limit))
    windows = everything(done.examples)
    assert np.concatenate([window.labels[1:] for window in windows]).tolist() == tokens[1:]
    assert all(2 <= len(window.input_ids) <= limit for window in windows)
    assert (done.stats.windowed, done.stats.dropped, done.stats.truncated) == (1, 0, 0)


def test_an_eval_fraction_holds_out_whole_rows_whatever_the_seed(job_for):
    def documents(examples):
        return [tiny_tokenizer().decode(example.input_ids[:1]) for example in everything(examples)]

    job = job_for("llama", rows=[{"text": letter * 12} for letter in "abcdefghij0123456789"])
    spec, reseeded = (spec_of(job, "data.eval_fraction=0.2", "data.max_length=8", f"seed={seed}") for seed in (0, 1))
    train, held_out = documents(spec.train), documents(spec.eval)
    assert (len(set(train)), len(set(held_out)), len(train), len(held_out)) == (16, 4, 32, 8)
    assert not set(train) & set(held_out) and documents(reseeded.eval) == held_out
    assert spec.job.train.steps == 2
    with pytest.raises(JobError, match="leaves no row to train on"):
        spec_of(job, "data.eval_fraction=0.99")


def test_a_very_long_document_is_tokenised_in_pieces_with_one_bos(tmp_path, monkeypatch):
    (tmp_path / "book.txt").write_text("the sky is blue\n" * 20 + "red")
    tokenizer = tiny_tokenizer(None, "<s> $A")
    whole = prepared(tmp_path / "book.txt", tokenizer)
    monkeypatch.setattr("raytrain_app.data.tokenize.vocabulary.MAX_TEXT_CHARACTERS", 100)
    monkeypatch.setattr("raytrain_app.data.tokenize.vocabulary._PIECE_CHARACTERS", 50)
    assert prepared(tmp_path / "book.txt", tokenizer, storage=tmp_path / "other").fingerprint == whole.fingerprint


def test_a_cut_source_keeps_its_end_token_but_a_chat_never_loses_its_question(tmp_path):
    path, tokenizer = tmp_path / "rows.jsonl", tiny_tokenizer(None, "$A </s>")
    write_rows(path, [{"prompt": "1234567", "completion": "a"}])
    (example,) = everything(prepared(path, tokenizer, limits=(4, 4), pair=True, overlong="truncate").examples)
    assert tokenizer.decode(example.input_ids) == "123</s>"
    with pytest.raises(JobError, match="no row has a target within the length limit"):
        prepared(path, tokenizer, limits=(4, 4), pair=True, overlong="truncate", chat_template="chatml")


def test_a_folders_split_is_taken_by_its_exact_name(tmp_path):
    for name in ("train_sft", "train_gen", "test_sft", "extra"):
        write_rows(tmp_path / f"{name}.jsonl", [{"text": name}])
    data = open_sources("data.train", SourceSection(path=str(tmp_path), split="train_sft"), [["text"]])
    assert [row.columns["text"] for row in data.rows()] == ["train_sft"] and "extra.jsonl" in data.notes[0]
    with pytest.raises(JobError, match=r"is named for train_dpo"):
        open_sources("data.train", SourceSection(path=str(tmp_path), split="train_dpo"), [["text"]])


def test_a_row_of_five_megabytes_loads(tmp_path):
    (tmp_path / "rows.jsonl").write_text(json.dumps({"prompt": "q", "completion": "a", "unused": "x" * 5_000_000}))
    assert len(prepared(tmp_path / "rows.jsonl").examples) == 1


def test_the_totals_of_chunks_keep_every_special_token_once():
    parts = [DataStats(added_ids=ids, special_ids_inside_replies=ids) for ids in ([7, 8, 9], [7, 10, 11])]
    total = DataStats.total(parts)
    assert total.added_ids == total.special_ids_inside_replies == [7, 8, 9, 10, 11]
