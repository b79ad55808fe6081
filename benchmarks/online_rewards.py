"""The rewards and tools that both sides of the online benchmarks are given."""

import time

_END_OF_TURN = 2  # SmolLM2's stop token


def right_sum(completions: list[str], completion_ids: list[list[int]], answer: list[str], **_: object) -> list[float]:
    """Is 1 for the right number and then a stop."""
    rows = zip(completions, completion_ids, answer, strict=True)
    return [float(text.strip() == right and ids[-1] == _END_OF_TURN) for text, ids, right in rows]


def varied(completions: list[list[dict]], **_: object) -> list[float]:
    """Differs between any two replies, so that no group is skipped for having no advantage."""
    return [sum(map(ord, str(messages))) % 1009 / 1009 for messages in completions]


def search(query: str) -> str:
    """Searches the notes.

    Args:
        query: A word to look for.
    """
    return f"The note on {query} says to look under another word."


def read_note(number: int) -> str:
    """Reads a whole note.

    Args:
        number: The number of the note.
    """
    return f"Note {number} is empty."


def slow_search(query: str) -> str:
    """Searches the notes.

    Args:
        query: A word to look for.
    """
    time.sleep(1)
    return search(query)


slow_search.__name__ = "search"
