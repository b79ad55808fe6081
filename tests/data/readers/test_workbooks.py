"""Excel workbooks read as Excel shows them."""

import datetime as dt
import zipfile

import pytest
from openpyxl import Workbook

from raytrain_app import JobError
from raytrain_app.api import preview
from raytrain_app.data.readers.file import DataFile
from raytrain_app.data.readers.tables import workbook_limits
from tests.data.readers.reading import ROWS, opened, read, saved

TABLE = [["prompt", "completion"], *(list(row.values()) for row in ROWS)]


def workbook(path, change=lambda book: None, **sheets):
    book = Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    change(book)
    book.save(path)
    return path


MARCH = dt.datetime(2024, 3, 5, 14, 7, 9)
SHOWN = [
    (7, "General", "7"),
    (0.1 + 0.2, "General", "0.3"),
    (123456789012345, "General", "123456789012345"),
    (0.00001, "General", "0.00001"),
    (-2.5, "General", "-2.5"),
    (True, "General", "TRUE"),
    (7, "000", "007"),
    (7, "@", "7"),
    (1.5, "0.00", "1.50"),
    (2.25, "0.0", "2.3"),
    (0.5, "#.##", ".5"),
    (0.256, "0.0%", "25.6%"),
    (-1234567.891, "#,##0.00", "-1,234,567.89"),
    (1234567, '0.0,,"M"', "1.2M"),
    (-5, '"$"#,##0.00_);[Red]("$"#,##0.00)', "($5.00)"),
    (0, '0;-0;"none"', "none"),
    (3.5, "[$€-407] #,##0.00", "€ 3.50"),
    (5551234, "000\\-0000", "555-1234"),
    (12345, "0.00E+00", "1.23E+04"),
    (1.5, "# ?/?", "1.5"),
    (MARCH, "yyyy-mm-dd hh:mm:ss", "2024-03-05 14:07:09"),
    (MARCH, "dddd, d mmm yy", "Tuesday, 5 Mar 24"),
    (MARCH, "d/m/yyyy h:mm AM/PM", "5/3/2024 2:07 PM"),
    (MARCH.date(), "mm-dd-yy", "2024-03-05"),
    (MARCH.time(), "mm:ss", "07:09"),
    (dt.timedelta(hours=30, minutes=5), "[h]:mm", "30:05"),
    ("one_x000D_\ntwo", "General", "one\ntwo"),
]


def test_cells_are_the_text_that_excel_shows(tmp_path):
    def formatted(book):
        for number, (_, code, _) in enumerate(SHOWN, 2):
            book["all"].cell(number, 1).number_format = code

    path = workbook(tmp_path / "a.xlsx", formatted, all=[["text"], *([value] for value, _, _ in SHOWN)])
    assert [row["text"] for row in read(path)] == [text for _, _, text in SHOWN]


def test_titles_gaps_and_other_sheets_are_passed_over_with_a_note(tmp_path):
    offset = [["Questions for May"], [], *([None, *row] for row in (TABLE[0], TABLE[1], [], TABLE[2]))]
    path = workbook(tmp_path / "a.xlsx", About=[["Made in May"]], Pairs=offset, Old=[TABLE[0], ["a", "b"]])
    data = opened(path)
    rows = list(data.rows())
    assert [row.columns for row in rows] == ROWS and rows[1].place.endswith("a.xlsx, sheet Pairs, row 6")
    assert "only the sheet Pairs is read; set sheet to read About or Old" in data.notes[0] and "row 3" in data.notes[1]
    assert read(path, sheet="old") == [{"prompt": "a", "completion": "b"}]
    assert read(path, sheet="About", columns=["text"]) == [{"text": "Made in May"}]
    with pytest.raises(JobError, match=r"data\.train\.sheet: .* has no sheet Pair; did you mean Pairs\?"):
        read(path, sheet="Pair")


