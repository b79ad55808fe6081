"""Prefix sharing: packs a decoder's examples so that a common prefix is computed once.

A token's hidden state depends only on the tokens before it, so later examples can attend to the first example's prefix.

After sorting, an example's longest common prefix is with its neighbour, so no trie is needed.

The same tokens stand for different images, so an example shares either all of its images or no prefix at all.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from raytrain_app.data.examples import IGNORED, Example, Role, Tokens


@dataclass(frozen=True)
class Suffix:
    """The positions that are computed for an example. Earlier positions are shared with the previous example."""

    example: Example
    positions: range
    index: int  # of the example, in the order that the examples were given

    @property
    def shared(self) -> int:
        return self.positions.start

    @property
    def targets(self) -> int:
        """Returns the number of targets that are predicted from the suffix's own positions."""
        return self.example.targets - int(np.count_nonzero(self.example.labels[1 : self.shared + 1] != IGNORED))


def unshared_suffixes(examples: Sequence[Example], share: bool, keep_tails: bool = False) -> list[Suffix]:
    """Returns each example's suffix. Sorting by tokens puts an example next to its longest common prefix.

    Sharing also leaves out the tail of an example, from which no target is predicted, unless `keep_tails`.
    """
    if not share:
        return [Suffix(example, range(len(example.input_ids)), index) for index, example in enumerate(examples)]
    # A tail may hold image tokens, and the model needs a token for each of an image's features.
    rows = [example.input_ids if keep_tails or example.images else example.needed_tokens for example in examples]
    order = sorted(range(len(rows)), key=lambda index: (examples[index].image_digest, rows[index].tobytes()))
    shared = [0]
    for left, right in pairwise(order):
        length = common_prefix_length(rows[left], rows[right])
        shared.append(length if _may_share(examples[left], examples[right], length) else 0)
    return [Suffix(examples[at], range(start, len(rows[at])), at) for at, start in zip(order, shared, strict=False)]


def _may_share(earlier: Example, example: Example, length: int) -> bool:
    """Tells whether the examples have the same images, if any, and `length` tokens cover the prompt that holds them."""
    if earlier.image_digest != example.image_digest:
        return False
    return not example.images or 0 < example.reply_start <= length


def places(suffixes: Sequence[Suffix]) -> list[tuple[range, ...]]:
    """Returns each example's ranges in the packed sequence: those of its shared prefix, then its own suffix."""
    found: list[tuple[range, ...]] = []
    end = 0
    for suffix in suffixes:
        prefix = []
        missing = suffix.shared
        previous = found[-1] if found else ()
        for earlier in previous:
            part = earlier[:missing]
            if part:
                prefix.append(part)
                missing -= len(part)
        found.append((*prefix, range(end, end + len(suffix.positions))))
        end += len(suffix.positions)
    return found


def shared_sources(examples: Sequence[Example]) -> list[int]:
    """Returns, for each example of an encoder-decoder, the index of the example whose source it can read.

    Each example reads its own source, except that a rejected or a sampled reply shares that of the reply before it.
    """
    sources = list(range(len(examples)))
    for index, (earlier, example) in enumerate(pairwise(examples), 1):
        may_share = example.role == Role.REJECTED or example.sampled
        if may_share and np.array_equal(earlier.input_ids, example.input_ids):
            sources[index] = sources[index - 1]
    return sources


def common_prefix_length(left: Tokens, right: Tokens) -> int:
    length = min(len(left), len(right))
    return int(np.flatnonzero(left[:length] != right[:length]).min(initial=length))
