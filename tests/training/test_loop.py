"""Whole runs on real ranks."""

import json
import math

import pytest
import torch
import yaml

from raytrain_app import RunError
from raytrain_app.backends.tasks import start_worker
from raytrain_app.parallel.sharding import full_tensor, local_shard
from raytrain_app.training.loop import accumulate_gradients
from raytrain_app.training.optim.step import Updater
from tests.support import reference
from tests.support.jobs import LORA, UNEQUAL, read_lines, spec_of, token_rows, train_on, write_rows
from tests.support.models import is_pair
from tests.support.ranks import on_ranks


@pytest.mark.cases(fast=1, ci=1)
@pytest.mark.parametrize(("family", "workers", "context"), [("llama", 4, 2), ("gpt2", 2, 1), ("t5", 2, 2)])
def test_twenty_steps_end_with_the_references_losses_and_weights(job_for, family, workers, context):
    job = job_for(family)
    settings = ["train.steps=20", "train.batch_size=3", "train.schedule=linear", "train.weight_decay=0.1"]
    run = train_on(workers, job, f"parallel.context={context}", "parallel.shard=data", "train.clip_norm=0.5", *settings)

    rows, model = read_lines(job["data"]["train"]), reference.load(job["model"]["path"])
    batches = ([rows[:3], rows[3:6], rows[6:]] * 7)[:20]
    rates = [1e-3 * (1 - done / 20) for done in range(20)]
    losses, norms = zip(*reference.train(model, batches, rates, weight_decay=0.1, clip_norm=0.5), strict=True)
    assert min(norms) > 0.5, "clipping is never tried"
    assert run.losses == pytest.approx(losses, rel=1e-4)
    assert [line["grad_norm"] for line in run.lines] == pytest.approx(norms, rel=1e-3)
    assert [line["learning_rate"] for line in run.lines] == pytest.approx(rates)
    assert reference.distance(reference.load(run.folder / "model").state_dict(), model.state_dict()) < 1e-4


def test_five_rows_in_twos_make_three_steps(job_for):
    job = job_for("llama", UNEQUAL[:5])
    run = train_on(2, job, "train.batch_size=2")

    rows = read_lines(job["data"]["train"])
    expected = reference.train(reference.load(job["model"]["path"]), [rows[:2], rows[2:4], rows[4:]], [1e-3] * 3)
    assert run.losses == pytest.approx([loss for loss, _ in expected], rel=1e-5)
    assert [line["grad_norm"] for line in run.lines] == pytest.approx([norm for _, norm in expected], rel=1e-5)
    assert [(line["step"], line["tokens"], line["target_tokens"]) for line in run.lines] == [
        (1, 65, 61),
        (2, 59, 33),
        (3, 9, 7),
    ]
    assert all(line["seconds"] > 0 and line["peak_memory_bytes"] > 1e8 for line in run.lines)


@pytest.mark.cases(ci=1)
@pytest.mark.parametrize(("family", "layouts"), [("llama", [(2, 2), (4, 1)]), ("t5", [(2, 1), (4, 2)])])
def test_the_layout_changes_neither_the_steps_nor_the_eval_loss(job_for, tmp_path, family, layouts):
    job, held_out = job_for(family), token_rows(UNEQUAL[:7], is_pair(family), seed=1)
    job["data"] |= {"eval": write_rows(tmp_path / "eval.jsonl", held_out), "shuffle": True}
    settings = ["train.batch_size=3", "train.epochs=2", "eval.every=4", "train.micro_tokens=40"]
    one, *others = (
        train_on(workers, job, f"parallel.context={context}", f"name={workers}x{context}", *settings)
        for workers, context in [(1, 1), *layouts]
    )

    before, after = (reference.load(path) for path in (job["model"]["path"], one.folder / "model"))
    assert one.metrics["initial_eval_loss"] == pytest.approx(reference.loss(before, held_out).item(), rel=1e-5)
    assert one.metrics["eval_loss"] == pytest.approx(reference.loss(after, held_out).item(), rel=1e-5)
    assert one.metrics["eval_perplexity"] == pytest.approx(math.exp(one.metrics["eval_loss"]))
    assert [line["step"] for line in one.lines if "eval_loss" in line] == [4, 6]
    for other in others:
        assert other.metrics["initial_eval_loss"] == pytest.approx(one.metrics["initial_eval_loss"], rel=1e-5)
        for key in ("tokens", "target_tokens", "loss", "eval_loss"):
            assert [x.get(key, 0) for x in other.lines] == pytest.approx([x.get(key, 0) for x in one.lines], rel=1e-5)


