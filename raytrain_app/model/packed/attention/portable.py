"""The kernel that runs anywhere: SDPA for each span, or explicit scores where SDPA won't do."""

from collections.abc import Callable
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.bias import CausalBias, causal_lower_right
from torch.utils.checkpoint import checkpoint

from raytrain_app.model.packed.attention.spans import Scoring, Span, Spans, is_hidden, keys_seen, softmax
from raytrain_app.model.transforms.fast_layers import dropout

QUERY_BLOCK = 512
KEYS_WORTH_RECOMPUTING = 256  # below this, scores take less memory than the rest of a block


def attend(query: Tensor, key: Tensor, value: Tensor, spans: Spans, scoring: Scoring) -> Tensor:
    """Attends [slice tokens, heads, head_dim] to [pack tokens, key heads, head_dim]. Returns the query's shape."""
    keys_of, values_of = _reader(key, spans), _reader(value, spans)
    queries = query.split([len(span.positions) for span in spans.members])
    outputs = [
        output
        for span, q in zip(spans.members, queries, strict=True)
        for output in _attend_span(q, keys_of(span), values_of(span), span, spans, scoring)
    ]
    return _joined(outputs)


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def _part(rows: Tensor, start: int, stop: int) -> Tensor:
    """Returns `rows[start:stop]`. A full slice is skipped, since even its gradient would be zeroed and copied."""
    return rows if start == 0 and stop >= len(rows) else rows[start:stop]


def _reader(pack: Tensor, spans: Spans) -> Callable[[Span], Tensor]:
    """Returns a reader of a span's rows. It splits the pack once, as each slice would cost a pack-sized gradient."""
    starts = sorted({0, *(keys.start for span in spans.members for keys in span.keys)})
    sizes = [stop - start for start, stop in pairwise([*starts, len(pack)])]
    segments = dict(zip(starts, pack.split(sizes), strict=True))
    return lambda span: _joined([_part(segments[keys.start], 0, len(keys)) for keys in span.keys])


def _attend_span(q: Tensor, k: Tensor, v: Tensor, span: Span, spans: Spans, scoring: Scoring) -> list[Tensor]:
    window = scoring.window if scoring.window and scoring.window < len(k) else None
    # With dropout on the CPU, SDPA would keep every score for the backward pass.
    changes_scores = any(each is not None for each in (scoring.cap, scoring.bias, scoring.sinks))
    explicit = changes_scores or (scoring.dropout > 0 and q.is_cpu)
    if not explicit and window is None:
        return [_sdpa(q, k, v, span.positions.start, spans, scoring, None)]
    outputs = []
    blocks = q.split(QUERY_BLOCK) if len(q) > QUERY_BLOCK else [q]
    for index, block in enumerate(blocks):
        first = span.positions[index * QUERY_BLOCK]
        seen = keys_seen(range(first, first + len(block)), len(k), spans.causal, window)
        inputs = (block, _part(k, seen.start, seen.stop), _part(v, seen.start, seen.stop), first - seen.start)
        if not explicit:
            outputs.append(_sdpa(*inputs, spans, scoring, window))
        elif len(k) > KEYS_WORTH_RECOMPUTING and torch.is_grad_enabled():
            outputs.append(checkpoint(_explicit, *inputs, spans.causal, scoring, use_reentrant=False))
        else:
            outputs.append(_explicit(*inputs, spans.causal, scoring))
    return outputs


def _offsets(queries: int, keys: int, lead: int, device: torch.device) -> Tensor:
    """Returns key position - query position as [queries, keys]. The first query is at the position of key `lead`."""
    return torch.arange(keys, device=device) - torch.arange(lead, lead + queries, device=device)[:, None]


def _lower_right(queries: int, keys: int) -> CausalBias:
    """Returns `causal_lower_right(queries, keys)`, without the 8 unused bytes of host memory it reserves per score."""
    mask = causal_lower_right(0, 0)
    mask.seq_len_q, mask.seq_len_kv = queries, keys
    return mask


def _sdpa(q: Tensor, k: Tensor, v: Tensor, lead: int, spans: Spans, scoring: Scoring, window: int | None) -> Tensor:
    # On the CPU, `is_causal` skips half of a long square and a mask skips nothing, so a few queries are padded.
    missing = len(k) - len(q)
    if spans.causal and q.is_cpu and not window and len(q) > QUERY_BLOCK and 0 < 4 * missing <= len(q):
        return _sdpa(F.pad(q, (0, 0, 0, 0, missing, 0)), k, v, 0, spans, scoring, None)[missing:]
    mask = None
    if window or (spans.causal and missing):  # `is_causal` aligns at the start, spans at the end
        shape = (len(q), len(k), lead, window, q.dtype)
        if shape not in spans.cache and q.is_cuda and not window:
            spans.cache[shape] = _lower_right(len(q), len(k))
        elif shape not in spans.cache:
            hidden = is_hidden(_offsets(len(q), len(k), lead, q.device), spans.causal, window)
            spans.cache[shape] = q.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)
        mask = spans.cache[shape]
    if q.is_cuda and k.shape[1] != q.shape[1]:  # CUDA's memory-efficient kernel has no grouped heads
        k, v = (tensor.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for tensor in (k, v))
    q, k, v = (tensor.transpose(0, 1).unsqueeze(0) for tensor in (q, k, v))  # [1, heads, tokens, head_dim]
    is_causal = spans.causal and mask is None
    is_gqa = k.shape[1] != q.shape[1]
    output = F.scaled_dot_product_attention(
        q, k, v, attn_mask=mask, dropout_p=scoring.dropout, is_causal=is_causal, scale=scoring.scale, enable_gqa=is_gqa
    )
    return output.squeeze(0).transpose(0, 1)


def _explicit(q: Tensor, k: Tensor, v: Tensor, lead: int, causal: bool, scoring: Scoring) -> Tensor:
    queries, heads, _ = q.shape
    keys, key_heads, _ = k.shape
    grouped = q.transpose(0, 1).reshape(key_heads, -1, q.shape[-1])
    scores = torch.bmm(grouped, k.permute(1, 2, 0)).view(heads, queries, keys).float()
    if scoring.scale != 1:
        scores = scores * scoring.scale
    if scoring.cap is not None:
        scores = torch.tanh(scores / scoring.cap) * scoring.cap
    offsets = _offsets(queries, keys, lead, q.device)
    if scoring.bias is not None:
        reach = len(scoring.bias) // 2
        scores = scores + F.embedding(offsets.clamp(-reach, reach) + reach, scoring.bias).permute(2, 0, 1)
    if causal or scoring.window:
        scores = scores.masked_fill(is_hidden(offsets, causal, scoring.window), -torch.inf)
    weights = dropout(softmax(scores, scoring.sinks).to(v.dtype), scoring.dropout)
    output = torch.bmm(weights.reshape(key_heads, -1, keys), v.transpose(0, 1))
    return output.view(heads, queries, -1).transpose(0, 1)
