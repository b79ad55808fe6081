"""The reference's log-probabilities, and the teacher."""

import gc
import math
import shutil
from functools import partial
from unittest.mock import patch

import pytest
import torch
from torch.distributed.fsdp import FSDPModule
from torch.utils._python_dispatch import TorchDispatchMode

from raytrain_app import JobError, plan
from raytrain_app.backends.tasks import run_evaluation, start_worker
from raytrain_app.model.loss import chunked as head
from raytrain_app.model.loss.root import ModelWithLoss
from raytrain_app.parallel.sharding import local_shard
from raytrain_app.prepare.run import prepare_run
from raytrain_app.prepare.used_model.finished import FinishedRun
from raytrain_app.reporting.events import INTERRUPTED, Predicted, Stopped
from raytrain_app.training import references
from raytrain_app.training.loop import accumulate_gradients
from tests.support import preferences, reference
from tests.support.faults import StopAfter
from tests.support.jobs import LORA, read_lines, run_plainly, spec_of, token_rows, train_on, write_rows
from tests.support.models import VOCABULARY, save_model
from tests.support.ranks import on_ranks

ROWS = preferences.pair_rows()
DPO = ["objective=dpo", "train.batch_size=7", "train.steps=3"]


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("other"), "qwen3", seed=1)


def expected_losses(model, start):
    def loss(model, rows):
        return preferences.dpo(model, start.requires_grad_(False), rows)

    return pytest.approx([value for value, _ in reference.train(model, [ROWS] * 3, [1e-3] * 3, loss=loss)], rel=5e-5)


def models_alive():
    """Counts the sharded models. Planning also makes a plain one, whose weights are placeholders."""
    return sum(issubclass(kind, ModelWithLoss) and issubclass(kind, FSDPModule) for kind in map(type, gc.get_objects()))


def with_one_model(spec, host):
    """Fails if a second model is alive when the run's own begins to train."""

    def check(event):
        if "learning rate" in getattr(event, "text", ""):
            assert models_alive() == before + 1

    gc.collect()
    before, host.on_event = models_alive(), check
    return run_plainly(spec, host)


def test_a_named_reference_is_used_and_freed_and_is_part_of_the_run(job_for, other):
    job = job_for("llama", rows=ROWS)
    run = train_on(3, job, *DPO, f"objective.reference={other}", task=with_one_model)
    assert run.losses == expected_losses(reference.load(job["model"]["path"]), reference.load(other))
    with pytest.raises(JobError, match=r"different run:\n  objective.reference: was"):
        train_on(1, job, *DPO)


@pytest.mark.cases(fast=1)
@pytest.mark.parametrize("method", [[], [LORA]], ids=["full", "adapter"])
def test_the_reference_is_the_earlier_run_in_init_from_also_for_a_later_evaluation(job_for, tmp_path, method):
    job = job_for("llama")
    earlier = train_on(1, job, "name=sft", "train.steps=2", "train.learning_rate=0.02", "export.dtype=fp32", *method)
    pairs = write_rows(tmp_path / "pairs.jsonl", ROWS)
    run = train_on(
        1, job, *DPO, f"data.train={pairs}", f"model.init_from={earlier.folder}", "export.dtype=fp32", *method
    )
    assert run.losses[0] == pytest.approx(math.log(2), abs=1e-6) and run.losses[2] < 0.68

    finished = FinishedRun.open(str(run.folder))
    evaluated = finished.job_of_export([f"data.eval={pairs}", "train.precision=fp32", "parallel.workers=3"])
    metrics = on_ranks(3, run_evaluation, prepare_run(evaluated, finished.folder, print, training=False))[0].metrics
    loss = preferences.dpo(reference.load(run.folder / "model"), reference.load(earlier.folder / "model"), ROWS)
    assert metrics["eval_loss"] == pytest.approx(loss.item(), rel=1e-4)


