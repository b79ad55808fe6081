"""The kernels against attention written out in full."""

from itertools import pairwise

import numpy as np
import pytest
import torch

from raytrain_app.data.examples import Example
from raytrain_app.model.attention import fused, portable
from raytrain_app.model.attention.spans import Scoring, Spans
from raytrain_app.model.micro_batch import Collator
from raytrain_app.model.scorer import Scorer
from raytrain_app.parallel.context import Peers
from raytrain_app.parallel.slices import Slices
from tests.support import reference

CPU = torch.device("cpu")
LENGTHS = [37, 1, 12, 3]


def dense(q, k, v, allowed, scale, cap=None, bias=0):
    k, v = (tensor.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for tensor in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) * scale
    scores = (cap * torch.tanh(scores / cap) if cap else scores) + bias
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(~allowed, -torch.inf).softmax(-1), v)


def dense_varlen(q, k, v, cu_q, cu_k, max_q, max_k, *, scale, window_size, enable_gqa):
    """Flash attention's contract: windows are (left, right) around the diagonal that ends at the last key."""
    assert cu_q.dtype == cu_k.dtype == torch.int32 and (cu_q[-1], cu_k[-1]) == (len(q), len(k))
    assert (max_q, max_k) == (cu_q.diff().max(), cu_k.diff().max()) and enable_gqa == (q.shape[1] != k.shape[1])
    left, right = (side if side >= 0 else len(k) for side in window_size)
    allowed = torch.zeros(len(q), len(k), dtype=torch.bool)
    for (q0, q1), (k0, k1) in zip(pairwise(cu_q.tolist()), pairwise(cu_k.tolist()), strict=True):
        shift = (k1 - k0) - (q1 - q0)
        allowed[q0:q1, k0:k1] = torch.ones(q1 - q0, k1 - k0).tril(shift + right).triu(shift - left).bool()
    return dense(q.float(), k.float(), v.float(), allowed, scale).to(q.dtype)


def assert_kernel_is_right(attend, peers, causal, window=None, cap=None, biased=False):
    torch.manual_seed(0)
    total = sum(LENGTHS)
    q, k, v, table = (
        torch.randn(s, requires_grad=True) for s in [(total, 6, 8), (total, 2, 8), (total, 2, 8), (11, 6)]
    )
    example = torch.repeat_interleave(torch.tensor(LENGTHS))
    offset = torch.arange(total) - torch.arange(total)[:, None]
    allowed = (example == example[:, None]) & (offset <= (0 if causal else total)) & (offset > -(window or total))
    bias = table[offset.clamp(-5, 5) + 5].permute(2, 0, 1) if biased else 0
    expected = dense(q, k, v, allowed, 0.4, cap, bias)

    slices, actual = Slices.of(LENGTHS, peers), torch.zeros_like(expected)
    for peer in range(peers):
        held = torch.from_numpy(slices.indices([peer]))
        spans = Spans(slices, slices, causal, Peers(peers, (peer,)), CPU)
        output = attend(q[held], k, v, spans, Scoring(0.4, 0.0, window, cap, table if biased else None))
        actual = actual.index_add(0, held[held >= 0], output[held >= 0])
    upstream = torch.randn_like(expected)
    ours, theirs = (
        (output, *torch.autograd.grad(output, (q, k, v, table), upstream, materialize_grads=True))
        for output in (actual, expected)
    )
    torch.testing.assert_close(ours, theirs, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("peers", [1, 2, 3])
@pytest.mark.parametrize("small_blocks", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"causal": True},
        {"causal": False},
        {"causal": True, "window": 4},
        {"causal": True, "window": 1},
        {"causal": True, "window": 7, "cap": 0.8},
        {"causal": True, "biased": True},
        {"causal": False, "biased": True},
    ],
    ids=str,
)
def test_the_portable_kernel(monkeypatch, peers, small_blocks, options):
    if small_blocks:
        monkeypatch.setattr(portable, "QUERY_BLOCK", 5)
        monkeypatch.setattr(portable, "KEYS_WORTH_RECOMPUTING", 2)
    assert_kernel_is_right(portable.attend, peers, **options)


