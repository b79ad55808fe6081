"""Detects a file's format from its first bytes and its name."""

import codecs
import re
from collections.abc import Sequence
from pathlib import PurePath

from raytrain_app.data.readers.file import BINARY_FORMATS, DataFile, SourceRequest
from raytrain_app.data.readers.tables.header import DELIMITERS, TITLE_LINES, cells_of
from raytrain_app.data.readers.tables.workbooks import is_workbook
from raytrain_app.errors import JobError
from raytrain_app.storage.text import detect_encoding

_SUFFIXES = {
    "json": (".json", ".jsonl", ".ndjson"),
    "csv": (".csv",),
    "tsv": (".tsv", ".tab"),
    "parquet": (".parquet", ".pq"),
    "arrow": (".arrow", ".feather"),
    "text": (".txt", ".text", ".md"),
    "xlsx": (".xlsx", ".xlsm"),
}
_COLUMNAR = {b"PAR1": "parquet", b"ARROW1": "arrow", b"\xff\xff\xff\xff": "arrow"}
_REFUSED = {
    rb"PK\x03\x04.*(\[Content_Types\]|xl/|opendocument)|\xd0\xcf\x11\xe0": (
        "an office file, but not an Excel workbook that can be read; save it as .xlsx with no password, or as CSV"
    ),
    rb"PK\x03\x04|7z\xbc\xaf|Rar!\x1a|.{257}ustar[\0 ]": "a zip or other archive; unpack it, and give the folder",
    rb"BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd|\x1f\x8b": "compressed, and not by one round of gzip; unpack it",
    rb"%PDF-": "a PDF file; save its text as .txt",
    rb"version https://git-lfs": "a Git LFS pointer, not the data; run `git lfs pull`",
}
_JSON = re.compile(r'[\s\ufeff]*(\[\s*)?\{\s*"')
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x1a]")


def format_by_name(name: str) -> str | None:
    """Returns the format that a file's suffix stands for, or None."""
    suffix = PurePath(name.lower().removesuffix(".gz")).suffix
    return next((kind for kind, suffixes in _SUFFIXES.items() if suffix in suffixes), None)


def format_of(file: DataFile) -> str:
    """Returns the file's format. Raises if the content is not data, or contradicts the source's `format`."""
    key = file.request.key
    head = next(file.blocks(4096), b"")
    declared = file.request.source.format.replace("jsonl", "json")
    by_name = format_by_name(file.name)
    binary = _binary_format(file, head, by_name)
    if binary:
        if declared not in ("auto", binary):
            raise JobError(f"{key}.format: {file.name} is {binary.title()}, not {declared}; take it out.")
        return binary
    text = _head_as_text(file, head)
    if declared != "auto":
        return declared
    # A text file that is named like a workbook is probably a renamed CSV file.
    found = _text_format(file.request, text, "csv" if by_name == "xlsx" else by_name)
    if not found:
        raise JobError(
            f"{key}: can't tell the format of {file.name}; give it, as in {{path: ..., format: csv}}: "
            "json, jsonl, csv, tsv, parquet, xlsx, text or lines."
        )
    if by_name and found != by_name:
        kind = "JSON" if found == "json" else "a table"
        file.note(f"read as {kind}, going by its content; set format if wrong.")
    return found


def _binary_format(file: DataFile, head: bytes, by_name: str | None) -> str | None:
    if head.startswith(b"PK\x03\x04") and is_workbook(file, by_name == "xlsx"):
        return "xlsx"
    for magic, kind in _COLUMNAR.items():
        if head.startswith(magic) and b"\0" in head:
            return kind
    return None


def _head_as_text(file: DataFile, head: bytes) -> str:
    """Decodes the file's first bytes. Raises if the file is not text."""
    key = file.request.key
    for magic, problem in _REFUSED.items():
        if re.match(magic, head, re.DOTALL):
            raise JobError(f"{key}: {file.name} is {problem}.")
    encoding = detect_encoding(head, file.request.source.encoding) or "utf-8"
    text = head.decode(encoding, "replace")
    if len(_CONTROL.findall(text)) > max(len(text) // 30, 2):
        raise JobError(f"{key}: {file.name} is not text; save the data as JSONL, CSV or Parquet.")
    return text


def _text_format(request: SourceRequest, text: str, by_name: str | None) -> str | None:
    if _JSON.match(text) or (not by_name and text.strip()[:1] in "{["):
        return "json"
    # Spreadsheets save tab-separated tables as .txt.
    if by_name in ("text", None) and _is_table(request, text):
        return "csv"
    return by_name


def _is_table(request: SourceRequest, text: str) -> bool:
    """Tells whether the source has a table's options, or one of the first lines names the job's columns."""
    lines = [line for line in text.splitlines() if line.strip()]
    for index, line in enumerate(lines[:TITLE_LINES]):
        # Below the first line, one name such as "text" may just be a word of prose.
        names_needed = 1 if index == 0 else 2
        for delimiter in request.source.delimiter or DELIMITERS:
            cells = cells_of(line, delimiter)
            if len(cells) > 1 and request.count_matching_columns(cells) >= names_needed:
                return True
    return bool(request.source.columns or request.source.delimiter)


def check_values(request: SourceRequest) -> None:
    """Raises if the source's `delimiter` or `encoding` can't be used."""
    source = request.source
    if source.delimiter and source.delimiter in '"\r\n':
        raise JobError(f'{request.key}.delimiter: a quote or line end can\'t divide cells; use one such as ";".')
    try:
        b"text".decode(source.encoding or "utf-8", "replace")
        codecs.getincrementaldecoder(source.encoding or "utf-8")
    except (LookupError, ValueError):
        raise JobError(
            f"{request.key}.encoding: {source.encoding!r} is not an encoding; use one such as cp1252 or shift_jis."
        ) from None


def check_options(request: SourceRequest, files: Sequence[DataFile]) -> None:
    """Raises if the source sets an option that applies to none of its files."""
    formats = {file.format for file in files}
    if formats.isdisjoint(("csv", "tsv")):
        options = ("delimiter",) if "xlsx" in formats else ("columns", "delimiter")
        request.refuse_options(options, "which is not CSV or TSV")
    if "xlsx" not in formats:
        request.refuse_options(("sheet",), "which is not an Excel workbook")
    if formats <= set(BINARY_FORMATS):
        request.refuse_options(("encoding",), "which is not text")
