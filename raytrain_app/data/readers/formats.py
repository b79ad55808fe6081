"""Detects a file's format from its first bytes and its name."""

import codecs
import re
from collections.abc import Sequence
from pathlib import PurePath

from raytrain_app.data.readers.file import BINARY_FORMATS, DataFile, Request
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
    suffix = PurePath(name.lower().removesuffix(".gz")).suffix
    return next((kind for kind, suffixes in _SUFFIXES.items() if suffix in suffixes), None)


def format_of(file: DataFile) -> str:
    head = next(file.blocks(4096), b"")
    asked = file.request.source.format.replace("jsonl", "json")
    named = format_by_name(file.name)
    binary = next((kind for magic, kind in _COLUMNAR.items() if head.startswith(magic) and b"\0" in head), None)
    if head.startswith(b"PK\x03\x04") and is_workbook(file, named == "xlsx"):
        binary = "xlsx"
    if binary and asked not in ("auto", binary):
        raise JobError(f"{file.request.key}.format: {file.name} is {binary.title()}, not {asked}; take it out.")
    if binary:
        return binary
    for magic, problem in _REFUSED.items():
        if re.match(magic, head, re.DOTALL):
            raise JobError(f"{file.request.key}: {file.name} is {problem}.")
    text = head.decode(detect_encoding(head, file.request.source.encoding) or "utf-8", "replace")
    if len(_CONTROL.findall(text)) > max(len(text) // 30, 2):
        raise JobError(f"{file.request.key}: {file.name} is not text; save the data as JSONL, CSV or Parquet.")
    if asked != "auto":
        return asked
    found = _by_content(file.request, text, "csv" if named == "xlsx" else named)  # a CSV file may have been renamed
    if not found:
        raise JobError(
            f"{file.request.key}: can't tell the format of {file.name}; give it, as in {{path: ..., format: csv}}: "
            "json, jsonl, csv, tsv, parquet, xlsx, text or lines."
        )
    if named and found != named:
        file.note(f"read as {'JSON' if found == 'json' else 'a table'}, going by its content; set format if wrong.")
    return found


def _by_content(request: Request, text: str, named: str | None) -> str | None:
    if _JSON.match(text) or (not named and text.strip()[:1] in "{["):
        return "json"
    if named in ("text", None):  # spreadsheets save tab-separated tables as .txt
        lines = [line for line in text.splitlines() if line.strip()][:TITLE_LINES]
        delimiters = request.source.delimiter or DELIMITERS
        splits = [(index, cells_of(line, delimiter)) for index, line in enumerate(lines) for delimiter in delimiters]
        # Below the first line, one name such as "text" may just be a word of prose.
        is_table = any(len(cells) > 1 and request.matched(cells) > min(index, 1) for index, cells in splits)
        if is_table or request.source.columns or request.source.delimiter:
            return "csv"
    return named


def check_values(request: Request) -> None:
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


def check_options(request: Request, files: Sequence[DataFile]) -> None:
    formats = {file.format for file in files}
    if formats.isdisjoint(("csv", "tsv")):
        request.refuse(("delimiter",) if "xlsx" in formats else ("columns", "delimiter"), "which is not CSV or TSV")
    if "xlsx" not in formats:
        request.refuse(("sheet",), "which is not an Excel workbook")
    if formats <= set(BINARY_FORMATS):
        request.refuse(("encoding",), "which is not text")
