"""A pack's spans, padded into a few rectangular batches."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

from raytrain_app.model.packed.attention.spans import Spans, is_hidden, keys_seen
from raytrain_app.parallel.transfer import to_device

QUERY_BLOCK = 512
# A GPU computes this many scores in about the time that it takes to launch a bucket's kernels, so padding up to it is
# cheaper than another bucket. On a CPU, launching costs little.
GPU_SCORES = 1 << 26
CPU_SCORES = 1 << 22
# Added to a score that must not count. It is finite, so that a padding query gives no NaN, and twice it fits fp16.
HIDDEN = -30_000.0

_KEY_ALIGNMENT = 8  # CUDA's memory-efficient kernel would copy a mask of any other width
_SCORES_PER_KEY_COPY = 64  # copying a key and its value takes about as much memory as this many of its scores


@dataclass(frozen=True)
class Bucket:
    """Each row is a block of one span's queries, and the keys that they see.

    Queries run backwards, and keys are padded in front so that all rows line up. The distance from query i to key j
    then depends only on i + j, so masks and position biases are one vector for the whole bucket.
    """

    queries: torch.Tensor  # [rows, queries]: indices in the slice; padding points just past its end
    keys: torch.Tensor  # [rows, keys]: indices in the pack
    padding: torch.Tensor  # [rows, 1, 1, keys]: HIDDEN for padding, else 0
    distances: torch.Tensor  # [queries + keys - 1]: key position - query position, by i + j
    mask: torch.Tensor | None  # [1, queries + keys - 1]: HIDDEN for a distance that a query can't see, else 0


@dataclass(frozen=True)
class _QueryBlock:
    queries: range  # in the slice
    keys: np.ndarray  # in the pack
    lead: int  # the first query's position minus the first key's


def buckets_of(spans: Spans, query: torch.Tensor, window: int | None) -> tuple[list[Bucket], torch.Tensor]:
    """Returns the buckets, and each query's index in their concatenated queries. query: [slice tokens, heads, dim]."""
    tokens, heads, _ = query.shape
    cache_key = (Bucket, window, heads, query.dtype)  # all layers with this window share the buckets
    if cache_key not in spans.cache:
        blocks = sorted(_blocks(spans, window), key=lambda block: -len(block.keys))
        most_scores = CPU_SCORES if query.is_cpu else GPU_SCORES
        groups = _grouped(blocks, most_scores // heads)
        made = [_bucket(group, spans.causal, window, query) for group in groups]
        query_indices = np.concatenate([indices.ravel() for _, indices in made])
        order = np.argsort(query_indices, kind="stable")[:tokens]
        spans.cache[cache_key] = [bucket for bucket, _ in made], to_device(order, query.device)
    return spans.cache[cache_key]


def _blocks(spans: Spans, window: int | None) -> Iterator[_QueryBlock]:
    offset = 0
    for span in spans.members:
        keys = span.key_index()
        for first in span.positions[::QUERY_BLOCK]:
            count = min(QUERY_BLOCK, span.positions.stop - first)
            seen = keys_seen(range(first, first + count), len(keys), spans.causal, window)
            yield _QueryBlock(range(offset, offset + count), keys[seen.start : seen.stop], first - seen.start)
            offset += count


def _grouped(blocks: list[_QueryBlock], most_scores_per_head: int) -> list[list[_QueryBlock]]:
    """Groups blocks into buckets. The blocks come with the most keys first, so a group's first sets its width."""
    groups: list[list[_QueryBlock]] = []
    height = 0
    for block in blocks:
        block_height = max(len(block.queries), _SCORES_PER_KEY_COPY)
        height = max(height, block_height)
        if not groups or (len(groups[-1]) + 1) * height * len(groups[-1][0].keys) > most_scores_per_head:
            groups.append([])
            height = block_height
        groups[-1].append(block)
    return groups


def _bucket(
    blocks: list[_QueryBlock], causal: bool, window: int | None, query: torch.Tensor
) -> tuple[Bucket, np.ndarray]:
    """Pads the blocks into a bucket. Returns the bucket, and a copy of its `queries` on the host."""
    height = max(len(block.queries) for block in blocks)
    # A row's queries are padded at their front, so all rows end on the same diagonal.
    last = max(block.lead + len(block.queries) for block in blocks) - 1
    shifts = [last + 1 - block.lead - len(block.queries) for block in blocks]
    width = max(shift + len(block.keys) for shift, block in zip(shifts, blocks, strict=True))
    width += -width % _KEY_ALIGNMENT

    queries = np.full((len(blocks), height), len(query))
    keys = np.zeros((len(blocks), width), np.int64)
    padding = np.full((len(blocks), width), HIDDEN, np.float32)
    for row, (block, shift) in enumerate(zip(blocks, shifts, strict=True)):
        queries[row, : len(block.queries)] = block.queries[::-1]
        keys[row, shift : shift + len(block.keys)] = block.keys
        padding[row, shift : shift + len(block.keys)] = 0

    distances = np.arange(height + width - 1) - last
    mask = HIDDEN * is_hidden(distances, causal, window)[None]
    device = query.device
    bucket = Bucket(
        to_device(queries, device),
        to_device(keys, device),
        to_device(padding[:, None, None], device, query.dtype),
        to_device(distances, device),
        to_device(mask, device, torch.float32) if causal or window else None,
    )
    return bucket, queries
