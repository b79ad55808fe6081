"""Reads the user's lines, and prints replies as they come."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module

from transformers import PreTrainedTokenizerBase

from raytrain_app.data.readers.standard_input import piped_lines
from raytrain_app.errors import printable


class Streamer:
    """Prints a reply as it is generated."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer
        self._tokens: list[int] = []
        self._printed = 0

    def put(self, tokens: list[int]) -> None:
        self._tokens += tokens
        self._print(self._text().rstrip("\ufffd"))  # a character's bytes may take several tokens

    def end(self) -> None:
        self._print(self._text() + "\n")

    def _text(self) -> str:
        return self._tokenizer.decode(self._tokens, skip_special_tokens=True).lstrip()

    def _print(self, text: str) -> None:
        print(printable(text[self._printed :]), end="", flush=True)
        self._printed = max(self._printed, len(text))


def typed_lines() -> Iterator[str]:
    if not sys.stdin.isatty():
        yield from piped_lines()
        return
    with suppress(ImportError):
        import_module("readline")  # gives `input` line editing and a history
    with suppress(EOFError):
        while True:
            line = input("> ").strip()
            if line:
                yield line