def test_a_cell_with_no_value_to_show_is_a_bad_row_if_the_job_reads_it(tmp_path):
    rows = [[*TABLE[0], "note"], ["a", "=1+1"], ["b", "#N/A"], ["c", "d", "#REF!"]]
    first, second, third = read(workbook(tmp_path / "a.xlsx", only=rows))
    assert first.startswith("row 2: the cell B2 holds a formula whose result was not saved")
    assert second.startswith("row 3: the cell B3 shows #N/A") and third["completion"] == "d"


def test_a_workbook_is_known_by_its_content_and_yields_to_other_files_in_a_folder(tmp_path):
    assert read(workbook(tmp_path / "misnamed.csv", only=TABLE)) == ROWS
    (tmp_path / "folder").mkdir()
    workbook(tmp_path / "folder/a.xlsx", only=TABLE)
    saved(tmp_path / "folder/~$a.xlsx", "Excel's lock")
    assert read(tmp_path / "folder") == ROWS
    table = saved(tmp_path / "folder/a.csv", "text\nexported\n")
    assert read(tmp_path / "folder") == [{"text": "exported"}] and read(tmp_path / "folder", format="xlsx") == ROWS
    with pytest.raises(JobError, match=r"sheet: does not apply to .*not an Excel workbook"):
        read(table, sheet="only")


def test_a_damaged_or_oversize_workbook_is_refused(tmp_path, monkeypatch):
    path = workbook(tmp_path / "a.xlsx", only=TABLE)
    with pytest.raises(JobError, match="cut short, damaged or not an Excel workbook"):
        read(saved(tmp_path / "cut.xlsx", path.read_bytes()[:2000]))
    monkeypatch.setattr(workbook_limits, "MAX_UNPACKED_BYTES", 1 << 20)
    with zipfile.ZipFile(path, "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/padding.xml", " " * (1 << 20))
    with pytest.raises(JobError, match="may unpack to 1 MiB at most"):
        read(path)


def with_part(path, name, content):
    """Writes a workbook in which that part is replaced."""
    with zipfile.ZipFile(workbook(path, only=TABLE)) as archive:
        parts = {each: archive.read(each) for each in archive.namelist()}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for each, text in (parts | {name: content}).items():
            archive.writestr(each, text)
    return path


SHEET = "xl/worksheets/sheet1.xml"
_SHEET_OF = "<worksheet><sheetData>{}</sheetData></worksheet>".format
PAST_A_LIMIT = {
    "1,048,576 rows at most, and this one has a row 2,000,000,000": (SHEET, _SHEET_OF('<row r="2000000000"/>')),
    "16,384 columns at most, and row 1 has more": (SHEET, _SHEET_OF(f"<row>{'<c/>' * 20_000}</row>")),
    "100,000,000 cells at most": (SHEET, _SHEET_OF('<row><c r="XFD1"/></row>' * 7000)),
    "counting each that is merged": (SHEET, _SHEET_OF('<mergeCell ref="A1:XFD1"/>' * 7000)),
    "1,000,000 XML elements at most": ("xl/styles.xml", f"<styleSheet>{'<xf/>' * 1_000_001}</styleSheet>"),
    "may not declare XML entities": (SHEET, '<!DOCTYPE worksheet [<!ENTITY a "b">]>' + _SHEET_OF("")),
}


@pytest.mark.parametrize("limit", PAST_A_LIMIT)
def test_a_small_workbook_that_would_cost_much_is_refused_before_it_is_opened(tmp_path, monkeypatch, limit):
    path = with_part(tmp_path / "a.xlsx", *PAST_A_LIMIT[limit])
    monkeypatch.delattr("openpyxl.load_workbook")
    with pytest.raises(JobError, match=limit):
        read(path)


def test_the_last_row_and_column_of_excel_are_within_the_limits(tmp_path):
    path = with_part(tmp_path / "a.xlsx", SHEET, _SHEET_OF('<row r="1048576"><c r="XFD1048576"/></row>'))
    workbook_limits.check_workbook(DataFile(None, path.name, path))


