"""The encoding of a text file, where its bytes leave no real doubt."""

import codecs
import re
from collections.abc import Iterable
from itertools import islice

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),  # begins with the UTF-16 mark, so it goes first
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
_ASCII = bytes(range(128))
_SAMPLES = 20_000

# What other encodings turn into when read as Windows-1252, and Western text seldom holds. Detection
# libraries name their best guess however thin the evidence; here doubt has to end in a question.
_NOT_WESTERN = re.compile(
    r"""[\ufffdðþýÿÐÞÝŸŠšŽžƒˆ˜¤¦¨¯¸¬]
    | [^\x00-\x7f\xa0‘’“”„«»–—…]{3} | (?<![A-Za-z])[À-ÿ¡-¿](?<![«¿¡])[À-ÿ](?![A-Za-z])  # another script
    | [A-Za-z][¡-¬®-³µ¶¸-¿×÷†‡‰‹›‚„™€]+[A-Za-z] | [a-z]{3}[³¹¿¾±¶¼º‚] | [a-z][À-Þ]  # a sign or capital in a word
    | [ìù][a-z] | õ(?!e) | œ(?![uidn]) | ø[íáé] | \bè[a-z] | [^aeiou\W]è[^\x00-\x7f]  # Central European letters
    | [ÃÂ](?![A-Za-z]) | â€  # what is left of a UTF-8 character
    """,  # noqa: RUF001
    re.VERBOSE,
)


def evident_encoding(head: bytes) -> str | None:
    """The encoding that a byte-order mark shows, or the zero bytes of UTF-16."""
    if marked := next((name for mark, name in _MARKS if head.startswith(mark)), None):
        return marked
    even, odd = head[:4096:2], head[1:4096:2]
    for name, high, low in (("utf-16-le", odd, even), ("utf-16-be", even, odd)):
        if high.count(0) > max(len(high) // 20, 4 * low.count(0), 1) and sum(byte < 9 for byte in low) < len(low) / 8:
            return name
    return None


def likely_encoding(blocks: Iterable[bytes]) -> str | None:
    """For text without a mark: utf-8, if a few bytes at most are damaged, cp1252, or None for neither."""
    decoder = codecs.getincrementaldecoder("utf-8")("ignore")
    high = valid_bytes = valid_characters = 0
    samples: list[str] = []
    for block in blocks:
        if block.isascii():
            decoder.reset()
            continue
        valid = decoder.decode(block).encode().translate(None, _ASCII)
        high += len(block.translate(None, _ASCII))
        valid_bytes += len(valid)
        valid_characters += len(valid.decode())
        for run in islice(re.finditer(rb"[\x80-\xff]{1,9}", block), _SAMPLES - len(samples)):
            samples.append(block[max(run.start() - 3, 0) : run.end() + 2].decode("cp1252", "replace"))
    if valid_characters >= high - valid_bytes:
        return "utf-8"
    odd = sum(bool(_NOT_WESTERN.search(sample)) for sample in samples)
    return "cp1252" if not valid_characters and odd <= len(samples) // 50 else None


def encoding_of(content: bytes) -> str:
    """For a small file, read whole. Where there is doubt it is UTF-8, so that decoding fails at the doubtful byte."""
    return evident_encoding(content) or likely_encoding([content]) or "utf-8"
