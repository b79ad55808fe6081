"""Opens a workbook's zip file in the one form that openpyxl reads.

Excel also reads Strict Open XML, whose namespaces differ, and parts that are named with backslashes or in other letter
case. python-calamine reads those too, but it gives no number formats.
"""

import re
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

WORKBOOK = "xl/workbook.xml"

_CONTENT_TYPES = "[Content_Types].xml"
_PART_NAME = re.compile(rb"""PartName=["']/([^"']+)""")
_STRICT = b"http://purl.oclc.org/ooxml/"
_STRICT_NAME = re.compile(
    rb"""((?:xmlns(?::\w+)?|Type)=["'])http://purl\.oclc\.org/ooxml/(spreadsheetml|officeDocument|drawingml)/"""
)
_AS_TRANSITIONAL = rb"\1http://schemas.openxmlformats.org/\2/2006/"


def has_a_workbook(archive: zipfile.ZipFile) -> bool:
    return WORKBOOK in map(part_key, archive.namelist())


def part_key(name: str) -> str:
    """Returns what the spellings of one part's name have in common."""
    return name.replace("\\", "/").lstrip("/").lower()


@contextmanager
def in_usual_form(path: Path) -> Iterator[IO[bytes]]:
    """Yields the file itself, or a temporary copy if its form is another. Check the workbook's limits first."""
    with path.open("rb") as stream, zipfile.ZipFile(stream) as archive:
        names = _usual_names(archive)
        is_strict = any(_STRICT in archive.read(name) for name in names if names[name] == WORKBOOK)
        if not is_strict and all(name == usual for name, usual in names.items()):
            yield stream
            return
        with tempfile.TemporaryFile() as copy:
            with zipfile.ZipFile(copy, "w") as rewritten:
                for name, usual in names.items():
                    if not usual.startswith("docProps/"):  # these have other Strict names, and hold no cells
                        rewritten.writestr(usual, _STRICT_NAME.sub(_AS_TRANSITIONAL, archive.read(name)))
            yield copy


def _usual_names(archive: zipfile.ZipFile) -> dict[str, str]:
    """Maps the name of each entry to the name by which the workbook refers to it."""
    entries = {part_key(name): name for name in archive.namelist()}
    listing = archive.read(entries.get(part_key(_CONTENT_TYPES), _CONTENT_TYPES))
    listed = [_CONTENT_TYPES, WORKBOOK, *(name.decode() for name in _PART_NAME.findall(listing))]
    spellings = {part_key(name): name for name in listed}
    return {name: spellings.get(key, name.replace("\\", "/").lstrip("/")) for key, name in entries.items()}