def counting(spec, host, stops=False):
    """Returns how many examples the reference scored, two pairs at a time, and the events."""
    counts, measure = [], references.log_probabilities
    host.reason = INTERRUPTED if stops else None

    def counted(worker, examples):
        counts.append(len(examples))
        return measure(worker, examples)

    with patch.object(references, "ROWS_PER_RANK", 2), patch.object(references, "log_probabilities", counted):
        events = run_plainly(spec, host)
    return sum(counts), events


def test_a_stopped_pass_is_continued_in_another_layout_and_no_row_is_scored_twice(job_for):
    job = job_for("llama", rows=ROWS)
    spec = spec_of(job, *DPO, "parallel.workers=1")
    with spec.folder.claim(spec.job, spec.record):
        ((first, events),) = on_ranks(1, partial(counting, stops=True), spec)
    assert first == 4 and events[-2:] == [Predicted(2, 7, "reference"), Stopped(0, INTERRUPTED)]
    spec = spec_of(job, *DPO, "parallel.workers=3")
    with spec.folder.claim(spec.job, spec.record):
        second, _ = on_ranks(3, counting, spec)[0]
    path = job["model"]["path"]
    losses = [line["loss"] for line in read_lines(spec.folder.metrics)]
    assert first + second == 14 and losses == expected_losses(reference.load(path), reference.load(path))


def test_a_stopped_kto_run_continues_after_an_eval_source_is_named(job_for, tmp_path):
    rows = preferences.verdict_rows()
    job, settings = job_for("llama", rows=rows), ["objective=kto", "train={batch_size: 4, steps: 3}"]
    first, second = (write_rows(tmp_path / f"eval-{half}.jsonl", rows[half::2]) for half in range(2))
    job["data"]["eval"] = [{"path": first}, {"path": second}]
    assert train_on(1, job, *settings, task=StopAfter(3)).metrics is None
    job["data"]["eval"][1]["name"] = "second"
    run, unbroken = train_on(1, job, *settings), train_on(1, job, *settings, "name=unbroken")
    assert "Resuming after step 2" in run.notices and run.losses == pytest.approx(unbroken.losses, rel=1e-5)
    assert run.metrics["eval_second_loss"] == pytest.approx(unbroken.metrics["eval_second_loss"], rel=1e-5)


def test_a_short_run_scores_only_its_own_rows(job_for):
    spec = spec_of(job_for("llama", rows=ROWS), "objective=dpo", "train={batch_size: 3, steps: 1}")
    with spec.folder.claim(spec.job, spec.record):
        assert on_ranks(1, counting, spec)[0][0] == 6


@pytest.mark.cases(fast=1, ci=2)
@pytest.mark.parametrize("damage", ["missing", "cut", "flipped"])
def test_a_lost_file_is_made_again_from_the_first_weights_not_the_checkpoint(job_for, damage):
    job = job_for("llama", rows=ROWS)
    file = train_on(1, job, *DPO, task=StopAfter(3)).folder / "reference.npz"  # the reference's pass counts as one
    content = bytearray(file.read_bytes())
    content[content.index(b"values.npy") + 200] ^= 1
    file.write_bytes(content[:300] if damage == "cut" else content)
    if damage == "missing":
        file.unlink()
    run = train_on(1, job, *DPO)
    assert "Computing the reference" in run.notices and "Resuming after step 2" in run.notices
    assert run.losses == expected_losses(*(reference.load(job["model"]["path"]) for _ in range(2)))
    assert not (train_on(1, job, "objective=simpo", fresh=True).folder / file.name).exists()


class _Widest(TorchDispatchMode):
    rows = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if type(result) is torch.Tensor and result.ndim > 1 and result.shape[-1] == VOCABULARY:
            is_weight = result.shape[0] == 48  # a transposed head
            self.rows = max(self.rows, 0 if is_weight else result.shape[:-1].numel())
        return result


