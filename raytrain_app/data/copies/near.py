"""Near copies: rows whose texts share most of their character 4-grams.

MinHash proposes candidates, in linear time and with 128 bytes for a row. Each candidate is then compared exactly, and
part by part, so that two questions about one long passage are no copies.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from raytrain_app.data.batching.prefixes import common_prefix_length
from raytrain_app.data.copies.exact import RowIndices
from raytrain_app.data.examples import Example, Role, by_reply

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

SIMILARITY = 0.7  # the least Jaccard similarity of each part

_SHINGLE = 4  # characters
SLOTS = 128
_BAND = 5  # slots; rows of similarity 0.7 then agree in one of the 25 bands 99 times in 100
_LEAST_AGREEMENT = 0.55  # of a candidate's slots; four standard errors below SIMILARITY
_COMMON_SHARE = 0.05  # of the rows; a shingle in more is boilerplate, such as a system prompt or a template's words
_TABLE_BITS = 22
_PAIRS_AT_ONCE = 1 << 16
_NUMBER = re.compile(r"\d+")
_NOT_A_WORD = re.compile(r"[\s.,;:!?'\"`()\u2018-\u201f\u3001\u3002\uff01\uff0c\uff1f]+")

Shingles = NDArray[np.uint64]
Signatures = NDArray[np.uint8]  # [rows, slots]: one byte of each minimum


@dataclass(frozen=True)
class RowText:
    """A row as near copies are compared."""

    parts: tuple[str, ...]  # the prompt, and then each reply
    rest: tuple[object, ...]  # what must be equal: the images, the roles, a classifier's label and the replies' numbers


def texts_of(rows: Sequence[Sequence[Example]], tokenizer: "PreTrainedTokenizerBase") -> list[RowText]:
    tokens = [_tokens_of_parts(row) for row in rows]
    decoded = iter(tokenizer.batch_decode([part for parts in tokens for part in parts], skip_special_tokens=True))
    texts = []
    for row, parts in zip(rows, tokens, strict=True):
        first = row[0]
        answers = tuple(first.references or ()) if first.task else ()
        prompt, *replies = (next(decoded) for _ in parts)
        numbers = [_NUMBER.findall(reply) for reply in replies]
        rest = (first.image_digest, first.role, first.label_content(), answers, numbers)
        texts.append(RowText((prompt, *replies), rest))
    return texts


def _tokens_of_parts(row: Sequence[Example]) -> list[list[int]]:
    if row[0].role == Role.CHOSEN:  # a reward model's examples don't mark their replies
        chosen, rejected = (np.concatenate(reply[-1].read_and_learned()) for reply in by_reply(row))
        shared = common_prefix_length(chosen, rejected)
        return [part.tolist() for part in (chosen[:shared], chosen[shared:], rejected[shared:])]
    prompt, _ = row[-1].read_and_learned()
    if row[0].task:  # its one target is a placeholder
        return [prompt.tolist()]
    return [prompt.tolist(), np.concatenate([example.read_and_learned()[1] for example in row]).tolist()]


def _normalised(text: str) -> str:
    return _NOT_A_WORD.sub(" ", text.casefold()).strip()


def _shingles(text: str) -> Shingles:
    """Returns a hash of each run of characters. Letter case, spacing and punctuation make no difference."""
    padded = f" {_normalised(text)} ".ljust(_SHINGLE)
    characters = np.frombuffer(padded.encode("utf-32-le", "surrogatepass"), "<u4").astype(np.uint64)
    count = len(characters) - _SHINGLE + 1
    hashes = np.zeros(count, np.uint64)
    for offset in range(_SHINGLE):
        hashes = (hashes + characters[offset : offset + count]) * np.uint64(0x9E3779B97F4A7C15)
    return hashes


def _slots_of(shingles: Shingles) -> NDArray[np.uint64]:
    return shingles >> np.uint64(64 - _TABLE_BITS)


@dataclass(frozen=True)
class Similarity:
    """Compares rows by the shingles that are not boilerplate."""

    is_common: NDArray[np.bool_]  # by `_slots_of`

    @classmethod
    def fitted_to(cls, sample: Iterable[RowText]) -> "Similarity":
        counts = np.zeros(1 << _TABLE_BITS, np.int32)
        rows = 0
        for row in sample:
            counts[_slots_of(np.concatenate([_shingles(part) for part in row.parts]))] += 1  # once for each row
            rows += 1
        of_a_small_set = min(8, max(2, rows // 2))
        return cls(counts > max(_COMMON_SHARE * rows, of_a_small_set))

    def signatures(self, rows: Sequence[RowText]) -> Signatures:
        from rensa import RMinHash

        sets = [self._whole(row) for row in rows]
        offsets = np.cumsum([0, *map(len, sets)], dtype=np.uint64)
        minima = RMinHash.digest_matrix_from_flat_token_hashes(np.concatenate(sets), offsets, SLOTS, 0).to_rows()
        return np.array(minima, np.uint32).astype(np.uint8)

    def are_near(self, first: RowText, second: RowText) -> bool:
        if first.rest != second.rest or len(first.parts) != len(second.parts):
            return False
        return all(self._are_similar(*texts) for texts in zip(first.parts, second.parts, strict=True))

    def _are_similar(self, first: str, second: str) -> bool:
        if _normalised(first) == _normalised(second):
            return True
        ours, theirs = (set(self._own(text).tolist()) for text in (first, second))
        return bool(ours) and len(ours & theirs) >= SIMILARITY * len(ours | theirs)

    def _own(self, text: str) -> Shingles:
        shingles = _shingles(text)
        return shingles[~self.is_common[_slots_of(shingles)]]

    def _whole(self, row: RowText) -> Shingles:
        """Returns a row's own shingles. A row of only boilerplate has one, for all of its text."""
        whole = np.concatenate([_shingles(part) for part in row.parts])
        own = whole[~self.is_common[_slots_of(whole)]]
        return own if len(own) else whole.sum(keepdims=True)


def candidates(signatures: Signatures, first_row: int = 0) -> Iterator[tuple[RowIndices, RowIndices]]:
    """Yields rows from `first_row` on, each with an earlier row that is probably similar. A pair may recur.

    Of the rows that agree in a band, each is paired with the first and with the one before it, so the work is linear.
    """
    band = np.zeros((len(signatures), 8), np.uint8)
    keys = band.view(np.uint64)[:, 0]
    for start in range(0, SLOTS - _BAND + 1, _BAND):
        band[:, :_BAND] = signatures[:, start : start + _BAND]
        order = np.argsort(keys, kind="stable")
        in_order = keys[order]
        later = np.flatnonzero((in_order[1:] == in_order[:-1]) & (order[1:] >= first_row)) + 1
        for earlier in (np.searchsorted(in_order, in_order[later]), later - 1):
            yield _likely(signatures, order[later], order[earlier])


def _likely(signatures: Signatures, rows: RowIndices, others: RowIndices) -> tuple[RowIndices, RowIndices]:
    is_likely = np.zeros(len(rows), bool)
    for start in range(0, len(rows), _PAIRS_AT_ONCE):
        part = slice(start, start + _PAIRS_AT_ONCE)
        agreement = np.count_nonzero(signatures[rows[part]] == signatures[others[part]], axis=1)
        is_likely[part] = agreement >= _LEAST_AGREEMENT * SLOTS
    return rows[is_likely], others[is_likely]
