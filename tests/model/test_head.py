import pytest
import torch
import torch.nn.functional as F

from raytrain_app.model.loss import chunked as head
from raytrain_app.model.loss.chunked import LogitRule, head_loss


@pytest.mark.parametrize("targets", [0, 1, 23])
@pytest.mark.parametrize("rule", [LogitRule(), LogitRule(scale=0.3), LogitRule(cap=0.9), LogitRule(2.0, 0.9)])
def test_the_chunked_loss_equals_the_plain_one(monkeypatch, targets, rule):
    monkeypatch.setitem(head.CHUNK_LOGITS, "cpu", 50 * 5)
    layer, hidden, wanted = (
        torch.nn.Linear(8, 50),
        torch.randn(targets, 8, requires_grad=True),
        torch.randint(50, (targets,)),
    )
    logits = layer(hidden) * rule.scale
    factors = torch.rand(targets)
    expected = factors @ F.cross_entropy(
        rule.cap * torch.tanh(logits / rule.cap) if rule.cap else logits, wanted, reduction="none"
    )
    ours, theirs = (
        (loss, *torch.autograd.grad(3 * loss, (hidden, layer.weight, layer.bias)))
        for loss in (head_loss(hidden, layer, wanted, rule, factors), expected)
    )
    torch.testing.assert_close(ours, theirs)


def test_all_logits_never_exist_at_once(monkeypatch):
    monkeypatch.setitem(head.CHUNK_LOGITS, "cpu", 1000 * 16)
    layer, hidden = torch.nn.Linear(4, 1000), torch.randn(512, 4, requires_grad=True)
    with torch.profiler.profile(profile_memory=True) as profile:
        head_loss(hidden, layer, torch.randint(1000, (512,)), LogitRule(), torch.ones(512)).backward()
    assert max(event.self_cpu_memory_usage for event in profile.events()) == 1000 * 16 * 4


def test_in_half_precision_the_heads_gradient_is_summed_over_chunks_in_fp32(monkeypatch):
    monkeypatch.setitem(head.CHUNK_LOGITS, "cpu", 2)  # one target in each
    layer, hidden = torch.nn.Linear(1, 2, dtype=torch.bfloat16), torch.ones(1024, 1, dtype=torch.bfloat16)
    for parameter in layer.parameters():
        torch.nn.init.zeros_(parameter)
    head_loss(hidden, layer, torch.zeros(1024, dtype=torch.long), LogitRule(), torch.ones(1024)).backward()
    assert layer.weight.grad.flatten().tolist() == layer.bias.grad.tolist() == [-512, 512]  # bf16 would stop at 128
