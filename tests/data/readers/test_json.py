import gzip
import json
import pickle
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from raytrain_app import JobError
from raytrain_app.data import rows
from raytrain_app.data.readers.file import BLOCK_BYTES, DataFile
from tests.data.readers.reading import ROWS, opened, read, saved

LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
INDENTED = json.dumps(ROWS, indent=2, ensure_ascii=False)
SAVED = {
    "a mark": LINES.encode("utf-8-sig"),
    "utf-16": LINES.encode("utf-16"),
    "utf-16 without a mark": LINES.encode("utf-16-be"),
    "windows-1252": LINES.encode("cp1252"),
    "gzip": gzip.compress(LINES.encode(), mtime=0),
    "crlf": LINES.replace("\n", "\r\n"),
    "cr": LINES.replace("\n", "\r"),
    "blank lines": "\n" + LINES.replace("\n", "\n  \n"),
    "joined with marks": LINES.replace("\n", "\n\ufeff"),
    "joined without line ends": LINES.replace("\n", ""),
    "commas": LINES.replace("\n", ",\n"),
    "array": json.dumps(ROWS),
    "indented array": INDENTED,
    "comma after the last item": INDENTED[:-2] + ",\n]",
    "indented objects": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "wrapper": json.dumps({"version": 1, "data": ROWS}, indent=1),
}


@pytest.mark.parametrize("name", ["rows.jsonl", "rows", "rows.txt"])
@pytest.mark.parametrize("how", SAVED)
def test_however_it_was_saved(tmp_path, name, how):
    assert read(saved(tmp_path / name, SAVED[how])) == ROWS


def test_a_single_chat_is_a_row_and_not_a_wrapper(tmp_path):
    chat = {"messages": [{"role": "user", "text": "hi"}]}
    assert read(saved(tmp_path / "a.json", json.dumps(chat, indent=2))) == [chat]


def test_late_fields_mixed_types_big_rows_and_decimals_survive(tmp_path):
    table = [{"x": 1}, {"x": "a" * 5_000_000}, {"x": [None], "late": True}]
    for text in (json.dumps(table), "\n".join(map(json.dumps, table))):
        assert read(saved(tmp_path / "a.json", text)) == table
    (row,) = opened(saved(tmp_path / "a.json", '{"n": 1.50}')).rows()
    assert pickle.loads(pickle.dumps(row)).columns["n"].text == "1.50"


def test_a_row_is_placed_where_it_starts(tmp_path):
    def places(text):
        return [row.place.partition(", ")[2] for row in opened(saved(tmp_path / "a.json", text)).rows()]

    assert places("\n" + LINES) == ["line 2", "line 3"]
    assert places(INDENTED) == ["line 2", "line 6"]
    assert places(json.dumps(ROWS)) == ["line 1, item 1", "line 1, item 2"]


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        (b'{"prompt": "q", "completion": "a"', "not JSON"),
        (b'{"prompt": "q",}', "a comma before a closing bracket"),
        (b"// note", "a comment"),
        (b"[1, 2]", "a JSON array"),
        (b"12", "not a JSON object"),
        (b'{"prompt": "\xff"}', "not UTF-8"),
        (b'{"a": [{"b": 1, "b": 2}]}', "'b' is set twice"),
    ],
)
def test_a_broken_line_spoils_only_its_own_row(tmp_path, line, problem):
    first, bad, *rest = read(saved(tmp_path / "a.jsonl", LINES.encode().replace(b"\n", b"\n" + line + b"\n", 1)))
    assert [first, *rest] == ROWS and bad.startswith("line 2: ") and problem in bad


def test_a_first_line_cut_short_does_not_spoil_the_rest(tmp_path):
    assert read(saved(tmp_path / "a.jsonl", '{"prompt": "q",\n' + LINES))[1:] == ROWS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (INDENTED[:-1], "line 10: the array is never closed"),
        (INDENTED.replace('"NA"', "NA"), "line 7: not JSON"),
        ("// note\n" + INDENTED, "line 1: not JSON .a comment"),
        (INDENTED + "\n" + INDENTED, "line 11: more follows the end"),
        ('{"prompt": {"0": "a"}, "completion": {"0": "b"}}', "whole columns, not rows"),
        (json.dumps({"train": ROWS, "test": ROWS}), "both 'train' and 'test' hold rows"),
        (gzip.compress(LINES.encode(), mtime=0)[:-9], "gzip file is cut short"),
        (LINES + '{"a": ' * 100_000, "line 3: nested too deeply"),
        ("[" * 100_000, "nested too deeply"),
        ('{"a": ' + "[" * 100 + "]" * 100 + "}", "limit of 100 levels"),
        (LINES + " " * 2**21, "line 3: a row may be 1 MiB"),
        ('[{"a": [' + "1.5," * 2**20, "item 1: a row may be 1 MiB"),
    ],
    ids=lambda value: value[:20],
)
def test_what_spoils_the_rest_or_is_past_a_limit_is_refused(tmp_path, monkeypatch, content, message):
    monkeypatch.setattr(rows, "MAX_ROW_CHARACTERS", 2**20)
    with pytest.raises(JobError, match=message):
        read(saved(tmp_path / "a.json", content))


WORDS = st.text(st.sampled_from('\\"{}[],: \n\ré😀\u2028a'), max_size=8)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=6,
)


@settings(derandomize=True, database=None, deadline=None, max_examples=100)
@given(st.lists(st.fixed_dictionaries({"text": WORDS, "x": VALUES}), min_size=1, max_size=5), st.integers())
def test_random_rows_come_back_wherever_the_blocks_end(tmp_path_factory, table, seed):
    pick = random.Random(seed).choice
    style = {"indent": pick([None, 0, 2]), "ensure_ascii": pick([True, False])}
    text = pick([json.dumps(table, **style), "\n".join(json.dumps(row, **style) for row in table)])
    content = text.replace("\n", pick(["\n", "\r\n", "\r"])).encode(pick(["utf-8", "utf-8-sig", "utf-16", "utf-32"]))
    path = saved(tmp_path_factory.getbasetemp() / "random.json", pick([bytes, gzip.compress])(content))
    size, blocks = pick(range(20, 60)), DataFile.blocks
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            DataFile,
            "blocks",
            lambda file, *_, track_progress=False: blocks(file, size if track_progress else BLOCK_BYTES),
        )
        assert read(path) == table