@pytest.mark.cases(fast=1)
@pytest.mark.parametrize("reshard", ["true", "false"])
def test_evaluating_does_not_disturb_training(job_for, reshard):
    job = job_for("gpt2")
    job["model"]["config"] = {"resid_pdrop": 0.2}
    settings = ["train.steps=3", f"parallel.reshard={reshard}"]
    evaluating = [f"data.eval={job['data']['train']}", "eval={every: 1, metrics: [exact_match], max_new_tokens: 2}"]
    assert train_on(2, job, "name=a", *settings).losses == train_on(2, job, "name=b", *settings, *evaluating).losses


def _adapters_at_steps_0_and_3(spec, host):
    worker = start_worker(spec, host)
    updater = Updater.of(worker)
    named = {name: p for name, p in worker.engine.root.named_parameters() if p.requires_grad}
    initial = {name: full_tensor(p, worker.mesh).clone() for name, p in named.items()}
    shards = [{name: local_shard(p).clone() for name, p in named.items()}]
    for step in (1, 2, 3):
        updater.step(accumulate_gradients(worker, spec.train.take(range(8)), step), 1e-2)
    shards.append({name: local_shard(p).clone() for name, p in named.items()})
    return initial, shards, {name: full_tensor(p, worker.mesh) for name, p in named.items()}


def test_lora_starts_alike_in_every_layout_and_replicas_stay_identical(job_for):
    job = job_for("llama")
    hybrid = on_ranks(4, _adapters_at_steps_0_and_3, spec_of(job, LORA, "parallel.shard=2", "train.recompute=all"))
    (alone,) = on_ranks(1, _adapters_at_steps_0_and_3, spec_of(job, LORA))
    (reseeded,) = on_ranks(1, _adapters_at_steps_0_and_3, spec_of(job, LORA, "seed=1"))

    for rank in (0, 1):
        torch.testing.assert_close(hybrid[rank][1], hybrid[rank + 2][1], rtol=0, atol=0)
    initial, _, final = hybrid[0]
    torch.testing.assert_close(initial, alone[0], rtol=0, atol=0)
    assert reference.distance(initial, reseeded[0]) > 1
    assert len(initial) == 2 * 7 * 2  # blocks x linear layers x (A, B)
    for name in initial:
        assert initial[name].any() == ("lora_A" in name)
        assert (final[name] - initial[name]).abs().max() > 1e-3


@pytest.mark.parametrize("steps", [2, 30])
def test_a_loss_that_stays_non_finite_fails_the_run_and_exports_nothing(job_for, tmp_path, steps):
    with pytest.raises(RunError, match=r"not finite at step .*lower train.learning_rate"):
        train_on(2, job_for("gpt2"), "train.learning_rate=1e30", f"train.steps={steps}")
    folder = tmp_path / "runs/run"
    assert [line["loss"] is None for line in read_lines(folder / "metrics.jsonl")] == [False, True, True, True][:steps]
    assert not (folder / "model").exists() and not (folder / "result.json").exists()


def test_the_run_folder_records_what_was_resolved(job_for):
    job = job_for("llama")
    job["train"] = {"batch_size": 3}
    run = train_on(2, job, LORA)

    stored = yaml.safe_load((run.folder / "job.yaml").read_text())
    assert (stored["train"]["learning_rate"], stored["train"]["steps"], stored["data"]["max_length"]) == (2e-4, 3, 256)
    assert "auto" not in [*stored["train"].values(), *stored["parallel"].values()]
    assert stored["record"]["versions"]["torch"] == torch.__version__
    assert stored["record"]["format"] == json.loads((run.folder / "result.json").read_text())["format"] == 2
    assert "learning rate 0.0002" in run.notices
