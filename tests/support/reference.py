"""The reference: one process, plain transformers, eager attention, fp32, one unpadded example at a time.

It imports nothing of raytrain.
"""

import math

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoConfig

from tests.support.models import auto_class


def load(path, **options):
    kind = auto_class(AutoConfig.from_pretrained(path))
    return kind.from_pretrained(path, dtype=torch.float32, attn_implementation="eager", **options).eval()


def with_lora(model, rank, alpha, weights):
    """Adapters on the layers that `weights` has them for, set to those values."""
    from peft import LoraConfig, inject_adapter_in_model

    layers = [name.partition(".lora_A")[0] for name in weights if ".lora_A" in name]
    config = LoraConfig(
        r=rank, lora_alpha=alpha, target_modules=layers, fan_in_fan_out=model.config.model_type == "gpt2"
    )
    inject_adapter_in_model(config, model)
    assert not model.load_state_dict(weights, strict=False).unexpected_keys
    return model.eval()


def logits_and_labels(model, row):
    tokens = torch.tensor([row["input_ids"]])
    labels = torch.tensor(row.get("labels", row["input_ids"]))
    if model.config.is_encoder_decoder:
        return model(input_ids=tokens, labels=labels[None], use_cache=False).logits[0], labels
    return model(input_ids=tokens, use_cache=False).logits[0, :-1], labels[1:]


def loss(model, rows):
    pairs = [logits_and_labels(model, row) for row in rows]
    total = sum(F.cross_entropy(logits.float(), labels, reduction="sum") for logits, labels in pairs)
    return total / sum((labels != -100).sum() for _, labels in pairs)


def gradients(model, rows, autocast=None, loss=loss):
    """The loss, and every trainable parameter's gradient."""
    scale = 1024 if autocast == torch.float16 else 1
    with torch.autocast("cpu", autocast, enabled=autocast is not None):
        value = loss(model, rows)
    named = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    found = torch.autograd.grad(value * scale, list(named.values()), materialize_grads=True)
    return value.item(), {name: gradient / scale for name, gradient in zip(named, found, strict=True)}


def train(model, batches, rates, weight_decay=0.0, clip_norm=1.0, loss=loss, **adam):
    """Each step's loss and gradient norm."""
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    matrices, vectors = [p for p in parameters if p.ndim > 1], [p for p in parameters if p.ndim == 1]
    optimizer = torch.optim.AdamW(
        [{"params": matrices, "weight_decay": weight_decay}, {"params": vectors}], weight_decay=0, **adam
    )
    steps = []
    for rows, rate in zip(batches, rates, strict=True):
        value = loss(model, rows)
        value.backward()
        steps.append((value.item(), torch.nn.utils.clip_grad_norm_(parameters, clip_norm).item()))
        for group in optimizer.param_groups:
            group["lr"] = rate
        optimizer.step()
        optimizer.zero_grad()
    return steps


def norm(tensors):
    return math.sqrt(sum(tensor.double().square().sum().item() for tensor in tensors))


def distance(actual, expected):
    """Between two whole sets of tensors, relative to the second."""
    assert actual.keys() == expected.keys()
    return norm(actual[name] - expected[name] for name in expected) / norm(expected.values())


def assert_equal(step, expected_loss, expected):
    """What the docs mean by equal, for a `jobs.Step`."""
    whole = norm(expected.values())
    assert step.loss == pytest.approx(expected_loss, rel=1e-5)
    assert step.gradients.keys() == expected.keys()
    for name, gradient in expected.items():
        assert (step.gradients[name] - gradient).norm() <= 1e-4 * gradient.norm() + 1e-6 * whole, name
    assert step.grad_norm == pytest.approx(whole, rel=1e-5)
