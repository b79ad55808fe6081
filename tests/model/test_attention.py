"""The kernels against attention written out in full."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch

from raytrain_app.data.examples import Example
from raytrain_app.model.kinds import kind_of
from raytrain_app.model.kinds.encoder_decoder import EncoderDecoder
from raytrain_app.model.loss.chunked import LogitRule
from raytrain_app.model.loss.root import ModelWithLoss
from raytrain_app.model.packed.attention import bucketed, buckets, fused, portable, verification
from raytrain_app.model.packed.attention.spans import Kernels, Scoring, Spans
from raytrain_app.model.transforms.experts import fused_experts
from raytrain_app.parallel.context import ContextParallelGroup
from raytrain_app.parallel.slices import Slices
from tests.support import reference
from tests.support.cuda_branch import dense, dense_varlen, flash_on_cpu
from tests.support.jobs import example_of
from tests.support.models import HYBRIDS

CPU = torch.device("cpu")
LENGTHS = [37, 1, 12, 3]
ALL = Kernels(flash=True, bucketed=True, flash_sinks=True)


@pytest.fixture
def flash():
    with flash_on_cpu() as calls:
        yield
    assert calls


def assert_kernel_is_right(attend, peers, causal, window=None, cap=None, biased=False, has_sinks=False, chunk=None):
    torch.manual_seed(0)
    total = sum(LENGTHS)
    q, k, v, table = (
        torch.randn(s, requires_grad=True) for s in [(total, 6, 8), (total, 2, 8), (total, 2, 8), (11, 6)]
    )
    example = torch.repeat_interleave(torch.tensor(LENGTHS))
    offset = torch.arange(total) - torch.arange(total)[:, None]
    allowed = (example == example[:, None]) & (offset <= (0 if causal else total)) & (offset.abs() < (window or total))
    chunks = torch.cat([torch.arange(length) for length in LENGTHS]) // (chunk or total)
    allowed &= chunks == chunks[:, None]
    sinks = table[0] * 2 if has_sinks else None
    bias = table[offset.clamp(-5, 5) + 5].permute(2, 0, 1) if biased else 0
    expected = dense(q, k, v, allowed, 0.4, cap, bias, sinks)

    slices, actual = Slices.of(LENGTHS, peers), torch.zeros_like(expected)
    for peer in range(peers):
        held = torch.from_numpy(slices.indices([peer]))
        spans = Spans(slices, slices, causal, ContextParallelGroup(peers, (peer,)), CPU, ALL, chunk=chunk)
        scoring = Scoring(0.4, 0.0, window, cap, table if biased else None, table[0] * 2 if has_sinks else None)
        output = attend(q[held], k, v, spans.in_chunks if chunk else spans, scoring)
        actual = actual.index_add(0, held[held >= 0], output[held >= 0])
    upstream = torch.randn_like(expected)
    ours, theirs = (
        (output, *torch.autograd.grad(output, (q, k, v, table), upstream, materialize_grads=True))
        for output in (actual, expected)
    )
    torch.testing.assert_close(ours, theirs, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("peers", [1, 2, 3])
@pytest.mark.parametrize("kernel", [portable, bucketed], ids=["portable", "bucketed"])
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
        {"causal": False, "window": 4},
        {"causal": False, "window": 3, "cap": 0.8},
        {"causal": True, "window": 4, "has_sinks": True},
        {"causal": True, "chunk": 5},
    ],
    ids=str,
)
def test_the_portable_and_the_bucketed_kernel(monkeypatch, kernel, peers, small_blocks, options):
    if small_blocks:
        monkeypatch.setattr(portable, "QUERY_BLOCK", 5)
        monkeypatch.setattr(portable, "KEYS_WORTH_RECOMPUTING", 2)
        monkeypatch.setattr(buckets, "QUERY_BLOCK", 5)
        monkeypatch.setattr(buckets, "CPU_SCORES", 30_000)
    assert_kernel_is_right(kernel.attend, peers, **options)


@pytest.mark.parametrize("peers", [1, 2, 3])
@pytest.mark.parametrize(
    "options", [{"causal": False}, {}, {"window": 4}, {"window": 4, "has_sinks": True}, {"chunk": 5}], ids=str
)
def test_the_fused_kernels_index_arithmetic(flash, peers, options):
    assert_kernel_is_right(fused.attend, peers, **{"causal": True} | options)


def test_the_fused_kernel_takes_a_bidirectional_window_only_over_whole_examples(flash):
    assert_kernel_is_right(fused.attend, 1, causal=False, window=4)
    slices, query = Slices.of(LENGTHS, 2), torch.zeros(1, 2, 8, dtype=torch.bfloat16)
    assert not fused.serves(
        query, query, Spans(slices, slices, False, ContextParallelGroup(2), CPU, ALL), Scoring(1.0, window=4)
    )


@pytest.mark.parametrize("attend", [portable.attend, fused.attend, bucketed.attend])
@pytest.mark.parametrize("own", [3, 600])
def test_a_span_may_attend_to_several_ranges(attend, own):
    slices = Slices.of([6, own], 1)
    spans = Spans(slices, slices, True, ContextParallelGroup(), CPU, ALL, prefixes=[(), (range(4),)])
    q, k, v = torch.randn(3, 6 + own, 2, 8)
    allowed = torch.ones(6 + own, 6 + own).tril().bool()
    allowed[6:, 4:6] = False
    with flash_on_cpu():
        torch.testing.assert_close(attend(q, k, v, spans, Scoring(0.4)), dense(q, k, v, allowed, 0.4))


@pytest.mark.parametrize("attend", [fused.attend, bucketed.attend])
def test_the_gradients_of_a_prefix_that_1024_examples_share_are_summed_in_fp32(attend):
    slices = Slices.of([2] + [1] * 1024, 1)
    spans = Spans(slices, slices, True, ContextParallelGroup(), CPU, ALL, prefixes=[()] + [(range(2),)] * 1024)
    q, k, v = (torch.zeros(1026, 1, 8, dtype=torch.bfloat16, requires_grad=True) for _ in range(3))
    with flash_on_cpu():
        attend(q, k, v, spans, Scoring(1.0)).sum().backward()
    assert v.grad[0, 0, 0].item() == pytest.approx(1 + 1 / 2 + 1024 / 3, rel=0.01)  # every key gets the same weight


def test_bucketed_dropout_drops_its_rate_anew_in_each_call_and_follows_torchs_seed():
    def weights(seed):
        torch.manual_seed(seed)
        return [bucketed.attend(zeros, zeros, one_hot, spans, Scoring(1.0, dropout=0.25)) for _ in range(2)]

    slices, zeros, one_hot = Slices.of([200], 1), torch.zeros(200, 1, 200), torch.eye(200)[:, None]
    spans = Spans(slices, slices, False, ContextParallelGroup(), CPU, ALL)
    first, second = weights(0)
    assert first.unique().tolist() == pytest.approx([0, 1 / 150]) and torch.equal(first, weights(0)[0])
    for other in (second, weights(1)[0]):
        assert ((first == 0) & (other == 0)).float().mean() == pytest.approx(1 / 16, abs=0.005)


def test_a_lower_right_mask_reserves_no_memory():
    assert portable._lower_right(32 << 10, 256 << 10).untyped_storage().nbytes() == 0
    q, k, v = torch.randn(1, 1, 3, 8), *torch.randn(2, 1, 1, 7, 8)
    ours, written_out = (
        torch.nn.functional.scaled_dot_product_attention(q, k, v, attn_mask=mask)
        for mask in (portable._lower_right(3, 7), torch.ones(3, 7).tril(4).bool())
    )
    torch.testing.assert_close(ours, written_out)


def test_the_start_up_check_passes_a_right_kernel_and_names_what_is_wrong_with_others(monkeypatch):
    def window_off_by_one(*inputs, window_size, **options):
        left, right = window_size
        return dense_varlen(*inputs, window_size=(left + (left > 0), right), **options)

    def no_key_gradient(q, k, *inputs, **options):
        return dense_varlen(q, k.detach() + 0 * k, *inputs, **options)

    def fault(kernel):
        monkeypatch.setattr(fused, "varlen_attention", kernel)
        return verification.flash_fault(CPU, torch.bfloat16, 64)

    assert "flash_attention" in fault(fused.varlen_attention)  # torch's own has no CPU kernel
    assert fault(dense_varlen) is None
    assert "output differs" in fault(window_off_by_one)
    assert "key gradient differs" in fault(no_key_gradient)
    assert "unexpected keyword" in fault(lambda q, k, v, *sizes: q)


def test_the_start_up_check_of_sinks_sees_a_log_sum_in_another_base(monkeypatch):
    def in_base_two(*inputs, with_log_sum=False, **options):
        output, log_sum = dense_varlen(*inputs, with_log_sum=True, **options)
        return (output, log_sum * 1.4427) if with_log_sum else output

    monkeypatch.setattr(fused, "varlen_attention", dense_varlen)
    assert verification.flash_sinks_fault(CPU, torch.bfloat16, 64) is None
    monkeypatch.setattr(fused, "varlen_attention", in_base_two)
    assert "output differs" in verification.flash_sinks_fault(CPU, torch.bfloat16, 64)


def test_the_start_up_check_of_the_bucketed_kernel_sees_a_wrong_mask_and_wrong_dropout(monkeypatch):
    assert verification.bucketed_fault(CPU, torch.bfloat16, 16) is None
    monkeypatch.setattr(bucketed, "_seeded", lambda *_: nullcontext())
    assert "drops other weights" in verification.bucketed_fault(CPU, torch.bfloat16, 16)
    monkeypatch.setattr(buckets, "HIDDEN", -1.0)
    assert "output differs" in verification.bucketed_fault(CPU, torch.bfloat16, 16)


def test_explicit_scores_are_not_kept_for_the_backward_pass():
    slices, kept = Slices.of([2000], 1), set()
    q, k, v = (torch.randn(2000, 2, 8, requires_grad=True) for _ in range(3))
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.add(t.numel()) or t, lambda t: t):
        portable.attend(q, k, v, Spans(slices, slices, True, ContextParallelGroup(), CPU), Scoring(0.4, dropout=0.1))
    assert max(kept) <= q.numel()


@pytest.mark.parametrize("family", ["llama", "gpt2", *HYBRIDS, "gpt-oss", "llama4", "mamba"])
def test_packed_rows_do_not_see_each_other_and_no_target_crosses_the_join(tiny, family):
    root = ModelWithLoss(reference.load(tiny(family)), packed=True)
    a, changed, b = (Example(*[np.array(ids, np.int32)] * 2) for ids in ([5, 6, 7], [9, 9, 8], [10, 11, 12, 13]))
    batches = [kind_of(root.model.config).collator(root.model.config, CPU)([first, b]) for first in (a, changed)]
    one, other = (root.model.lm_head(root.hidden_states(batch)) for batch in batches)
    # An expert's product has other shapes, and so rounds differently, when the neighbour's tokens choose other experts.
    rounding = 2e-6 if fused_experts(root.model) else 0
    assert (one[3:] - other[3:]).abs().max() <= rounding and (one[:3] - other[:3]).abs().max() > 0.01
    assert batches[0].scored.tolist() == [0, 1, 3, 4, 5] and batches[0].targets.tolist() == [6, 7, 11, 12, 13]
    plain = reference.load(tiny(family))(torch.tensor([[10, 11, 12, 13]]), use_cache=False).logits[0]
    torch.testing.assert_close(LogitRule.of(root.model.config).apply(one[3:].detach()), plain)


def test_t5s_decoder_gets_the_start_token_then_all_targets_but_the_last(tiny):
    pack = [example_of([5, 6], labels, pair=True) for labels in ([7, 8, 2], [9, 2])]
    batch = EncoderDecoder().collator(reference.load(tiny("t5")).config, CPU)(pack)
    assert batch.inputs["decoder_input_ids"].tolist() == [[0, 7, 8, 0, 9]]
    assert batch.scored.tolist() == [0, 1, 2, 3, 4] and batch.targets.tolist() == [7, 8, 2, 9, 2]
