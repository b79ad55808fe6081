import pytest
import torch

from raytrain_app.model.transforms.units import fsdp_units, recompute_blocks
from tests.support.models import auto_class, config_of


def model_of(family, **changes):
    config = config_of(family, **changes)
    return auto_class(config).from_config(config)


@pytest.mark.parametrize(
    ("family", "wrap", "expected"),
    [
        ("llama", "block", ["LlamaDecoderLayer"] * 2),
        ("t5", "block", ["T5Block"] * 4),
        ("llama", ["LlamaMLP", "LlamaDecoderLayer"], ["LlamaMLP", "LlamaDecoderLayer"] * 2),
        ("llama-untied", ["Linear"], ["Linear"] * 14),  # not the head
        ("llama", 6000, ["LlamaAttention"] * 2),
        ("llama", 7000, ["LlamaDecoderLayer"] * 2),
    ],
)
def test_units(family, wrap, expected):
    assert [type(unit).__name__ for unit in fsdp_units(model_of(family), wrap)] == expected


@pytest.mark.parametrize(("recompute", "runs"), [("none", [1, 1, 1, 1]), ("all", [2, 2, 2, 2]), (3, [2, 1, 1, 2])])
def test_recomputed_blocks_run_twice(recompute, runs):
    model, called = model_of("llama", num_hidden_layers=4), []
    for layer in model.model.layers:
        layer.mlp.register_forward_pre_hook(lambda module, _: called.append(module))
    recompute_blocks(model, recompute)
    model(torch.tensor([[5, 6]]), use_cache=False).logits.sum().backward()
    assert [called.count(layer.mlp) for layer in model.model.layers] == runs
