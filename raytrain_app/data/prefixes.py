"""Prefix sharing: packs a decoder's examples so that a common prefix is computed once.

A token's hidden state depends only on the tokens before it, so later examples can attend to the first example's prefix.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from raytrain_app.data.examples import IGNORED, Example, Tokens


@dataclass(frozen=True)
class Suffix:
    """The positions that are computed for an example. Earlier positions are shared with the previous example."""

    example: Example
    positions: range

    @property
    def shared(self) -> int:
        return self.positions.start

    @property
    def targets(self) -> int:
        """Returns the number of targets that are predicted from the suffix's own positions."""
        return self.example.targets - int(np.count_nonzero(self.example.labels[1 : self.shared + 1] != IGNORED))


def unshared_suffixes(examples: Sequence[Example], share: bool) -> list[Suffix]:
    """Returns each example's suffix. Sorting by tokens puts an example next to its longest common prefix."""
    if not share:
        return [Suffix(example, range(len(example.input_ids))) for example in examples]
    rows = sorted(((_needed_tokens(example), example) for example in examples), key=lambda pair: pair[0].tobytes())
    shared = [0, *(common_prefix_length(left, right) for (left, _), (right, _) in pairwise(rows))]
    return [Suffix(example, range(start, len(row))) for (row, example), start in zip(rows, shared, strict=False)]


def places(suffixes: Sequence[Suffix]) -> list[tuple[range, ...]]:
    """Returns each example's ranges in the packed sequence: those of its shared prefix, then its own suffix."""
    found: list[tuple[range, ...]] = []
    end = 0
    for suffix in suffixes:
        prefix, missing = [], suffix.shared
        for earlier in found[-1] if found else ():
            if part := earlier[:missing]:
                prefix.append(part)
                missing -= len(part)
        found.append((*prefix, range(end, end + len(suffix.positions))))
        end += len(suffix.positions)
    return found


def _needed_tokens(example: Example) -> Tokens:
    """Returns the tokens before the example's last target. The loss does not depend on the rest."""
    return example.input_ids[: np.flatnonzero(example.labels != IGNORED).max(initial=1)]


def common_prefix_length(left: Tokens, right: Tokens) -> int:
    length = min(len(left), len(right))
    return int(np.flatnonzero(left[:length] != right[:length]).min(initial=length))
