"""The leaner layers against torch's and peft's own, at sizes that reach oneDNN."""

import copy
import platform
from unittest.mock import patch

import pytest
import torch
from peft import LoraConfig, inject_adapter_in_model
from torch import nn

from raytrain_app.model import products
from raytrain_app.model.products import LEAST_FOR_ONEDNN
from raytrain_app.model.transforms.fast_layers import dropout, patch_layers
from tests.support.jobs import LORA, assert_step_is_exact, job_dict, one_step, token_rows
from tests.support.models import save_model

WIDE = LEAST_FOR_ONEDNN + 7


@pytest.fixture(autouse=True)
def _as_on_amd(monkeypatch):
    monkeypatch.setattr(products, "USE_ONEDNN", products.onednn_linear is not None)


@pytest.mark.parametrize("adapted", [False, True])
@pytest.mark.parametrize("leading", [(1, WIDE), (2, 3, WIDE), (5,), (), (1, 0)])
def test_outputs_and_gradients_equal_the_plain_layers_in_float64(adapted, leading):
    torch.manual_seed(0)
    ours = nn.Sequential(nn.Linear(WIDE, 2 * WIDE), nn.SiLU(inplace=True), nn.Linear(2 * WIDE, WIDE, bias=False))
    if adapted:
        inject_adapter_in_model(LoraConfig(r=3, lora_alpha=5, target_modules=["0", "2"], init_lora_weights=False), ours)
    theirs = copy.deepcopy(ours).double()
    patch_layers(ours, torch.device("cpu"))
    inputs, upstream = torch.randn(2, *leading, WIDE)
    found = []
    for model, dtype in ((ours, torch.float32), (theirs, torch.float64)):
        output = model(given := inputs.to(dtype, copy=True).requires_grad_())
        wanted = [given, *(parameter for parameter in model.parameters() if parameter.requires_grad)]
        found.append([output, *torch.autograd.grad(output, wanted, upstream.to(dtype))])
    torch.testing.assert_close(*found, check_dtype=False, rtol=1e-4, atol=1e-4)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="oneDNN is used on x86 only")
def test_this_torch_still_has_the_onednn_product():
    patch_layers(layer := nn.Linear(WIDE, WIDE), torch.device("cpu"))
    with torch.profiler.profile() as profiler:
        layer(torch.ones(WIDE, WIDE))
    assert "mkldnn::_linear_pointwise" in {event.key for event in profiler.key_averages()}


def step_through_onednn(spec, host):
    with (
        patch.object(products, "USE_ONEDNN", True),
        patch.object(products, "onednn_linear", wraps=products.onednn_linear) as product,
    ):
        step = one_step(spec, host)
    assert product.called
    return step


@pytest.mark.skipif(platform.machine() != "x86_64", reason="oneDNN is used on x86 only")
@pytest.mark.parametrize("method", [[], [LORA]], ids=["full", "lora"])
def test_a_wide_sharded_model_equals_the_reference(tmp_path, method):
    model = save_model(tmp_path / "model", "phi", hidden_size=96, intermediate_size=WIDE)
    job = job_dict(tmp_path, model, token_rows())
    assert_step_is_exact(2, job, "train.recompute=2", *method, task=step_through_onednn)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_dropout_drops_its_rate_independently_and_follows_torchs_seed(dtype):
    def dropped(seed):
        torch.manual_seed(seed)
        return dropout(ones, 0.25), dropout(ones, 0.25)

    ones = torch.ones(501, 399, dtype=dtype, requires_grad=True)
    first, second = dropped(0)
    assert first.unique().tolist() == [0, torch.tensor(4 / 3, dtype=dtype).item()]
    assert torch.equal(first, dropped(0)[0]) and torch.equal(first, torch.autograd.grad(first.sum(), ones)[0])
    assert (first == 0).float().mean() == pytest.approx(1 / 4, abs=0.005)
    for other in (second, dropped(1)[0], first.roll(1, 1)):
        assert ((first == 0) & (other == 0)).float().mean() == pytest.approx(1 / 16, abs=0.003)


def test_dropout_is_off_in_evaluation():
    patch_layers(layer := nn.Dropout(0.5), torch.device("cpu"))
    assert not layer(torch.ones(99)).all() and layer.eval()(torch.ones(99)).eq(1).all()
