"""The output of `raytrain predict` has the input's columns as they are, in every format."""

import csv
import json
import uuid
from datetime import UTC, date, datetime
from decimal import Decimal

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from raytrain_app import JobError
from raytrain_app.data.readers import expansion, open_sources
from raytrain_app.storage.location import Location
from raytrain_app.storage.output_files import write_output
from raytrain_app.tools.inference.output import WRITERS, workbook
from tests.data.readers.reading import FORMS, opened, read, saved
from tests.support.jobs import write_rows

UNNAMED = ",text,note,note\r\nid-17,cat,007,b\r\nid-18,dog,,d\r\n"
TYPED = {
    "text": pa.array(["cat", "dog"], pa.large_string()),
    "moment": pa.array([1709600523_000000001, None], pa.timestamp("ns", "UTC")),
    "naive": pa.array([datetime(2024, 3, 5, 1, 2, 3), datetime(1850, 1, 1)], pa.timestamp("ms")),
    "day": pa.array([date(2024, 3, 5), None]),
    "price": pa.array([Decimal("1.50"), Decimal("-2.00")]),
    "small": pa.array([1, 2], pa.int8()),
    "single": pa.array([0.1, 0.2], pa.float32()),
    "id": pa.array([2**63 + 5, 1], pa.uint64()),
    "map": pa.array([[(1, "a")], [(2, "b")]], pa.map_(pa.int32(), pa.string())),
    "nulls": pa.array([None, None], pa.int64()),
    "odd": pa.array([float("-inf"), float("inf")]),
    "nested": pa.array([[{"at": datetime(2024, 3, 5, tzinfo=UTC), "x": float("inf")}], []]),
    "bytes": pa.array([b"\xff", b"a"]),
    "category": pa.array(["x", "y"]).dictionary_encode(),
    "uuid": pa.array([uuid.UUID(int=1).bytes, None], pa.uuid()),
    "json": pa.array(['{"a": 1.50}', "[]"], pa.json_()),
}


def copied(source, output):
    """Writes the source's rows as `predict` does, and returns the writer's notes."""
    sources = list(map(str, source)) if isinstance(source, list) else str(source)
    data = open_sources("INPUT", sources, FORMS, keeps_blank_rows=True, keeps_cells=True)
    notes = []

    def rows():
        return (row.as_in_file | {"prediction": "p"} for row in data.rows())

    write_output(Location.of(output), lambda stream: notes.extend(WRITERS[output.suffix](rows, stream)))
    return notes


def strict_json(path):
    return [json.loads(line, parse_constant=pytest.fail) for line in path.read_text().splitlines()]


def sheet_of(path):
    return list(openpyxl.load_workbook(path).active.iter_rows())


def test_unnamed_and_repeated_columns_are_kept(tmp_path):
    source = saved(tmp_path / "in.csv", UNNAMED)
    for suffix in WRITERS:
        assert copied(source, tmp_path / f"out{suffix}") == []
    header, *lines = csv.reader(UNNAMED.splitlines())
    table = [[*header, "prediction"], *([*line, "p"] for line in lines)]
    assert list(csv.reader((tmp_path / "out.csv").read_text().splitlines())) == table
    assert [[cell.value or "" for cell in row] for row in sheet_of(tmp_path / "out.xlsx")] == table
    named = [dict(zip(["Unnamed: 0", "text", "note", "note.1", "prediction"], line, strict=True)) for line in table[1:]]
    assert strict_json(tmp_path / "out.jsonl") == pq.read_table(tmp_path / "out.parquet").to_pylist() == named


def test_training_names_an_unnamed_column_only_if_it_holds_something(tmp_path):
    for content, notes in {",text\n1,cat\n": ["column 1 has no header, so it is unused"], ",text\n,cat\n": []}.items():
        data = opened(saved(tmp_path / "in.csv", content))
        assert [row.columns for row in data.rows()] == [{"text": "cat"}]
        assert [note.partition(": ")[2].partition(";")[0] for note in data.notes] == notes


@pytest.mark.parametrize("suffix", [".parquet", ".arrow"])
def test_parquet_keeps_every_type_and_the_files_metadata(tmp_path, suffix):
    table = pa.concat_tables([pa.table(TYPED)] * 300).replace_schema_metadata({"owner": "me"})
    pq.write_table(table, tmp_path / "in.parquet", row_group_size=250)
    expected = pq.read_table(tmp_path / "in.parquet")
    with pa.ipc.new_stream(tmp_path / "in.arrow", table.schema) as writer:
        writer.write_table(table.combine_chunks())
    assert copied(tmp_path / f"in{suffix}", tmp_path / "out.parquet") == []
    found = pq.read_table(tmp_path / "out.parquet")
    assert found.schema.types == [*expected.schema.types, pa.string()] and found.schema.metadata == {b"owner": b"me"}
    assert found.drop_columns("prediction").to_pylist() == expected.to_pylist()


def test_texts_that_are_read_as_dictionaries_stay_texts(tmp_path, monkeypatch):
    monkeypatch.setattr(expansion, "MAX_ROW_CHARACTERS", 0)
    table = pa.table(TYPED | {"texts": [["a", "a"], ["b"]], "fields": [{"a": "b"}, None]})
    pq.write_table(table, tmp_path / "in.parquet")
    copied(tmp_path / "in.parquet", tmp_path / "out.parquet")
    assert pq.read_table(tmp_path / "out.parquet").drop_columns("prediction") == pq.read_table(tmp_path / "in.parquet")


