"""Reads CSV and TSV files as rows. Every cell stays text."""

from collections import Counter
from collections.abc import Iterator

from raytrain_app.data.formats.meanings import OPTIONAL_COLUMNS
from raytrain_app.data.readers.cells import UNREADABLE, distinct_names
from raytrain_app.data.readers.file import DataFile
from raytrain_app.data.readers.tables.header import find_header
from raytrain_app.data.readers.tables.records import QUOTE_FIX, CsvRecord, detect_tsv_quoting, records
from raytrain_app.data.rows import Row, folded
from raytrain_app.errors import JobError, counted


def read_table(file: DataFile) -> Iterator[Row]:
    """Yields the rows below the header of a CSV or TSV file."""
    header = find_header(file)
    if not header:
        return
    dialect = header.dialect
    names = _without_empty_tail(header.names)
    width = len(names)
    sorted_names = sorted(_folded_names(names))
    # A row may have as many trailing empty cells as the other rows. Any more suggests an unquoted delimiter.
    widths = {width, len(header.names), max(header.usual_width, width)}
    unused = columns_to_drop(file, names, file.place(max(header.skip, 1)))
    if dialect.delimiter == "\t":
        dialect = detect_tsv_quoting(file, dialect, header.skip, width)

    unnamed = [] if file.request.keeps_blank_rows else [index for index, name in enumerate(names) if not name.strip()]
    distinct = distinct_names(names)

    def kept(record: CsvRecord, is_bad: bool = False) -> dict[str, str] | None:
        if not file.request.keeps_cells:
            return None
        cells = dict(zip(distinct, record.cells, strict=False))
        return cells | {UNREADABLE: "\n".join(record.lines)} if is_bad else cells

    for record in records(file, dialect, header.skip):
        place = file.place(record.line)
        cells = record.cells
        size = sum(map(len, record.lines))
        fits = len(cells) in widths and not any(map(str.strip, cells[width:]))
        if len(record.lines) > 1 or record.problem:
            _check_quotes(file, record, dialect.delimiter, width, fits)
        if record.problem:
            yield Row(place, {}, size, record.problem, kept(record, is_bad=True))
        elif not any(map(str.strip, cells)) and not (file.request.keeps_blank_rows and record.lines == ['""']):
            continue
        elif _repeats_header(cells, sorted_names):
            file.note("rows that repeat the header are passed over.")
            if _folded_names(cells) != _folded_names(names):  # a concatenated file reorders columns
                spelling = {folded(name): name for name in names}
                names = [spelling[name] for name in _folded_names(cells)]
                distinct = distinct_names(names)
        elif record.lines == ["```"]:
            yield Row(place, {}, size, "a code fence, not a row; take it out.", kept(record, is_bad=True))
        elif not fits:
            yield Row(place, {}, size, _wrong_width(cells, width, dialect.delimiter), kept(record, is_bad=True))
        else:
            columns = {name: cell for name, cell in zip(names, cells, strict=False) if name not in unused}
            for index in unnamed:
                if cells[index].strip():
                    file.note(f"column {index + 1} has no header, so it is unused; name it to read it.", "unnamed")
            yield Row(place, columns, size, cells=kept(record))


def _repeats_header(cells: list[str], sorted_names: list[str]) -> bool:
    """Tells whether the cells are the header's folded names, in any order."""
    if len(cells[0]) >= 200 or folded(cells[0]) not in sorted_names:  # spares folding every cell of every row
        return False
    return sorted(_folded_names(cells)) == sorted_names


def _folded_names(cells: list[str]) -> list[str]:
    return [folded(cell) for cell in _without_empty_tail(cells)]


def _without_empty_tail(names: list[str]) -> list[str]:
    end = len(names)
    while end and not names[end - 1].strip():
        end -= 1
    return names[:end]


def columns_to_drop(file: DataFile, names: list[str], place: str) -> set[str]:
    """Returns the columns to drop: the unnamed and the duplicated. Raises if the job needs a duplicated column."""
    repeated = [name for name, count in Counter(names).items() if count > 1 and name.strip()]
    for name in repeated:
        is_optional = len(file.request.column_sets) > 1 and folded(name) in OPTIONAL_COLUMNS
        if is_optional or folded(name) in file.request.usable_columns():
            raise JobError(f"{place}: two columns are named {name!r}; rename one.")
        file.note(f"the columns named {name!r} are passed over, since there are several.", "repeated columns")
    return {*repeated, *(name for name in names if not name.strip())}


def _check_quotes(file: DataFile, record: CsvRecord, delimiter: str, width: int, fits: bool) -> None:
    """Raises for an unclosed quote, which swallows the rows below and so can't be skipped as one bad row."""
    lines = record.lines
    if not record.cells:
        swallows = len(lines) > 1 or lines[0].count('"') % 2 == 1
    else:
        swallows = not fits and len(lines) > 1 and all(line.count(delimiter) >= width - 1 for line in lines[1:])
    if swallows:
        raise JobError(f"{file.place(record.line)}: a quote is left open, so no row below can be trusted; {QUOTE_FIX}.")
    if len(lines) > 2 and width > 1 and record.joins_rows(delimiter, width):
        sentence = f"a quote on line {record.line} joins {len(lines)} lines that each look like a row; check it."
        file.note(sentence, "joined rows")


def _wrong_width(cells: list[str], width: int, delimiter: str) -> str:
    has_too_many = len(cells) > width
    fix = f"put quotes around a cell that holds {delimiter!r}" if has_too_many else "fill in what is missing"
    return f"{counted(len(cells), 'cell')} for {counted(width, 'column')}; {fix}, or check delimiter and line breaks."
