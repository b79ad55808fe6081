"""All spans in one call of CUDA's variable-length flash attention.

The gradient of a sink comes from a second call, since the kernel's log-sum-exp has no gradient, and its backward
operator is private.
"""

from functools import partial

import torch

from raytrain_app.model.packed.attention.spans import Scoring, Spans
from raytrain_app.parallel.compat import varlen_attention
from raytrain_app.parallel.exchange import repeat_rows


def serves(query: torch.Tensor, value: torch.Tensor, spans: Spans, scoring: Scoring) -> bool:
    assert spans.offsets is not None
    head_dim = query.shape[-1]
    if scoring.sinks is not None and not spans.kernels.flash_sinks:
        return False
    # Flash attention centres a window as if a span's last query were at its last key, which a slice's need not be.
    if scoring.window and not spans.causal and spans.offsets.key_index is not None:
        return False
    plain = scoring.cap is None and scoring.bias is None and not scoring.dropout
    return plain and query.dtype.itemsize == 2 and head_dim == value.shape[-1] and fits(head_dim)


def fits(head_dim: int) -> bool:
    return head_dim <= 256 and head_dim % 8 == 0


def attend(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, spans: Spans, scoring: Scoring) -> torch.Tensor:
    """Computes attention for all spans at once. The shapes are those of `portable.attend`."""
    offsets = spans.offsets
    assert offsets is not None
    if offsets.key_index is not None:
        key = repeat_rows(key, offsets.key_index)
        value = repeat_rows(value, offsets.key_index)
    query, key, value = query.contiguous(), key.contiguous(), value.contiguous()
    bounds = (offsets.queries, offsets.keys, offsets.most_queries, offsets.most_keys)
    reach = scoring.window - 1 if scoring.window else -1
    flash = partial(varlen_attention, scale=scoring.scale, window_size=(reach, 0 if spans.causal else reach))
    if scoring.sinks is None:
        return flash(query, key, value, *bounds)
    output, log_sum = flash(query, key, value, *bounds, with_log_sum=True)
    log_sum = log_sum.detach().T  # [slice tokens, heads]: the log-sum-exp of each query's scores
    if torch.is_grad_enabled():
        # The kernel gives that sum no gradient. The mean score under the attention weights has the same gradient.
        mean_key = flash(query.detach(), key.detach(), key, *bounds)
        mean_score = (query.float() * mean_key).sum(-1) * scoring.scale
        log_sum = log_sum + (mean_score - mean_score.detach())
    left_by_sink = torch.sigmoid(log_sum - scoring.sinks)
    return (output * left_by_sink.unsqueeze(-1)).to(output.dtype)
