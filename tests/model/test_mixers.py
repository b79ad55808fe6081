"""How token mixers are given their examples: in padded batches, or as one row if their kernel takes boundaries."""

from itertools import pairwise

import pytest
import torch
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

from raytrain_app.model.kinds import kind_of
from raytrain_app.model.loss.root import ModelWithLoss
from raytrain_app.model.packed import mixers
from raytrain_app.model.packed.mixers.sequences import Batches
from raytrain_app.model.verify.packing import gradients_of
from tests.support import reference
from tests.support.jobs import UNEQUAL, example_of, token_rows

CPU = torch.device("cpu")


def test_examples_of_similar_length_share_a_batch():
    lengths = [400, 120, 110, 90, 3]
    batches, rows = Batches.of(lengths, CPU), torch.arange(sum(lengths))
    assert batches.shapes == [(1, 400), (3, 120), (1, 3)]
    assert batches.split(rows)[1][:, 0].tolist() == [400, 520, 630]
    assert torch.equal(batches.join(batches.split(rows)), rows)


@pytest.mark.parametrize("installed", [(), ("conv",), ("delta rule",), ("conv", "delta rule")], ids=str)
def test_the_whole_pack_goes_to_kernels_only_if_all_of_them_keep_examples_apart(tiny, monkeypatch, installed):
    """The stand-ins follow the contracts of `causal_conv1d` and `fla`. One that is not installed ignores boundaries."""

    def conv(hidden, *args, seq_idx=None, **kwargs):
        is_apart = seq_idx is not None and "conv" in installed
        parts = hidden.split(seq_idx[0].bincount().tolist(), dim=2) if is_apart else [hidden]
        return torch.cat([plain_conv(part, *args, **kwargs) for part in parts], dim=2)

    def delta_rule(*inputs, g, beta, cu_seqlens=None, seq_idx=None, **kwargs):
        shapes.append(tuple(g.shape[:2]))
        bounds = cu_seqlens.tolist() if cu_seqlens is not None and "delta rule" in installed else [0, g.shape[1]]
        parts = ([each[:, start:stop] for each in (*inputs, g, beta)] for start, stop in pairwise(bounds))
        return torch.cat([plain_rule(*part, **kwargs)[0] for part in parts], dim=1), None

    rows, shapes = token_rows(), []
    loss, expected = reference.gradients(reference.load(tiny("qwen3.5")), rows)
    plain_conv, plain_rule = qwen.causal_conv1d_fn, qwen.torch_chunk_gated_delta_rule
    monkeypatch.setattr(qwen, "causal_conv1d_fn", conv)
    monkeypatch.setattr(qwen, "torch_chunk_gated_delta_rule", delta_rule)
    monkeypatch.setattr(mixers, "FUSED_DEVICES", {"cpu"})

    root = ModelWithLoss(reference.load(tiny("qwen3.5")), packed=True)
    batch = kind_of(root.model.config).collator(root.model.config, CPU)([example_of(**row) for row in rows])
    actual = root(batch, 1 / sum(targets for _, targets in UNEQUAL))
    assert actual.item() == pytest.approx(loss, rel=1e-5)
    assert reference.distance(gradients_of(root.model, actual), expected) < 1e-5
    assert (shapes[-1] == (1, sum(map(sum, UNEQUAL)))) == (len(installed) == 2)


def test_a_mixer_that_refuses_boundaries_gets_batches(tiny, monkeypatch):
    monkeypatch.setattr(mixers, "FUSED_DEVICES", {"cpu"})
    root = ModelWithLoss(reference.load(tiny("falcon-h1")), packed=True)
    root(kind_of(root.model.config).collator(root.model.config, CPU)([example_of(**row) for row in token_rows()]))
    assert [layer.mamba.forward.takes_boundaries for layer in root.model.model.layers] == [False, False]
