"""The experts' grouped matmul, against stand-ins for a GPU's kernel."""

from itertools import pairwise

import pytest
import torch

from raytrain_app import plan
from raytrain_app.backends.fsdp import cuda
from raytrain_app.model import products as dense_products
from raytrain_app.model.transforms.experts import loop_over_other_experts, products
from tests.support import reference
from tests.support.models import config_of

CPU = torch.device("cpu")


def like_cuda(left, right, offs):
    """Writes only the groups that have rows, into memory that held something else."""
    bounds = list(pairwise([0, *offs.tolist()]))
    if right.ndim == 3:
        return torch.cat([left[start:stop] @ matrix for (start, stop), matrix in zip(bounds, right, strict=True)])
    output = left.new_full((len(offs), len(left), right.shape[1]), torch.nan)
    for expert, (start, stop) in enumerate(bounds):
        if start < stop:
            output[expert] = left[:, start:stop] @ right[start:stop]
    return output


def with_a_wrong_expert(left, right, offs):
    return like_cuda(left, right.roll(1, 0), offs)


@pytest.fixture
def use_kernel(monkeypatch):
    def use(kernel):
        calls = []
        monkeypatch.setattr(products, "grouped_mm", lambda *args, offs: calls.append(offs) or kernel(*args, offs))
        return calls

    monkeypatch.setattr(dense_products, "USE_ONEDNN", False)
    yield use
    products.trust_kernel(True)


def assert_gradients_are_right():
    generator = torch.Generator().manual_seed(0)
    rows, weights = (torch.randn(shape, generator=generator, requires_grad=True) for shape in ((7, 8), (4, 12, 8)))
    expert_of_row = torch.tensor([1, 1, 1, 3, 3, 3, 3])
    expected = torch.einsum("ri,roi->ro", rows, weights[expert_of_row])
    actual = products.grouped_linear(rows, weights, torch.tensor([0, 3, 3, 7], dtype=torch.int32))
    gradients = (torch.autograd.grad(output.square().sum(), (rows, weights)) for output in (actual, expected))
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


def test_an_expert_without_rows_gets_a_zero_gradient_whatever_the_kernel_leaves(use_kernel):
    calls = use_kernel(like_cuda)
    assert_gradients_are_right()
    assert len(calls) == 3


def test_the_start_up_check_finds_a_wrong_kernel_and_the_loop_takes_over(use_kernel):
    def faults(family):
        return cuda.expert_faults(config_of(family), CPU, torch.bfloat16)

    calls = use_kernel(like_cuda)
    assert faults("mixtral") == {"grouped": None} and calls and faults("llama") == {}
    calls = use_kernel(with_a_wrong_expert)
    assert "differs from a loop" in faults("mixtral")["grouped"]
    products.trust_kernel(False)
    calls.clear()
    assert_gradients_are_right()
    assert not calls


def test_experts_that_run_the_models_own_code_are_kept_off_the_kernel(tiny):
    def uses_the_kernel():
        loop_over_other_experts(model)
        with torch.profiler.profile() as profile:
            model(torch.tensor([[5, 6, 7]]))
        return any("grouped_mm" in event.name for event in profile.events())

    model = reference.load(tiny("mixtral"))
    model.set_experts_implementation("grouped_mm")
    assert uses_the_kernel()
    model.model.layers[0].mlp.experts.add_module("norm", torch.nn.LayerNorm(4))
    assert not uses_the_kernel()


@pytest.mark.cases(fast=2, ci=2)
@pytest.mark.parametrize(
    ("device", "precision", "is_a_loop"),
    [("H100", "bf16", False), ("H100", "fp16", True), ("80GiB", "bf16", False), ("A100", "bf16", True)],
)
def test_the_plan_says_where_the_grouped_matmul_is_a_loop(job_for, device, precision, is_a_loop):
    notes = plan(job_for("mixtral"), [f"train.precision={precision}"], device=device).notes
    assert any("loops over the experts" in note for note in notes) == is_a_loop