def test_jsonl_is_strict_and_keeps_every_digit(tmp_path):
    line = '{"text": "é", "a": 1.50, "b": [1e400, 0.12345678901234567890123], "id": 1152921504606846977'
    copied(saved(tmp_path / "in.jsonl", line + ', "c": {"d": [NaN, -Infinity]}}'), tmp_path / "out.jsonl")
    assert (tmp_path / "out.jsonl").read_text() == line + ', "c": {"d": [null, null]}, "prediction": "p"}\n'
    pq.write_table(pa.table(TYPED), tmp_path / "in.parquet")
    copied(tmp_path / "in.parquet", tmp_path / "typed.jsonl")
    first, _ = strict_json(tmp_path / "typed.jsonl")
    assert (first["day"], first["odd"], first["nested"][0]["x"], first["id"]) == ("2024-03-05", None, None, 2**63 + 5)


@pytest.mark.parametrize("apart", [1, 512])  # in one batch, and in two
def test_a_column_that_no_type_holds_exactly_becomes_text(tmp_path, apart):
    first = {"text": "a", "id": 2**60 + 1, "inner": [2**60 + 1], "flag": 1.5, "number": 2}
    last = {"text": "a", "id": 1.5, "inner": [1.5], "flag": True, "number": 2.5}
    (note,) = copied(write_rows(tmp_path / "in.jsonl", [first] * apart + [last]), tmp_path / "out.parquet")
    found = pq.read_table(tmp_path / "out.parquet").to_pylist()
    for row, given in ((found[0], first), (found[-1], last)):
        as_text = {name: json.dumps(given[name]) for name in ("id", "inner", "flag")}
        assert row == given | as_text | {"prediction": "p"}
    assert note.endswith(": id, inner, flag")


def test_sources_with_other_columns_and_types_are_joined(tmp_path):
    pq.write_table(pa.table({"text": ["a"], "day": [date(2024, 3, 5)], "n": [1]}), tmp_path / "a.parquet")
    sources = [tmp_path / "a.parquet", write_rows(tmp_path / "b.jsonl", [{"text": "b", "n": 2.5}])]
    copied(sources, tmp_path / "out.parquet")
    assert pq.read_table(tmp_path / "out.parquet").drop_columns("prediction").to_pylist() == [
        {"text": "a", "day": date(2024, 3, 5), "n": 1},
        {"text": "b", "day": None, "n": 2.5},
    ]


@pytest.mark.parametrize(
    ("name", "content", "kept"),
    [
        ("in.csv", "id,text\n1,a\n2,b,c\n3,d\n", {"id": "2", "text": "b", "unreadable_row": "2,b,c"}),
        ("in.jsonl", '{"text": "a"}\n{"id": 2, "text": b}\n', {"unreadable_row": '{"id": 2, "text": b}'}),
        ("in.json", '[\n{"text": "a"},\n[2]\n]', {"unreadable_row": "[2]"}),
    ],
)
def test_a_row_that_cannot_be_read_keeps_its_text(tmp_path, name, content, kept):
    copied(saved(tmp_path / name, content), tmp_path / "out.jsonl")
    assert strict_json(tmp_path / "out.jsonl")[1] == kept | {"prediction": "p"}


def test_a_workbook_has_every_text_as_text_and_csv_says_what_it_guarded(tmp_path):
    texts = ["+44 20", "@bob", "=1+1", "#N/A", "007", " two\nlines ", "bell\x07\x00", "_x0041_", "🙂" * 16_383]
    source = write_rows(tmp_path / "in.jsonl", [{"text": text, "=name": 1} for text in texts])
    copied(source, tmp_path / "out.xlsx")
    header, *rows = sheet_of(tmp_path / "out.xlsx")
    assert {(cell.data_type, cell.quotePrefix) for cell in (*header, *(row[0] for row in rows))} == {("s", False)}
    assert [row[0].value for row in rows[:6]] == texts[:6] and header[1].value == "=name"
    assert [row["text"] for row in read(tmp_path / "out.xlsx")] == texts
    (note,) = copied(source, tmp_path / "out.csv")
    assert "before 4 cells" in note and ".xlsx" in note


def test_a_workbook_has_numbers_and_dates_that_excel_holds_exactly(tmp_path):
    pq.write_table(pa.table(TYPED), tmp_path / "in.parquet")
    copied(tmp_path / "in.parquet", tmp_path / "out.xlsx")
    _, first, second = (dict(zip(TYPED, row, strict=False)) for row in sheet_of(tmp_path / "out.xlsx"))
    expected = {"day": datetime(2024, 3, 5), "naive": datetime(2024, 3, 5, 1, 2, 3), "small": 1, "single": 0.1}
    expected |= {"id": str(2**63 + 5), "odd": "-inf", "map": '{"1": "a"}', "nulls": None}
    assert {name: first[name].value for name in expected} == expected
    assert second["naive"].value == "1850-01-01 00:00:00" and first["moment"].value.endswith("+00:00")


def test_what_excel_would_cut_off_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(workbook, "MAX_ROWS", 2)
    for rows, message in (
        ([{"text": "a"}, {"text": "🙂" * 16_384}], "the text of row 2 has 32,768 characters"),
        ([{"text": "a"}] * 3, "2 rows at most"),
        ([dict.fromkeys(map(str, range(16_384)), 1)], "16,384 columns at most"),
    ):
        with pytest.raises(JobError, match=message):
            copied(write_rows(tmp_path / "in.jsonl", rows), tmp_path / "out.xlsx")
        assert not (tmp_path / "out.xlsx").exists()
