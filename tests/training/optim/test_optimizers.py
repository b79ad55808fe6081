"""AdamW's settings, 8-bit AdamW and Muon, against torch's and bitsandbytes' own optimizers on whole tensors."""

import zlib
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F

from raytrain_app import JobError, load_job, plan
from raytrain_app.backends.tasks import start_worker
from raytrain_app.parallel.sharding import full_tensor, local_rows, local_shard
from tests.support import reference
from tests.support.faults import StopAfter
from tests.support.jobs import LORA, job_dict, read_lines, spec_of, token_rows, train_on
from tests.support.methods import LAYOUTS, STEPS, assert_same_steps, exported_weights, train_across
from tests.support.models import save_model
from tests.support.ranks import on_ranks

ADAM = {"betas": (0.8, 0.9), "eps": 1e-4}
RATE, DECAY = 2e-3, 0.1


def settings_of(kind):
    optimizer = f"{{kind: {kind}, betas: [0.8, 0.9], eps: 1e-4}}"
    return [f"train.optimizer={optimizer}", f"train.learning_rate={RATE}", f"train.weight_decay={DECAY}"]


class ByRows:
    """bitsandbytes' optimizer, on copies whose rows are filled up to whole blocks."""

    def __init__(self, parameters):
        from bitsandbytes.optim import AdamW8bit

        self.copies = {each: F.pad(each.detach(), (0, -each.shape[-1] % 256)) for each in parameters}
        self.optimizer = AdamW8bit(self.copies.values(), RATE, weight_decay=DECAY, min_8bit_size=0, **ADAM)

    def step(self):
        for parameter, copy in self.copies.items():
            copy.grad = F.pad(parameter.grad, (0, -parameter.shape[-1] % 256))
        self.optimizer.step()
        for parameter, copy in self.copies.items():
            parameter.data.copy_(copy[..., : parameter.shape[-1]])


class ByMatrix:
    """torch's Muon, which takes each expert's matrix on its own."""

    def __init__(self, parameters):
        self.matrices = {each: list(each.data.view(-1, *each.shape[-2:])) for each in parameters}
        flat = [matrix for matrices in self.matrices.values() for matrix in matrices]
        self.optimizer = torch.optim.Muon(flat, RATE, DECAY, adjust_lr_fn="match_rms_adamw")

    def step(self):
        for parameter, matrices in self.matrices.items():
            for matrix, gradient in zip(matrices, parameter.grad.view(-1, *parameter.shape[-2:]), strict=True):
                matrix.grad = gradient
        self.optimizer.step()


def plain_optimizers(kind, model):
    named = {name: each for name, each in model.named_parameters() if each.ndim > 1 and "embed" not in name}
    own = {
        "adamw": [],
        "adamw8bit": [each for each in named.values() if each.shape[-1] >= 256],
        "muon": [each for name, each in named.items() if "proj" in name],
    }[kind]
    rest = [each for each in model.parameters() if each not in set(own)]
    groups = [{"params": [each], "weight_decay": DECAY * (each.ndim > 1)} for each in rest]
    special = [{"adamw8bit": ByRows, "muon": ByMatrix}[kind](own)] if kind != "adamw" else []
    return [torch.optim.AdamW(groups, RATE, **ADAM), *special]


