"""The same job again continues the same run."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
import yaml

from raytrain_app import JobError, RunError
from raytrain_app.training.optim.step import Updater
from tests.support import reference
from tests.support.commands import wait_until
from tests.support.faults import (
    DieAt,
    DieSaving,
    HoldAt,
    StopAfter,
    is_step,
    kept_steps,
    lose_the_last_metrics,
    weights_of,
)
from tests.support.jobs import LORA, read_lines, run_plainly, train_on

# Eight rows make three steps an epoch.
RUN = ["train.steps=8", "train.batch_size=3", "train.schedule=cosine", "train.warmup=2", "data.shuffle=true"]
DROPOUT = "model.config={resid_pdrop: 0.1, attn_pdrop: 0.1}"


def without_costs(figures):
    costs = ("seconds", "peak_memory_bytes", "tokens_per_second", "mfu", "_share")
    return {name: value for name, value in figures.items() if not name.endswith(costs)}


def figures(run):
    return [without_costs(line) for line in run.lines]


def assert_identical(run, unbroken):
    assert figures(run) == figures(unbroken)
    assert without_costs(run.metrics) == without_costs(unbroken.metrics)
    torch.testing.assert_close(weights_of(run.folder), weights_of(unbroken.folder), rtol=0, atol=0)


@pytest.mark.cases(fast=1, ci=1)
@pytest.mark.parametrize(
    ("death", "every", "resumed"),
    [(DieAt(4, saved=3), 3, 3), (DieSaving(6), 2, 4)],
    ids=["at an epoch's end", "during a save in epoch 2"],
)
def test_killed_and_resumed_with_dropout_ends_bit_identical(job_for, death, every, resumed):
    job = job_for("gpt2")
    settings = [*RUN, DROPOUT, f"data.eval={job['data']['train']}", f"checkpoint.every={every}"]
    unbroken = train_on(2, job, *settings, "train.micro_tokens=30", "name=unbroken")
    with pytest.raises((EOFError, AssertionError)):  # the dead rank's silence, or the other's broken connection
        train_on(2, job, *settings, "train.micro_tokens=30", task=death)
    run = train_on(2, job, *settings)  # auto, which on this layout stays what it was
    assert f"Resuming after step {resumed}" in run.notices
    assert_identical(run, unbroken)
    assert kept_steps(run.folder) == [6, 8] and len(list((run.folder / "checkpoints").iterdir())) == 2


def test_the_last_step_is_saved_though_its_metrics_cannot_be_written(job_for):
    job = job_for("gpt2")
    with pytest.raises((RunError, AssertionError), match="the bucket is away"):
        train_on(1, job, *RUN, task=lose_the_last_metrics)
    run = train_on(1, job, *RUN)
    assert "Resuming after step 8" in run.notices and len(run.lines) == 8


@pytest.mark.cases(ci=1)
@pytest.mark.parametrize(
    ("family", "method", "layout"),
    [
        ("llama", [], "shard: all"),
        pytest.param("t5", [LORA], "shard: data", marks=pytest.mark.slow),
        pytest.param("mixtral", [], "shard: 2, wrap: 500", marks=pytest.mark.slow),
    ],
)
def test_two_then_four_then_one_worker_equal_an_unbroken_run(job_for, family, method, layout):
    job = job_for(family)
    settings = [*RUN, *method, "train.weight_decay=0.1"]
    unbroken = train_on(1, job, *settings, "name=unbroken")
    assert train_on(2, job, *settings, task=StopAfter(2)).metrics is None
    second = train_on(4, job, *settings, f"parallel={{context: 2, {layout}}}", "train.recompute=all", task=StopAfter(5))
    assert kept_steps(second.folder) == [2, 5]
    run = train_on(1, job, *settings)
    assert "Resuming after step 5" in run.notices
    for line, expected in zip(figures(run), figures(unbroken), strict=True):
        assert line == pytest.approx(expected, rel=1e-4)
    kind = "adapter" if method else "model"
    assert reference.distance(weights_of(run.folder, kind), weights_of(unbroken.folder, kind)) < 1e-4


def test_a_lora_checkpoint_holds_the_adapter_alone_and_names_its_base(job_for):
    job = job_for("llama")
    (checkpoint,) = (train_on(1, job, LORA).folder / "checkpoints").iterdir()
    names = torch.distributed.checkpoint.FileSystemReader(checkpoint).read_metadata().state_dict_metadata
    assert len(names) == 4 * 28 and all(".lora_" in name for name in names)
    base = json.loads((checkpoint / "checkpoint.json").read_text())["base"]
    assert base["location"] == job["model"]["path"] and base["fingerprint"].startswith("files ")


def _flip(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.cases(ci=2)
@pytest.mark.parametrize(
    ("file", "harm", "message"),
    [
        ("__1_0.distcp", lambda path: path.unlink(), "__1_0.distcp is missing"),
        ("__0_0.distcp", lambda path: path.write_bytes(path.read_bytes()[:1000]), "__0_0.distcp has 1,000 of"),
        ("__1_0.distcp", _flip, "__1_0.distcp does not match its checksum"),
        ("checkpoint.json", lambda path: path.write_text("{"), "checkpoint.json can't be read"),
    ],
)
def test_a_damaged_checkpoint_is_skipped_for_the_one_before(job_for, file, harm, message):
    job = job_for("llama")
    unbroken = train_on(2, job, *RUN, "name=unbroken")
    folder = train_on(2, job, *RUN, "checkpoint.every=2", task=StopAfter(4)).folder
    harm(next(folder.glob("checkpoints/step-000004-*")) / file)
    run = train_on(2, job, *RUN)
    assert message in run.notices and "Resuming after step 2" in run.notices
    assert_identical(run, unbroken)
    assert kept_steps(folder) == [2, 8]


def _overflowing(spec, host):
    """The first step overflows."""
    step = Updater.step

    def noting(updater, *arguments):
        if not any(is_step(event, 1) for event in host.events):
            updater.optimizer.parameters[0].grad.mul_(torch.inf)
        return step(updater, *arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Updater, "step", noting)
        return StopAfter(2)(spec, host)


def test_the_loss_scale_and_the_count_of_skipped_steps_survive(job_for):
    job, settings = job_for("llama"), ["train.precision=fp16", "train.steps=4"]
    assert train_on(1, job, *settings, task=_overflowing).lines[0]["grad_norm"] is None
    run = train_on(2, job, "train.precision=auto", "train.steps=4")
    manifest = json.loads(next(run.folder.glob("checkpoints/step-000004-*/checkpoint.json")).read_text())
    assert manifest["loss_scale"] == {"value": 2048, "steps_since_change": 3}
    assert run.metrics["skipped_steps"] == 1


def test_a_run_that_diverges_keeps_its_last_good_checkpoint(job_for, tmp_path):
    with pytest.raises(RunError, match="not finite at step"):
        train_on(2, job_for("gpt2"), "train.steps=30", "checkpoint={every: 1, keep: 1}", task=_poisoned_by_step_3)
    assert kept_steps(tmp_path / "runs/run")[-2:] == [2, 3]
    assert [line["loss"] is None for line in read_lines(tmp_path / "runs/run/metrics.jsonl")] == [False] * 3 + [
        True
    ] * 3


def _poisoned_by_step_3(spec, host):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("raytrain_app.training.loop.learning_rate", lambda _, step: 1e30 if step == 3 else 1e-3)
        return run_plainly(spec, host)


def _with_a_stuck_write(spec, host):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("raytrain_app.training.checkpoints.store.write_tensors", lambda *_: time.sleep(600))
        patch.setattr("raytrain_app.training.checkpoints.store._STORAGE_PATIENCE", 0.002)
        return run_plainly(spec, host)


def test_a_save_that_never_ends_ends_the_run(job_for):
    with pytest.raises(RunError, match=r"has not ended in 1\.2 s"):
        train_on(1, job_for("llama"), "train.steps=100000", "checkpoint.minutes=0.001", task=_with_a_stuck_write)


@pytest.mark.slow
def test_saving_by_the_clock(job_for):
    run = train_on(2, job_for("llama"), "train.steps=20", "checkpoint={minutes: 0.0001, keep: 99}")
    assert len(kept_steps(run.folder)) > 1 and kept_steps(run.folder)[-1] == 20


def test_an_old_attempt_that_is_still_alive_publishes_nothing(job_for, tmp_path):
    job, gate = job_for("llama"), tmp_path / "gate"
    with ThreadPoolExecutor(1) as pool:
        old = pool.submit(train_on, 1, job, *RUN, "checkpoint.every=3", task=HoldAt(5, gate))
        try:
            wait_until(lambda: gate.exists() and kept_steps(tmp_path / "runs/run") == [3])
            run = train_on(2, job, *RUN)
            before = {path: path.read_bytes() for path in run.folder.rglob("*") if path.is_file()}
        finally:
            gate.unlink(missing_ok=True)
        with pytest.raises(RunError, match="A newer attempt has taken over"):
            old.result()
    assert {path: path.read_bytes() for path in run.folder.rglob("*") if path.is_file()} == before
    assert [line["step"] for line in run.lines] == list(range(1, 9)) and reference.load(run.folder / "model")
    assert yaml.safe_load((run.folder / "job.yaml").read_text())["parallel"]["workers"] == 2


def _with_another_torch(spec, host):
    versions = spec.record.versions | ({"torch": "2.0.0"} if dist.get_rank() == 3 else {})
    return run_plainly(replace(spec, record=replace(spec.record, versions=versions)), host)


def test_a_node_with_other_versions_is_named(job_for):
    with pytest.raises(JobError, match=r"Node node1 has torch 2\..*, but the command runs with 2\.0\.0"):
        train_on(4, job_for("llama"), task=_with_another_torch)


def test_a_checkpoint_from_a_later_format_asks_for_an_upgrade(job_for):
    job = job_for("llama")
    (manifest,) = train_on(1, job, *RUN, task=StopAfter(2)).folder.glob("checkpoints/*/checkpoint.json")
    manifest.write_text(manifest.read_text().replace('"format": 1', '"format": 2'))
    with pytest.raises(JobError, match="newer raytrain"):
        train_on(1, job, *RUN)
    assert manifest.exists()