@pytest.mark.parametrize("peers", [1, 2, 3])
@pytest.mark.parametrize("options", [{"causal": True}, {"causal": False}, {"causal": True, "window": 4}], ids=str)
def test_the_fused_kernels_index_arithmetic(peers, options):
    assert_kernel_is_right(lambda *inputs: fused.attend(*inputs, kernel=dense_varlen), peers, **options)


@pytest.mark.parametrize("attend", [portable.attend, lambda *inputs: fused.attend(*inputs, kernel=dense_varlen)])
@pytest.mark.parametrize("own", [3, 600])
def test_a_span_may_attend_to_several_ranges(attend, own):
    slices = Slices.of([6, own], 1)
    spans = Spans(slices, slices, True, Peers(), CPU, prefixes=[(), (range(4),)])
    q, k, v = torch.randn(3, 6 + own, 2, 8)
    allowed = torch.ones(6 + own, 6 + own).tril().bool()
    allowed[6:, 4:6] = False
    torch.testing.assert_close(attend(q, k, v, spans, Scoring(0.4)), dense(q, k, v, allowed, 0.4))


def test_the_start_up_check_passes_a_right_kernel_and_names_what_is_wrong_with_others():
    def window_off_by_one(*inputs, window_size, **options):
        left, right = window_size
        return dense_varlen(*inputs, window_size=(left + (left > 0), right), **options)

    def no_key_gradient(q, k, *inputs, **options):
        return dense_varlen(q, k.detach() + 0 * k, *inputs, **options)

    assert fused.fault(CPU, torch.bfloat16, 64, dense_varlen) is None
    assert "output differs" in fused.fault(CPU, torch.bfloat16, 64, window_off_by_one)
    assert "key gradient differs" in fused.fault(CPU, torch.bfloat16, 64, no_key_gradient)
    assert "flash_attention" in fused.fault(CPU, torch.bfloat16, 64)  # torch's own has no CPU kernel


def test_explicit_scores_are_not_kept_for_the_backward_pass():
    slices, kept = Slices.of([2000], 1), set()
    q, k, v = (torch.randn(2000, 2, 8, requires_grad=True) for _ in range(3))
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.add(t.numel()) or t, lambda t: t):
        portable.attend(q, k, v, Spans(slices, slices, True, Peers(), CPU), Scoring(0.4, dropout=0.1))
    assert max(kept) <= q.numel()


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_packed_rows_do_not_see_each_other_and_no_target_crosses_the_join(tiny, family):
    scorer = Scorer(reference.load(tiny(family)), packed=True)
    a, changed, b = (Example(*[np.array(ids, np.int32)] * 2) for ids in ([5, 6, 7], [9, 9, 8], [10, 11, 12, 13]))
    batches = [Collator(scorer.model.config, CPU)([first, b]) for first in (a, changed)]
    one, other = (scorer.model.lm_head(scorer.hidden_states(batch)) for batch in batches)
    assert torch.equal(one[3:], other[3:]) and not torch.equal(one[:3], other[:3])
    assert batches[0].scored.tolist() == [0, 1, 3, 4, 5] and batches[0].targets.tolist() == [6, 7, 11, 12, 13]
    plain = reference.load(tiny(family))(torch.tensor([[10, 11, 12, 13]])).logits[0]
    torch.testing.assert_close(one[3:], plain)


def test_t5s_decoder_gets_the_start_token_then_all_targets_but_the_last(tiny):
    pack = [Example(np.array([5, 6], np.int32), np.array(labels, np.int32), True) for labels in ([7, 8, 2], [9, 2])]
    batch = Collator(reference.load(tiny("t5")).config, CPU)(pack)
    assert batch.inputs["decoder_input_ids"].tolist() == [[0, 7, 8, 0, 9]]
    assert batch.scored.tolist() == [0, 1, 2, 3, 4] and batch.targets.tolist() == [7, 8, 2, 9, 2]
