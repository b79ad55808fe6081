"""Searches a whole data set for copies, conflicts and leaks. Only a few hundred bytes of each row are held."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import TYPE_CHECKING

import numpy as np

from raytrain_app.data.cache.checksummed import release_pages
from raytrain_app.data.cache.digests import Digests, row_digests
from raytrain_app.data.copies import exact, near
from raytrain_app.data.copies.exact import NONE, RowIndices
from raytrain_app.data.dataset import Examples
from raytrain_app.data.examples import Example

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_TOKENS_AT_ONCE = 1 << 17
_SAMPLED_ROWS = 2000  # from which boilerplate is told
# Reading a row maps the pages around it too, so scattered rows are read in small parts.
_SPAN_AT_ONCE = 8192  # rows of the file
_PAIRS_AT_ONCE = 64

Progress = Callable[[int, int], None]  # the rows that have been read, and all of them


@dataclass(frozen=True)
class Matches:
    """The row that each row matches, if any."""

    rows: RowIndices
    is_exact: np.ndarray

    @classmethod
    def of(cls, exactly: RowIndices, nearly: RowIndices) -> "Matches":
        return cls(np.where(exactly != NONE, exactly, nearly), exactly != NONE)

    @property
    def is_found(self) -> np.ndarray:
        return self.rows != NONE


@dataclass(frozen=True)
class Overlaps:
    """What was found for each training row."""

    copies: Matches  # an earlier row
    conflicts: RowIndices
    leaks: Matches  # an eval row


def rows_in_parts(examples: Examples, rows: RowIndices | None = None) -> Iterator[list[list[Example]]]:
    """Yields these rows, or all of them, a few at a time."""
    starts = examples.row_starts()
    rows = np.arange(len(starts)) if rows is None else rows
    tokens = np.add.reduceat(examples.token_counts(), starts)[rows]
    ends = np.flatnonzero(np.diff(tokens.cumsum() // _TOKENS_AT_ONCE) | np.diff(rows // _SPAN_AT_ONCE)) + 1
    for part in np.split(rows, ends):
        release_pages()
        yield examples.take_whole_rows(part.tolist())


def question_digests(examples: Examples) -> Digests:
    return np.fromiter((exact.question_digest(row) for part in rows_in_parts(examples) for row in part), np.uint64)


def find_overlaps(
    train: Examples,
    held_out: Examples | None,
    tokenizer: "PreTrainedTokenizerBase | None",
    with_columns: bool = False,
    progress: Progress = lambda *_: None,
) -> Overlaps:
    """Only exact matches are found without a tokenizer, or if all columns have to be equal, as in `row_digests`."""
    digests = row_digests(train, with_columns)
    nothing = np.full(len(digests), NONE)
    copies = exact.earlier_copies(digests)
    leaks = nothing if held_out is None else exact.copies_among(digests, row_digests(held_out, with_columns))
    conflicts = exact.conflicts(digests, question_digests(train))
    near_copies = nothing
    near_leaks = nothing
    if tokenizer is not None and not with_columns:
        near_copies, near_leaks = _NearSearch(train, np.flatnonzero(copies == NONE), tokenizer).run(held_out, progress)
        near_leaks = np.where(copies == NONE, near_leaks, near_leaks[copies])
    return Overlaps(Matches.of(copies, near_copies), conflicts, Matches.of(leaks, near_leaks))


class _NearSearch:
    """Looks for near copies among the distinct training rows, and between those and the eval rows."""

    def __init__(self, train: Examples, distinct: RowIndices, tokenizer: "PreTrainedTokenizerBase") -> None:
        self._train = train
        self._distinct = distinct
        self._tokenizer = tokenizer
        sample = np.sort(np.random.default_rng(0).permutation(distinct)[:_SAMPLED_ROWS])
        self._similarity = near.Similarity.fitted_to(text for part in self._texts(train, sample) for text in part)

    def run(self, held_out: Examples | None, progress: Progress) -> tuple[RowIndices, RowIndices]:
        """Returns, for each training row, an earlier one and an eval row that it nearly equals."""
        eval_rows = 0 if held_out is None else len(held_out.row_starts())
        signatures = np.empty((eval_rows + len(self._distinct), near.SLOTS), np.uint8)
        of_eval_rows = () if held_out is None else self._texts(held_out)
        done = 0
        for texts in chain(of_eval_rows, self._texts(self._train, self._distinct)):
            signatures[done : done + len(texts)] = self._similarity.signatures(texts)
            done += len(texts)
            progress(done, len(signatures))
        rows, others = _candidate_pairs(signatures[eval_rows:])
        copies = self._confirmed(self._distinct[rows], self._train, self._distinct[others])
        if held_out is None:
            return copies, np.full_like(copies, NONE)
        rows, others = _candidate_pairs(signatures, eval_rows)
        return copies, self._confirmed(self._distinct[rows - eval_rows], held_out, others)

    def _confirmed(self, rows: RowIndices, other_set: Examples, others: RowIndices) -> RowIndices:
        """Compares each row with its candidates in turn, until one is a near copy."""
        found = np.full(len(self._train.row_starts()), NONE)
        turns = np.arange(len(rows)) - np.searchsorted(rows, rows)
        for turn in range(turns.max(initial=-1) + 1):
            open_pairs = np.flatnonzero((turns == turn) & (found[rows] == NONE))
            for start in range(0, len(open_pairs), _PAIRS_AT_ONCE):
                part = open_pairs[start : start + _PAIRS_AT_ONCE]
                ours = near.texts_of(self._train.take_whole_rows(rows[part].tolist()), self._tokenizer)
                theirs = near.texts_of(other_set.take_whole_rows(others[part].tolist()), self._tokenizer)
                are_near = part[list(map(self._similarity.are_near, ours, theirs))]
                found[rows[are_near]] = others[are_near]
                release_pages()
        return found

    def _texts(self, examples: Examples, rows: RowIndices | None = None) -> Iterator[list[near.RowText]]:
        return (near.texts_of(part, self._tokenizer) for part in rows_in_parts(examples, rows))


def _candidate_pairs(signatures: near.Signatures, eval_rows: int = 0) -> tuple[RowIndices, RowIndices]:
    """Returns the distinct candidates, in order. If the first rows are eval rows, each pair has just one of them."""
    count = len(signatures)
    pairs = np.zeros(0, np.intp)
    for rows, others in near.candidates(signatures, eval_rows):
        is_wanted = others < (eval_rows or count)
        pairs = np.union1d(pairs, rows[is_wanted] * count + others[is_wanted])
    return pairs // count, pairs % count