def _distilled(spec, host):
    worker = start_worker(spec, host)
    with patch.object(head, "rows_in_a_chunk", lambda *_: 7), _Widest() as widest:
        accumulate_gradients(worker, spec.train.take(range(len(spec.train))), 1)
    teacher = list(worker.engine.teacher.model.model.layers.parameters())
    held = sum(local_shard(each).numel() for each in teacher) / sum(each.numel() for each in teacher)
    return widest.rows, held, any(each.requires_grad for each in worker.engine.teacher.parameters())


def test_the_teacher_is_frozen_and_sharded_and_no_logits_exist_whole(job_for, other):
    spec = spec_of(job_for("llama"), f"objective={{kind: distill, teacher: {other}}}", "parallel.workers=4")
    rows, held, is_trained = zip(*on_ranks(4, _distilled, spec), strict=True)
    assert max(rows) == 7 and held == pytest.approx([0.25] * 4, abs=0.02) and not any(is_trained)


@pytest.mark.parametrize("size", [VOCABULARY + 5, VOCABULARY + 21])
def test_heads_that_are_padded_to_different_sizes_can_be_compared(tmp_path, job_for, size):
    student = save_model(tmp_path / "student", "llama", vocab_size=VOCABULARY + 13)
    teacher = save_model(tmp_path / "teacher", "llama", seed=1, vocab_size=size)
    settings = [f"model.path={student}", f"objective={{kind: distill, teacher: {teacher}}}", "train.steps=1"]
    run, divergences = train_on(1, job_for("llama"), *settings), []
    for row in token_rows():
        (own, labels), (taught, _) = (
            reference.logits_and_labels(reference.load(path), row) for path in (student, teacher)
        )
        taught = taught[labels != -100, : VOCABULARY + 13].log_softmax(-1)
        own = own[labels != -100].log_softmax(-1)[:, : taught.shape[1]]
        divergences += (taught.exp() * (taught - own)).sum(1).tolist()
    assert run.lines[0]["kl"] == pytest.approx(sum(divergences) / len(divergences), rel=1e-5)


def test_an_unfit_teacher_is_refused_by_its_key(job_for, tiny, other, tmp_path):
    job, renumbered = job_for("llama"), shutil.copytree(other, tmp_path / "renumbered")
    file = renumbered / "tokenizer.json"
    file.write_text(file.read_text().replace("<|im_start|>", "<|turn|>"))
    short = save_model(tmp_path / "short", "gpt2", n_positions=16)
    for teacher, settings, message in [
        (renumbered, [], r"its vocabulary is not that .* lacks '<\|im_start\|>' as token 3"),
        (other, ["model.add_tokens=[<new>]"], "its vocabulary is not that"),
        (tiny("t5"), [], "its is_encoder_decoder differs"),
        (tmp_path / "absent", [], ".*absent is not a folder"),
        (short, [], "the data has an example of 63 tokens, but the model has 16 positions"),
    ]:
        with pytest.raises(JobError, match=f"^objective.teacher: {message}"):
            spec_of(job, "objective=distill", f"objective.teacher={teacher}", *settings)


def test_a_plan_counts_a_teacher_but_no_reference(job_for, other, tmp_path):
    job, device = job_for("llama"), {"device": "H100"}
    plain = plan(job, ["parallel.workers=2"], **device)
    taught = plan(job, ["parallel.workers=2", f"objective={{kind: distill, teacher: {other}}}"], **device)
    assert taught.memory_bytes["teacher"] == taught.peak_memory_bytes - plain.peak_memory_bytes
    assert taught.memory_bytes["teacher"] > reference.load(other).num_parameters() and taught.seconds > plain.seconds

    job = job_for("llama", rows=ROWS)
    dpo, simpo, reward = (plan(job, [f"objective={kind}"], **device) for kind in ("dpo", "simpo", "reward"))
    assert dpo.peak_memory_bytes == simpo.peak_memory_bytes and dpo.seconds / simpo.seconds == pytest.approx(
        4 / 3, 0.02
    )
    assert reward.parameters == dpo.parameters + 48 and reward.memory_bytes["logits"] < dpo.memory_bytes["logits"] / 10
