"""Detects the encoding of a text file, with charset-normalizer."""

import math
import re

from charset_normalizer import from_bytes

# The first of these that fits is taken: the library's own ranking reads UTF-8 such as "a €1 fee" as Windows-1252.
_PREFERRED = ["utf_32", "utf_16", "utf_8", "cp1252"]
# "Chaos" is the library's score for how garbled a decoding looks.
_UTF16_AS_UTF8_CHAOS = 2.5
_MAX_CP1252_CHAOS = 0.1


def detect_encoding(content: bytes, declared: str | None = None) -> str | None:
    """Returns the name of a codec, or None if none fits. A byte-order mark (BOM) overrides `declared`."""
    sample = _first_non_ascii_line(content)
    may_be_utf16 = b"\0" in sample
    matches = from_bytes(
        sample,
        cp_isolation=[*_PREFERRED, "utf_16_le", "utf_16_be"] if may_be_utf16 else _PREFERRED,
        threshold=_UTF16_AS_UTF8_CHAOS if may_be_utf16 else math.inf,
        preemptive_behaviour=False,
    )
    fitting = [match for match in matches if match.encoding != "cp1252" or match.chaos <= _MAX_CP1252_CHAOS]
    preferred = [match for name in _PREFERRED for match in fitting if match.encoding == name]
    match = next(iter(preferred or fitting), None)
    if match and match.bom:
        return match.encoding.replace("utf_8", "utf_8_sig")
    if declared or not match:
        return declared
    # Windows-1252 would garble the UTF-8 in a file that has both. As UTF-8, the other bytes are reported as damaged.
    return "utf_8" if match.encoding == "cp1252" and contains_utf8(content) else match.encoding


def decode(content: bytes) -> str:
    """Decodes a whole file. If no codec fits, UTF-8 is tried, so that the error points at the first bad byte."""
    return content.decode(detect_encoding(content) or "utf_8")


def contains_utf8(content: bytes) -> bool:
    return not content.decode("utf-8", "ignore").isascii()


def _first_non_ascii_line(content: bytes) -> bytes:
    """Returns the line with some context. A damaged byte further down must not rule out UTF-8."""
    line = None if content.isascii() else re.search(rb"[\x80-\xff][^\r\n]{0,4096}", content)
    start, end = line.span() if line else (0, 4096)
    # A cut at a multiple of four, after an ASCII byte, keeps the characters of UTF-8, UTF-16 and UTF-32 whole.
    cuts = (cut for cut in range(end // 4 * 4 + 4, len(content), 4) if content[cut - 1] < 128)
    return content[max(start - 128, 0) // 4 * 4 : next(cuts, None)]
