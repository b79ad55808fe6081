"""Files into examples."""

from datetime import date

import pytest

from raytrain_app import JobError
from raytrain_app.data import rows
from raytrain_app.data.encoding import RowEncoder, Vocabulary
from raytrain_app.data.preparation import Lengths, prepare
from raytrain_app.job.schema import DataSection
from tests.support.jobs import token_rows, write_rows
from tests.support.models import VOCABULARY, tiny_tokenizer

CLEAN = '{"prompt": "café\u2028?", "completion": 1.50}\n{"prompt": "sky", "completion": "007"}\n'


def prepared(path, overlong="error", limits=(100, 100), pair=False):
    encoder = RowEncoder(DataSection(train="-"), Vocabulary(tiny_tokenizer(None), VOCABULARY, pair), date.today())
    return prepare("data.train", path, encoder, Lengths(*limits, overlong))


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "\r").encode(),
        ("\n" + CLEAN.replace("\n", "\n  \n")).encode(),
        CLEAN.replace("\n", "\n\ufeff").encode(),
        CLEAN.rstrip().encode(),
    ],
)
def test_however_it_was_saved(tmp_path, content):
    (tmp_path / "rows").write_bytes(content)
    examples = prepared(tmp_path / "rows").examples.take(range(2))
    assert [tiny_tokenizer().decode(example.input_ids) for example in examples] == ["café\u2028?1.50</s>", "sky007</s>"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"prompt": "q", "completion": "a"', "not JSON"),
        (b"[1, 2]", "a JSON array, not JSONL"),
        (b"12", "not a JSON object"),
        (b'{"prompt": "\xff\x81"}', "not UTF-8"),
        (b'{"prompt": "q", "completion": ""}', "data.completion has only blank columns"),
        (b'{"a": ' * 100_000, "nested too deeply"),
        (b" " * 700_000, "a row may be"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_row_is_named_by_file_and_line(tmp_path, monkeypatch, line, message):
    monkeypatch.setattr(rows, "MAX_ROW_CHARACTERS", 650_000)
    (tmp_path / "rows.jsonl").write_bytes(CLEAN.encode() + b"\n" + line + b"\n")
    with pytest.raises(JobError, match=f"rows.jsonl, line 4: {message}"):
        prepared(tmp_path / "rows.jsonl")


def test_a_missing_or_empty_file(tmp_path):
    with pytest.raises(JobError, match=r"data\.train: can't read .*No such file"):
        prepared(tmp_path / "rows")
    (tmp_path / "rows").write_text("\n")
    with pytest.raises(JobError, match="has no rows"):
        prepared(tmp_path / "rows")


def test_overlong_rows_follow_the_setting_and_are_counted(tmp_path):
    path = tmp_path / "rows"
    write_rows(path, token_rows([(4, 6), (4, 7), (10, 2)]))
    with pytest.raises(JobError, match=r"2 of 3 rows are too long; .*line 2 has 11 tokens.* drop or truncate"):
        prepared(path, "error", (10, 10))
    assert prepared(path, "drop", (10, 10)).summary() == "1 example, 10 tokens, 6 targets, 2 overlong rows dropped"
    cut = prepared(path, "truncate", (10, 10))  # which leaves the third row no target
    assert (cut.tokens, cut.target_tokens, cut.dropped, cut.truncated) == (20, 12, 1, 1)
    with pytest.raises(JobError, match="no row has a target within the length limit"):
        prepared(path, "truncate", (4, 4))


def test_a_source_and_a_target_each_have_a_limit(tmp_path):
    write_rows(tmp_path / "rows", token_rows([(9, 2), (2, 9)], pair=True))
    with pytest.raises(JobError, match=r"line 2 has 9 target tokens, past data\.max_target_length of 4"):
        prepared(tmp_path / "rows", "error", (9, 4), pair=True)
    examples = prepared(tmp_path / "rows", "truncate", (5, 4), pair=True).examples.take(range(2))
    assert [(len(example.input_ids), len(example.labels)) for example in examples] == [(5, 2), (2, 4)]
