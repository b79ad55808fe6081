"""Exact copies: rows from which the model reads and learns the same, whatever their files spell or hold besides."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from raytrain_app.data.cache.digests import Digests, digest_of
from raytrain_app.data.examples import Example, Role, by_reply

NONE = -1  # in place of a row

RowIndices = NDArray[np.intp]  # each is a position in `Examples.row_starts`, or NONE


def earlier_copies(digests: Digests) -> RowIndices:
    """Returns, for each row, the first row that it repeats."""
    _, firsts, groups = np.unique(digests, return_index=True, return_inverse=True)
    return np.where(firsts[groups] < np.arange(len(digests)), firsts[groups], NONE)


def copies_among(digests: Digests, others: Digests) -> RowIndices:
    """Returns, for each row, the first of the other rows that it equals."""
    distinct, firsts = np.unique(others, return_index=True)
    found = np.searchsorted(distinct, digests).clip(max=len(distinct) - 1)
    return np.where(distinct[found] == digests, firsts[found], NONE)


def question_digest(row: Sequence[Example]) -> int:
    """Returns a hash that rows share if they ask the same, whatever their answers or labels.

    A prompt may well have several preferences. Those rows ask the same only if they also have the same replies.
    """
    if row[0].role != Role.PLAIN:
        replies = (b"".join(example.content() for example in reply) for reply in by_reply(row))
        return digest_of(b"".join(sorted(replies)))
    return digest_of(row[-1].question() or b"".join(example.content() for example in row))


def conflicts(digests: Digests, questions: Digests) -> RowIndices:
    """Returns, for each row, the first row that asks the same and has another answer."""
    _, firsts, groups = np.unique(questions, return_index=True, return_inverse=True)
    differs = digests != digests[firsts[groups]]
    first_to_differ = np.full(len(firsts), NONE)
    disputed, positions = np.unique(groups[differs], return_index=True)
    first_to_differ[disputed] = np.flatnonzero(differs)[positions]
    return np.where(differs, firsts[groups], first_to_differ[groups])
