"""What a run does on CUDA, acted out on the CPU: its choice of kernels, and a flash attention written out in full."""

from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import Any
from unittest.mock import patch

import torch

from raytrain_app.backends.fsdp import starting
from raytrain_app.model.packed.attention import buckets
from raytrain_app.model.packed.attention.spans import Kernels
from raytrain_app.parallel.compat import HAS_VARLEN_ATTENTION

KERNELS = Kernels(flash=HAS_VARLEN_ATTENTION, bucketed=True, flash_sinks=HAS_VARLEN_ATTENTION)


def dense(q, k, v, allowed, scale, cap=None, bias=0, sinks=None, with_log_sum=False):
    k, v = (tensor.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for tensor in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) * scale
    scores = ((cap * torch.tanh(scores / cap) if cap else scores) + bias).masked_fill(~allowed, -torch.inf)
    log_sum = scores.logsumexp(-1) if sinks is None else scores.logsumexp(-1).logaddexp(sinks[:, None])
    output = torch.einsum("hqk,khd->qhd", (scores - log_sum[..., None]).exp(), v)
    return (output, log_sum) if with_log_sum else output


def dense_varlen(q, k, v, cu_q, cu_k, max_q, max_k, *, scale, window_size, with_log_sum=False):
    """Flash attention's contract: windows are (left, right) around the diagonal that ends at the last key."""
    assert cu_q.dtype == cu_k.dtype == torch.int32 and (cu_q[-1], cu_k[-1]) == (len(q), len(k))
    assert max_q >= cu_q.diff().max() and max_k >= cu_k.diff().max()
    left, right = (side if side >= 0 else len(k) for side in window_size)
    allowed = torch.zeros(len(q), len(k), dtype=torch.bool)
    for (q0, q1), (k0, k1) in zip(pairwise(cu_q.tolist()), pairwise(cu_k.tolist()), strict=True):
        shift = (k1 - k0) - (q1 - q0)
        allowed[q0:q1, k0:k1] = torch.ones(q1 - q0, k1 - k0).tril(shift + right).triu(shift - left).bool()
    output, log_sum = dense(q.float(), k.float(), v.float(), allowed, scale, with_log_sum=True)
    output = output.to(q.dtype).contiguous()
    return (output, log_sum.detach().contiguous()) if with_log_sum else output


@contextmanager
def flash_on_cpu():
    """CPU kernels for the two operators under torch's own `varlen_attn`. Yields a list of the calls' lengths."""

    def attention(sizes, scale, window_size_left, window_size_right, **_):
        window = (window_size_left, window_size_right)
        return lambda q, k, v, **more: dense_varlen(q, k, v, *sizes, scale=scale, window_size=window, **more)

    def forward(q, k, v, cu_q, cu_k, max_q, max_k, *_, **options):
        calls.append(len(q))
        output, log_sum = attention((cu_q, cu_k, max_q, max_k), **options)(q, k, v, with_log_sum=True)
        return output, log_sum, *(torch.empty(0) for _ in range(3))

    def backward(upstream, q, k, v, output, lse, cu_q, cu_k, max_q, max_k, *_, **options):
        gradients = torch.func.vjp(attention((cu_q, cu_k, max_q, max_k), **options), q, k, v)[1](upstream)
        return tuple(gradient.detach().contiguous() for gradient in gradients)

    calls = []
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", forward, "CPU")
        library.impl("_flash_attention_backward", backward, "CPU")
        yield calls


@contextmanager
def cuda_branch():
    with (
        patch.object(starting, "_trusted_kernels", lambda *_: KERNELS),
        patch.object(buckets, "CPU_SCORES", buckets.GPU_SCORES),
        flash_on_cpu() as calls,
    ):
        yield calls


@dataclass
class OnCudaBranch:
    """Wraps a task for the ranks."""

    task: Any

    def __call__(self, *args):
        with cuda_branch():
            return self.task(*args)
