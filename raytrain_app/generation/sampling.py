"""Chooses tokens so that a reply is the same in any batch, on any worker."""

import math
from collections.abc import Iterable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from raytrain_app.errors import RunError
from raytrain_app.model.loss.distribution import Decoding

_BUCKET = 256  # tokens; a draw first finds its bucket, so that no whole vocabulary is summed in float64


class RandomStream:
    """One reply's random numbers, one for each token."""

    def __init__(self, key: tuple[int, ...]) -> None:
        self._generator = np.random.default_rng(list(key))

    def draws(self, count: int) -> np.ndarray:
        """Returns numbers above 0, up to 1."""
        return 1 - self._generator.random(count)


def choose_tokens(logits: Tensor, decoding: Decoding, draws: Tensor) -> tuple[Tensor, Tensor]:
    """Returns each row's token and its log-probability. logits: fp32 [rows, vocabulary]; draws: float64 [rows].

    The logits are overwritten.
    """
    if not decoding.temperature:
        highest, tokens = logits.max(-1)
        return tokens, -logits.sub_(highest[:, None]).exp_().sum(-1).log()
    for token in decoding.suppressed:  # before the shift, or a likely one would make all others underflow
        logits[:, token] = -torch.inf
    scores = logits.sub_(logits.amax(-1, keepdim=True))
    if decoding.temperature != 1:
        scores /= max(decoding.temperature, torch.finfo(scores.dtype).tiny)
    weights = decoding.restricted(scores).exp_()
    if weights.shape[1] % _BUCKET:
        weights = F.pad(weights, (0, -weights.shape[1] % _BUCKET))
    buckets = weights.unflatten(1, (-1, _BUCKET))
    rows = torch.arange(len(weights), device=weights.device)
    bucket, within, total = _draw(buckets.sum(-1), draws)
    offset, _, _ = _draw(buckets[rows, bucket], within)
    tokens = bucket * _BUCKET + offset
    return tokens.clamp_(max=logits.shape[1] - 1), (weights[rows, tokens] / total).log().float()


def _draw(weights: Tensor, draws: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the item that each draw falls in, where in that item it falls, and the sum of the weights."""
    ends = weights.double().cumsum(-1)
    total = ends[:, -1]
    points = (draws * total)[:, None]
    items = torch.searchsorted(ends, points).clamp_(max=ends.shape[1] - 1)  # NaN would fall past the end
    sizes = weights.gather(1, items)
    within = 1 - (ends.gather(1, items) - points) / sizes
    return items[:, 0], within[:, 0].clamp_(1e-30, 1), total


def refuse_nan(log_probabilities: Iterable[float]) -> None:
    if any(map(math.isnan, log_probabilities)):
        raise RunError(
            "The model's logits are not finite, so it can't reply. If it computes in fp16, set train.precision to bf16 "
            "or fp32; otherwise its weights have diverged."
        )