def test_a_merged_cell_belongs_to_each_row_that_it_spans(tmp_path):
    def merged(book):
        for cells in ("A1:C1", "B3:B5", "A6:A7", "B6:B7", "C6:C7", "A8:C8", "A9:B10"):
            book["all"].merge_cells(cells)

    rows = [["Title"], ["q", "topic", "a"], ["1", "cats", "x"], ["2", None, "y"], ["3", None, "z"]]
    rows += [["tall", "dogs", "w"], [], ["A heading"], ["wide", None, "u"], [None, None, "v"], ["4", None, "t"]]
    found = read(workbook(tmp_path / "a.xlsx", merged, all=rows))
    assert ["|".join(row.values()) for row in found] == [
        *("1|cats|x", "2|cats|y", "3|cats|z", "tall|dogs|w", "A heading||", "wide||u", "wide||v", "4||t")
    ]


def test_what_is_hidden_or_has_no_header_is_named(tmp_path):
    def hidden(book):
        book["all"].column_dimensions["B"].hidden = True
        for number in (3, 4):
            book["all"].row_dimensions[number].hidden = True

    rows = [*TABLE, [], ["a", "b", "an aside"], ["c", "d", "another"]]
    data = opened(workbook(tmp_path / "a.xlsx", hidden, first=[], all=rows))
    assert len(list(data.rows())) == 4
    assert [note.partition("a.xlsx: ")[2].partition(";")[0] for note in data.notes] == [
        "the sheet has 1 hidden row (3), read like any other",
        "the sheet has 1 hidden column (completion), read like any other",
        "cells with no header, such as C5, are passed over",
    ]


@pytest.mark.parametrize("cell", ["#N/A", "=VLOOKUP(1,Z1:Z2,1)"])
@pytest.mark.parametrize(
    ("names", "settings"),
    [
        (["instruction", "output", "input"], []),
        (["prompt", "completion", "system"], []),
        (["text", "note", "kind"], ["objective=classify", "data.label={kind}"]),
    ],
)
def test_an_error_in_any_column_that_is_used_is_a_bad_row(job_for, tmp_path, names, settings, cell):
    rows = [[*names, "comment"], ["a", "b", "c", cell], ["d", "e", cell], ["f", "g", "h"]]
    settings = [*settings, f"data.train={workbook(tmp_path / 'a.xlsx', only=rows)}"]
    with pytest.raises(JobError, match=r"row 3: the cell C3 (shows #N/A|holds a formula)"):
        preview(job_for("llama"), settings)
    shown = preview(job_for("llama"), [*settings, "data.bad_rows=skip"])
    assert (shown["examples"], shown["skipped"]) == (2, 1) and set(shown.get("classes", "ch")) == {"c", "h"}


def as_strict(name, content):
    for part in (b"spreadsheetml", b"officeDocument"):
        usual = b"http://schemas.openxmlformats.org/%s/2006/" % part
        content = content.replace(usual, b"http://purl.oclc.org/ooxml/%s/" % part)
    return name, content.replace(b't="n"><v>45356<', b't="d"><v>2024-03-05<')


OTHER_FORMS = {
    "strict": as_strict,
    "backslashes": lambda name, content: (name.replace("/", "\\"), content),
    "letter case": lambda name, content: (name.replace("sheet1", "Sheet1").replace("styles", "Styles"), content),
}


@pytest.mark.parametrize("form", OTHER_FORMS)
def test_every_form_of_the_file_that_excel_opens_is_read_with_its_formats(tmp_path, form):
    def formatted(book):
        book["only"]["B2"].number_format = "000"
        book["only"]["B3"].number_format = "d mmm yy"
        book["only"].merge_cells("A2:A3")

    usual = workbook(tmp_path / "a.xlsx", formatted, only=[TABLE[0], ["a", 7], [None, 45356]])
    with zipfile.ZipFile(usual) as archive, zipfile.ZipFile(tmp_path / "other", "w") as other:
        for name in archive.namelist():
            other.writestr(*OTHER_FORMS[form](name, archive.read(name)))
    assert read(tmp_path / "other") == [{"prompt": "a", "completion": text} for text in ("007", "5 Mar 24")]
