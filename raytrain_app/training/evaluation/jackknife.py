"""Paired confidence intervals for any metric, by the delete-a-group jackknife.

The rows are dealt into groups, and both models are scored without each group in turn. Unlike a formula for a mean, that
also suits BLEU, macro F1 and a loss per token. Unlike a bootstrap, it scores the replies only a few times.
"""

import math
from collections.abc import Sequence
from statistics import pvariance

import numpy as np
from numpy.typing import NDArray

Groups = NDArray[np.int8]

MOST_GROUPS = 20
# The 97.5% quantile of Student's t, for 1 to 19 degrees of freedom.
_T = (12.71, 4.3, 3.18, 2.78, 2.57, 2.45, 2.36, 2.31, 2.26, 2.23, 2.2, 2.18, 2.16, 2.14, 2.13, 2.12, 2.11, 2.1, 2.09)
_ALMOST_A_MEAN = 0.02


def dealt(keys: NDArray[np.uint64]) -> Groups:
    """Deals the items into groups in the order of their keys' first occurrence. Equal keys share a group."""
    _, firsts, distinct = np.unique(keys, return_index=True, return_inverse=True)
    turns = np.argsort(np.argsort(firsts))
    return (turns[distinct] % MOST_GROUPS).astype(np.int8)


def margin_of_error(differences: Sequence[float]) -> float | None:
    """Returns half the width of a 95% interval, given the difference without each group. None if there is none."""
    degrees = len(differences) - 1
    if degrees < 1 or not all(map(math.isfinite, differences)):
        return None
    return _T[degrees - 1] * math.sqrt(degrees * pvariance(differences))


def means_without_each(whole: float, means: Sequence[float], sizes: Sequence[int]) -> list[float] | None:
    """Returns a mean without each group in turn, given each group's own. None if the metric is no mean of its rows."""
    shares = np.array(sizes) / sum(sizes)
    if shares.max() == 1 or not math.isclose(shares @ means, whole, rel_tol=_ALMOST_A_MEAN, abs_tol=1e-9):
        return None
    return ((whole - shares * means) / (1 - shares)).tolist()
