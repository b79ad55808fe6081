"""Small files that would decode to gigabytes, and messages about many or odd files."""

import gzip
import json
import subprocess
import sys

import pyarrow as pa
import pytest
from pyarrow import feather, parquet

from raytrain_app import JobError
from raytrain_app.data.readers.expansion import decoded_sizes
from raytrain_app.reporting.events import Notice
from tests.data.readers.reading import ROWS, opened, read, saved
from tests.support.encoding import prepared

_READ_EACH = """
import sys
from pathlib import Path
from raytrain_app import JobError
from tests.data.readers.reading import opened

for path in sys.argv[1:]:
    try:
        print(sum(1 for _ in opened(path).rows()), "rows")
    except JobError as error:
        print(error)
print(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
"""


@pytest.mark.slow
def test_oversize_inputs_are_refused_by_the_name_of_their_limit_in_bounded_memory(tmp_path, pytestconfig):
    repeated = pa.DictionaryArray.from_arrays([0] + [1] * 100, ["short", "x" * (16 << 20)])
    in_one_row = pa.ListArray.from_arrays([0, 101], pa.StructArray.from_arrays([repeated], ["content"]))
    settings = {"compression": "zstd", "store_schema": False, "write_statistics": False}
    parquet.write_table(pa.table({"text": repeated}), tmp_path / "rows.parquet", **settings)
    parquet.write_table(pa.table({"messages": in_one_row}), tmp_path / "row.parquet", **settings)
    feather.write_feather(pa.table({"text": repeated}), tmp_path / "rows.arrow", compression="zstd")
    objects, newlines = b"{}," * (20 << 20), gzip.compress(b"\n" * (16 << 20)) * 256
    saved(tmp_path / "row.jsonl", b'{"text": [' + objects + b"{}]}")
    saved(tmp_path / "array.json", b'[{"text": [' + objects + b"{}]}]")
    saved(tmp_path / "cells.csv", b"prompt,completion\n" + b"ab," * (20 << 20))
    saved(tmp_path / "blank.jsonl.gz", newlines)
    saved(tmp_path / "blank.csv.gz", gzip.compress(b"prompt,completion\nq,a\n") + newlines)
    expected = {
        **dict.fromkeys(["rows.parquet", "rows.arrow"], "rows of over 1 MiB may add up to 256 MiB"),
        "row.parquet": "row 1: a row may be 64 MiB at most",
        **dict.fromkeys(["row.jsonl", "array.json", "cells.csv"], "a row may hold 10,000,000 values at most"),
        **dict.fromkeys(["blank.jsonl.gz", "blank.csv.gz"], "may hold 64 MiB of blank lines at most"),
    }
    command = [sys.executable, "-c", _READ_EACH, *(tmp_path / name for name in expected)]
    done = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True, timeout=120, check=True)
    *messages, peak_kibibytes = done.stdout.splitlines()
    for (name, limit), message in zip(expected.items(), messages, strict=True):
        assert name in message and limit in message
    assert int(peak_kibibytes) < 1_000_000


def test_inputs_that_only_resemble_those_are_read(tmp_path):
    text = '{{},,:[[\\"' * (3 << 19)
    assert read(saved(tmp_path / "marks.jsonl", json.dumps({"text": text}))) == [{"text": text}]
    gap = " " * (3 << 20) + "\n" * 5000
    data = opened(saved(tmp_path / "gap.jsonl", gap.join(map(json.dumps, ROWS)) + gap))
    assert [(row.place.rpartition(" ")[2], row.columns) for row in data.rows()] == [("1", ROWS[0]), ("5001", ROWS[1])]
    prompts = pa.DictionaryArray.from_arrays([0] * 3000, ["x" * 100_000])
    parquet.write_table(pa.table({"text": prompts}), tmp_path / "prompts.parquet", store_schema=False)
    assert sum(len(row.columns["text"]) for row in opened(tmp_path / "prompts.parquet").rows()) == 300_000_000


def text_bytes(value):
    items = value.values() if isinstance(value, dict) else value or ()
    return len(value.encode()) if isinstance(value, str) else sum(map(text_bytes, items))


@pytest.mark.parametrize(
    ("kind", "values"),
    [
        *((kind, ["a", None, "é" * 20, ""]) for kind in (pa.string(), pa.large_string(), pa.string_view())),
        (pa.dictionary(pa.int8(), pa.string()), ["a", None, "bcd", "bcd"]),
        *(
            (kind(pa.string()), [["a"], None, [], ["bc", None, "def"], ["g"]])
            for kind in (pa.list_, pa.large_list, pa.list_view)
        ),
        (pa.list_(pa.string(), 2), [["a", "b"], None, ["cd", "efg"]]),
        (pa.map_(pa.string(), pa.string()), [[("a", "b")], None, [("cd", "e"), ("f", None)]]),
        (pa.list_(pa.struct({"a": pa.string(), "b": pa.string()})), [[{"a": "x"}], [None, {"b": "yz"}]]),
    ],
    ids=str,
)
def test_a_rows_size_is_that_of_its_text_and_the_row_is_read_as_written(tmp_path, kind, values):
    array = pa.array(values, kind)
    for start in range(len(values) + 1):
        assert decoded_sizes(array[start:]).tolist() == list(map(text_bytes, values[start:]))
    feather.write_feather(pa.table({"value": array}), tmp_path / "a.arrow")
    if not pa.types.is_list_view(kind) and not pa.types.is_fixed_size_list(kind):  # not in every version's Parquet
        parquet.write_table(pa.table({"value": array}), tmp_path / "a.parquet", row_group_size=1)
        assert read(tmp_path / "a.parquet") == read(tmp_path / "a.arrow")


def test_many_files_with_titles_get_one_note(tmp_path):
    for number in range(300):
        saved(tmp_path / f"{number:03}.csv", "Export\n" * (1 + number % 3) + "prompt,completion\nq,a\n")
    data = opened(tmp_path)
    assert len(list(data.rows())) == 300
    assert data.notes == [
        f"{tmp_path}/000.csv: 1 line above the header on line 2 passed over. The same goes for 299 other files."
    ]


def test_control_characters_in_names_stay_text_in_errors_and_notices(tmp_path):
    codes, spelt = "\x1b[2J\x9b\x07\u202e", r"\x1b[2J\x9b\x07\u202e"
    with pytest.raises(JobError) as caught:
        prepared(saved(tmp_path / "rows.jsonl", json.dumps({f"q{codes}": "a"})), prompt="{q}", completion="{a}")
    assert f"q{spelt}" in str(caught.value) and str(caught.value).isprintable()
    data = opened(saved(tmp_path / f"{codes}.csv", "Export\nprompt,completion\nq,a\n"))
    assert list(data.rows()) and Notice(data.notes[0]).text.startswith(f"{tmp_path}/{spelt}.csv: 1 line")