def train_plainly(kind, job):
    model, rows, steps = reference.load(job["model"]["path"]), read_lines(job["data"]["train"]), []
    optimizers = plain_optimizers(kind, model)
    for _ in range(STEPS):
        loss = reference.loss(model, rows)
        loss.backward()
        steps.append((loss.item(), torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()))
        for optimizer in optimizers:
            optimizer.step()
        model.zero_grad()
    return model, steps


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Some rows are one block of 256 long, and some a block and a part."""
    sizes = {"hidden_size": 256, "intermediate_size": 301, "num_attention_heads": 2, "head_dim": 8}
    return save_model(
        tmp_path_factory.mktemp("wide"), "llama-untied", num_key_value_heads=1, num_hidden_layers=1, **sizes
    )


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "workers"), [("adamw", (1,)), ("adamw8bit", (3, 4, 1)), ("muon", (4, 1, 3))], ids=str)
def test_a_run_equals_the_reference_across_layouts(wide, tmp_path, kind, workers):
    job = job_dict(tmp_path, wide, token_rows())
    run = train_across(workers, job, *settings_of(kind))

    with patch.object(torch.Tensor, "bfloat16", torch.Tensor.clone):  # an fp32 run orthogonalises in fp32
        model, steps = train_plainly(kind, job)
    assert_same_steps(run, steps)
    assert reference.distance(exported_weights(run), model.state_dict()) < 1e-5


def gradient_of(name, shape, step):
    return torch.randn(shape, generator=torch.Generator().manual_seed(zlib.crc32(name.encode()) + step))


def _update_by_given_gradients(spec, host):
    worker = start_worker(spec, host)
    optimizer, named = worker.engine.build_optimizer(spec.optimizer), dict(worker.engine.model.named_parameters())
    for step in range(3):
        for name, parameter in named.items():
            parameter.grad = torch.zeros_like(parameter)
            rows = local_rows(parameter, worker.mesh)
            local_shard(parameter.grad).copy_(gradient_of(name, parameter.shape, step)[rows])
        optimizer.step(1.0, RATE)
    states = optimizer.state()["optimizer"].values()
    size = sum(tensor.numel() * tensor.itemsize for state in states for tensor in state.values() if tensor.ndim)
    return {name: full_tensor(parameter, worker.mesh) for name, parameter in named.items()}, size


@pytest.mark.cases(fast=1)
@pytest.mark.parametrize("workers", LAYOUTS)
@pytest.mark.parametrize("kind", ["adamw8bit", "muon"])
def test_given_the_same_gradients_every_layout_makes_the_librarys_own_update(wide, tiny, tmp_path, kind, workers):
    """In bf16, Muon is torch's as it is. Mixtral's three experts leave a rank of a shard group short."""
    job = job_dict(tmp_path, wide if kind == "adamw8bit" else tiny("mixtral"), token_rows())
    settings = [*settings_of(kind), *LAYOUTS[workers], "train.precision=bf16", f"parallel.workers={workers}"]
    ranks = on_ranks(workers, _update_by_given_gradients, spec_of(job, *settings))

    model = reference.load(job["model"]["path"])
    optimizers = plain_optimizers(kind, model)
    for step in range(3):
        for name, parameter in model.named_parameters():
            parameter.grad = gradient_of(name, parameter.shape, step)
        for optimizer in optimizers:
            optimizer.step()
    for weights, _ in ranks:
        torch.testing.assert_close(weights, dict(model.named_parameters()), rtol=0, atol=3e-7)
    if workers == 1:
        assert plan(job, settings).checkpoint_bytes == 4 * model.num_parameters() + ranks[0][1]
        assert ranks[0][1] < 7 * model.num_parameters()


@pytest.mark.slow
def test_muon_takes_lora_matrices_with_fewer_rows_than_workers(job_for):
    job = job_for("llama")
    settings = [LORA, "train.optimizer=muon", "train.steps=3", "train.learning_rate=0.02"]
    one, four = (train_on(workers, job, *settings, f"name=on{workers}") for workers in (1, 4))
    assert four.losses == pytest.approx(one.losses, rel=1e-5) and one.losses[-1] < one.losses[0] - 0.01


def test_a_kind_is_short_for_a_mapping_and_is_the_same_run(job_for):
    job = job_for("llama")
    assert load_job(job).train.optimizer == "adamw"
    assert load_job(job, ["train.optimizer=muon", "train.optimizer.eps=1e-6"]).train.optimizer.kind == "muon"
    train_on(1, job, "train.steps=3", task=StopAfter(1))
    with pytest.raises(JobError, match=r"train.optimizer.betas: was \[0.9, 0.999\], now \[0.9, 0.95\]"):
        train_on(1, job, "train.steps=3", "train.optimizer.betas=[0.9, 0.95]")
    assert "Resuming" in train_on(1, job, "train.steps=3", "train.optimizer={kind: adamw, eps: 1e-8}").notices


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("train.optimizer={kind: lion}", "train.optimizer.kind: 'lion' is not valid; use adamw, adamw8bit"),
        ("train.optimizer.betas=[0.9, 1]", "train.optimizer.betas: .* use two numbers"),
        ("train.optimizer={beta2: 0.95}", "train.optimizer.beta2: unknown key; did you mean train.optimizer.betas"),
        (
            "train.min_learning_rate=0.1",
            "train.min_learning_rate: 0.1 is above the learning rate of 0.001; give a rate",
        ),
    ],
)
def test_bad_settings_are_named(job_for, setting, message):
    with pytest.raises(JobError, match=message):
        spec_of(job_for("llama"), setting)
