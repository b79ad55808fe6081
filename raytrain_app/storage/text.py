"""Detects the encoding of a text file, with chardet."""

import re

import chardet

_WITH_BOM = ("utf-8-sig", "utf-16", "utf-32")
_UNICODE = (*_WITH_BOM, "utf-8", "utf-16-le", "utf-16-be")
# Almost any bytes are valid Windows-1252, so chardet needs these to choose from for text in other
# scripts. It often confuses them with their relatives, so the user has to name such an encoding.
_CJK = ("cp932", "cp949", "gb18030")  # some of their characters are valid UTF-8 by chance
_OTHER_SCRIPTS = ("cp1251", "cp1253", "cp1255", "cp1256", "cp874", *_CJK)
_NOT_ASCII = re.compile(rb"[\x80-\xff]")
_NON_LATIN_WORD = re.compile(rb"[\x80-\xff]{4}")
_SAMPLE_BYTES = 4096


def detect_encoding(content: bytes, declared: str | None = None) -> str | None:
    """Returns the name of a codec, or None for ASCII and for what no supported codec fits.

    A byte-order mark overrides `declared`.
    """
    sample = _sample(content)
    # Given the choice, chardet takes a short Western text for Russian: the byte of "è" is a Russian word.
    other_scripts = _OTHER_SCRIPTS if _NON_LATIN_WORD.search(sample) else ()
    encoding = chardet.detect(
        sample,
        include_encodings=("ascii", "cp1252", *_UNICODE, *other_scripts),
        no_match_encoding=None,
        compat_names=False,
    )["encoding"]
    if declared and encoding not in _WITH_BOM:
        return declared
    if encoding in _UNICODE:
        return encoding
    if encoding not in _CJK and contains_utf8(content):
        return "utf-8"  # with damaged bytes; any code page would garble the text that is intact
    return encoding if encoding == "cp1252" else None


def decode(content: bytes) -> str:
    """Decodes a whole file. Raises `UnicodeDecodeError` at the first byte that can't be decoded."""
    return content.decode(detect_encoding(content) or "utf-8")


def contains_utf8(content: bytes) -> bool:
    """Tells whether the content has any valid UTF-8 character outside ASCII."""
    return not content.decode("utf-8", "ignore").isascii()


def _sample(content: bytes) -> bytes:
    """Returns the bytes around the first one that is not ASCII, since chardet scores only a text's start."""
    first = _NOT_ASCII.search(content)
    start = max(first.start() - 128, 0) if first else 0
    start -= start % 4  # keeps the code units of UTF-16 and UTF-32 whole
    return content[start : start + _SAMPLE_BYTES]
