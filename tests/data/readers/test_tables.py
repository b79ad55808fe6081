import csv
import gzip
import io
import random

import pytest

from raytrain_app import JobError
from raytrain_app.data import rows
from tests.data.readers.reading import ROWS, opened, read, saved

HEADER = "prompt,completion\n"
BODY = '"A café, then?","Say ""oui""\nplease"\nNA,007\n'
CLEAN = HEADER + BODY
SEMICOLONS = 'prompt;completion\nA café, then?;"Say ""oui""\nplease"\nNA;007\n'
SAVED = {
    "clean": CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "empty rows": "\n,\n" + CLEAN.replace("NA", ",,,\n  \nNA") + ",\n",
    "semicolons": SEMICOLONS,
    "pipes": SEMICOLONS.replace(";", "|"),
    "unicode text": SEMICOLONS.replace(";", "\t").encode("utf-16"),
    "a sep line": "sep=^\n" + SEMICOLONS.replace(";", "^"),
    "a title": 'Our "best rows, 2024\nExported,today\n\n' + SEMICOLONS,
    "spaces": CLEAN.replace(",c", ", c").replace('","', '", "').replace(",0", ", 0"),
    "empty columns": 'prompt,completion,,\n"A café, then?","Say ""oui""\nplease",,\nNA,007,,\n',
    "an index": ',prompt,completion\n0,"A café, then?","Say ""oui""\nplease"\n1,NA,007\n',
    "joined": CLEAN.replace("NA", '\ufeff"Prompt","Completion"\nNA'),
    "joined in another order": CLEAN.replace("NA,007", "completion,prompt\n007,NA"),
}


@pytest.mark.parametrize("name", ["a.csv", "a.TSV"])
@pytest.mark.parametrize("how", SAVED)
def test_however_it_was_saved(tmp_path, name, how):
    assert read(saved(tmp_path / name, SAVED[how])) == ROWS


def test_cells_stay_text(tmp_path):
    cells = ["null", "None", "NA", "007", "1.50", " a ", "x" * 5_000_000]
    assert read(saved(tmp_path / "a.csv", "\n".join(["text", *cells]))) == [{"text": cell} for cell in cells]


def test_guesses_are_noted_and_rows_placed(tmp_path):
    data = opened(saved(tmp_path / "a.txt", SEMICOLONS.encode("cp1252")))
    assert [row.place[-6:] for row in data.rows()] == ["line 2", "line 4"]
    assert "read as a table" in data.notes[0] and "Windows-1252" in data.notes[1]
    data = opened(saved(tmp_path / "a.csv", "Title\n" + CLEAN))
    assert len(list(data.rows())) == 2 and "1 line above the header on line 2" in data.notes[0]


def test_a_cell_that_spells_a_wanted_name_is_not_the_header(tmp_path):
    assert read(saved(tmp_path / "a.csv", "body,kind\nhello,text\n")) == [{"body": "hello", "kind": "text"}]


def test_a_single_column_below_export_details(tmp_path):
    assert read(saved(tmp_path / "a.csv", "Exported: today\ntext\nhello\n")) == [{"text": "hello"}]


def test_a_table_without_a_header_needs_columns(tmp_path):
    path = saved(tmp_path / "a.csv", SEMICOLONS.partition("\n")[2])
    assert read(path, columns=["prompt", "completion"]) == ROWS
    with pytest.raises(JobError, match=r"line 1: this does not look like a header; .* columns: "):
        read(path)


@pytest.mark.parametrize("cells", [['"Hi" she said', '"Hello"', 'a "b" c'], ['"open', "x", 'a 5" nail', "y"]])
def test_bare_quotes_between_tabs_are_text(tmp_path, cells):
    path = saved(tmp_path / "a.tsv", "prompt\tcompletion\n" + "".join(f"{cell}\tb\n" for cell in cells))
    assert read(path) == [{"prompt": cell, "completion": "b"} for cell in cells]


@pytest.mark.parametrize(
    ("line", "problem"),
    [("a", "1 cell for 2 columns"), ("a,b,c", "3 cells"), ("a,b,", "3 cells"), ('"Hi" you,b', "a quote is")],
)
def test_a_broken_row_spoils_only_itself(tmp_path, line, problem):
    bad, *rest = read(saved(tmp_path / "a.csv", f"{HEADER}{line}\n{BODY}"))
    assert bad.startswith(f"line 2: {problem}") and rest == ROWS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (HEADER + 'a,"open\nb,c\n', "line 2: a quote is left open"),
        (HEADER + 'a,"open\nb,c\n' + BODY, "line 2: a quote is left open"),
        (HEADER + 'a,"open\nb,c\n5",d\n', "line 2: a quote is left open"),
        ('prompt\tcompletion\na\t"\nb\t"\n', "line 2: a quote joins 2 lines"),
        ("prompt,completion,prompt\na,b,c\n", "line 1: two columns are named 'prompt'"),
        (HEADER + "a" * 2**21, "line 2: a row may be 1 MiB"),
        (HEADER + '"' + "aaaaaaa\n" * 2**18, "line 2: a row may be 1 MiB"),
    ],
    ids=lambda value: value[-20:],
)
def test_what_spoils_the_rest_or_is_past_a_limit_is_refused(tmp_path, monkeypatch, content, message):
    monkeypatch.setattr(rows, "MAX_ROW_CHARACTERS", 2**20)
    with pytest.raises(JobError, match=message):
        read(saved(tmp_path / "a.csv", content))


def test_a_repeated_name_that_the_job_does_not_use_is_left_out(tmp_path):
    assert read(saved(tmp_path / "a.csv", "q,note,note\na,b,c\n"), wanted=[{"Q"}]) == [{"q": "a"}]


def test_random_tables_come_back_in_any_dialect(tmp_path):
    pieces = ["café", "word", " ", ",", ";", "|", "\t", '"', "'", "\n", "\\", "007", "NA", "#"]
    for seed in range(500):
        rng = random.Random(seed)
        names = rng.sample(["prompt", "completion", *["id", "note"][: rng.randrange(3)]], k=2)
        names += sorted({"prompt", "completion"} - set(names))
        table = [
            {name: "".join(rng.sample(["x", *rng.choices(pieces, k=3)], k=4)) for name in names}
            for _ in range(rng.randint(1, 6))
        ]
        text = io.StringIO()
        quoting = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
        writer = csv.DictWriter(text, names, delimiter=rng.choice(",;|\t"), quoting=quoting, lineterminator="\n")
        writer.writeheader()
        writer.writerows(table)
        content = text.getvalue().replace("\n", rng.choice(["\n", "\r\n", "\r"]))
        content = content.encode(rng.choice(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"]))
        assert read(saved(tmp_path / "a.csv", rng.choice([bytes, gzip.compress])(content))) == table, seed
