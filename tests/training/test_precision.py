"""O2: half-precision compute over fp32 masters."""

import pytest
import torch
from safetensors.torch import load_file

from raytrain_app import JobError
from raytrain_app.backends.tasks import start_worker
from raytrain_app.parallel.sharding import local_shard
from raytrain_app.training.loop import accumulate_gradients
from raytrain_app.training.optim.step import LossScale, Updater
from tests.support import reference
from tests.support.jobs import LORA, job_dict, read_lines, reference_for, spec_of, step_on, token_rows, train_on
from tests.support.models import save_model
from tests.support.ranks import on_ranks

HALF = {"bf16": torch.bfloat16, "fp16": torch.float16}


def assert_as_near_as_autocast(job, step, precision):
    model, rows = reference_for(job, step), read_lines(job["data"]["train"])
    loss, exact = reference.gradients(model, rows)
    _, autocast = reference.gradients(model, rows, autocast=HALF[precision])
    ours, theirs = reference.distance(step.gradients, exact), reference.distance(autocast, exact)
    print(f"gradient error {ours:.2e}, autocast's {theirs:.2e}, ratio {ours / theirs:.2f}")
    assert 1e-5 < ours < 2 * theirs
    assert step.loss == pytest.approx(loss, rel=torch.finfo(HALF[precision]).eps / 2)
    assert step.grad_norm == pytest.approx(reference.norm(step.gradients.values()), rel=1e-5)


@pytest.mark.cases(fast=1)
@pytest.mark.parametrize("method", [[], [LORA]], ids=["full", "lora"])
@pytest.mark.parametrize(
    ("family", "precision"), [("llama", "bf16"), ("llama", "fp16"), ("gpt2", "bf16"), ("gpt2", "fp16"), ("t5", "bf16")]
)
def test_half_precision_is_about_as_near_the_reference_as_autocast(job_for, family, precision, method):
    job = job_for(family)
    step = step_on(4, job, "parallel.context=2", "train.micro_tokens=48", f"train.precision={precision}", *method)[0]
    assert_as_near_as_autocast(job, step, precision)
    assert step.dtypes["trainable"] == step.dtypes["gradients"] == step.dtypes["optimizer"] == {torch.float32}
    assert step.dtypes["frozen"] == ({HALF[precision]} if method else set())


@pytest.mark.parametrize("family", ["t5", "mixtral"])
def test_half_precision_with_every_layer_its_own_unit(job_for, family):
    job = job_for(family)
    by_block, by_layer = (step_on(2, job, "train.precision=bf16", f"parallel.wrap={wrap}")[0] for wrap in ("block", 1))
    assert by_layer.loss == by_block.loss
    # The backward pass may add its bf16 terms in another order.
    assert reference.distance(by_layer.gradients, by_block.gradients) < 2 * torch.finfo(torch.bfloat16).eps


def test_t5_in_fp16_is_refused(job_for):
    with pytest.raises(JobError, match=r"train.precision: .*use bf16"):
        spec_of(job_for("t5"), "train.precision=fp16")


def test_steps_too_small_for_bf16_still_move_the_masters(tmp_path):
    model = save_model(tmp_path / "model", "llama", dtype=torch.bfloat16)
    settings = ["train.precision=bf16", "train.learning_rate=1e-6", "train.steps=5", "export.dtype=fp32"]
    run = train_on(2, job_dict(tmp_path, model, token_rows()), *settings)
    before = load_file(f"{model}/model.safetensors")["model.norm.weight"]
    after = load_file(run.folder / "model/model.safetensors")["model.norm.weight"]
    assert (before - 1).abs().max() < 0.5
    assert (after - before.float()).abs().median() == pytest.approx(5e-6, rel=0.1)


def _steps_with_an_inf_on_one_rank(spec, host):
    worker = start_worker(spec, host)
    updater, seen = Updater.of(worker), []
    for step in (1, 2):
        before = [local_shard(parameter).clone() for parameter in updater.optimizer.parameters]
        loss = accumulate_gradients(worker, spec.train.take(range(8)), step, updater.scale)
        if step == 1 and worker.mesh.rank == 3:
            local_shard(updater.optimizer.parameters[0].grad)[0, 0] = torch.inf
        update = updater.step(loss, 1e-3)
        moved = any(
            not torch.equal(old, local_shard(new))
            for old, new in zip(before, updater.optimizer.parameters, strict=True)
        )
        seen.append((update.skipped, update.overflowed, moved, updater.scale))
    return seen


@pytest.mark.parametrize("shard", ["all", "none"])
def test_an_inf_on_one_rank_makes_every_rank_skip_and_lower_the_scale(job_for, shard):
    spec = spec_of(job_for("llama"), "train.precision=fp16", f"parallel.shard={shard}")
    half = LossScale().value / 2
    assert (
        on_ranks(4, _steps_with_an_inf_on_one_rank, spec)
        == [[(True, True, False, half), (False, False, True, half)]] * 4
    )


def test_the_loss_scale_grows_back():
    scale = LossScale(8.0)
    for overflowed in [False] * 150 + [True] + [False] * 199:
        scale.update(overflowed)
    assert scale.value == 4
    scale.update(False)
    assert scale.value == 8


@pytest.mark.slow
def test_fp16_trains_like_fp32(job_for):
    job = job_for("llama")
    half, full = (train_on(2, job, "train.steps=5", f"train.precision={p}", f"name={p}") for p in ("fp16", "fp32"))
    assert half.metrics["skipped_steps"] == 0
    assert half.losses == pytest.approx(full.losses, rel=2e-3)
