"""A new objective, model kind, transform, batch source, optimizer or callback is one file and a line in a table."""

import json
import math
from contextlib import ExitStack, contextmanager
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from raytrain_app import Callback, JobError, load_job, plan, train
from raytrain_app.prepare.used_model.finished import FinishedRun
from raytrain_app.reporting import callbacks
from raytrain_app.storage.location import Location
from raytrain_app.tools.inference import prediction
from raytrain_app.tools.inference.task import PredictionTask
from raytrain_app.training.export.from_checkpoint import export_checkpoint
from tests.support import reference, toy_batches, toy_kind, toy_objective, toy_optimizer, toy_transform  # noqa: F401
from tests.support.faults import StopAfter
from tests.support.jobs import job_dict, read_lines, run_plainly, token_rows, train_on
from tests.support.models import VOCABULARY, save_model
from tests.support.ranks import on_ranks

LAYOUTS = {1: [], 4: ["parallel.context=2", "parallel.shard=2", "train.micro_tokens=32"]}


@contextmanager
def plugged_in(registered):
    with ExitStack() as patches:
        for each in registered():
            patches.enter_context(each)
        yield


def with_toy(registered, task, spec, host):
    with plugged_in(registered):
        return task(spec, host)


def train_with(toy, workers, job, *settings, task=run_plainly):
    with plugged_in(toy.registered):
        return train_on(workers, job, *settings, *LAYOUTS[workers], task=partial(with_toy, toy.registered, task))


def adamw(weights):
    return torch.optim.AdamW(weights, 1e-3, weight_decay=0)


def opening_log_probabilities(model, row):
    logits, labels = reference.logits_and_labels(model, row)
    opening = (labels != -100).nonzero()[:3, 0]
    return -F.cross_entropy(logits[opening], labels[opening], reduction="none")


def opening_score(model, row):
    return sum(value * 0.5**place for place, value in enumerate(opening_log_probabilities(model, row)))


def openings_loss(model, rows):
    return -sum(opening_score(model, row) for row in rows) / len(rows)


def train_plainly(job, loss_of, make_optimizer, steps, model=None):
    model, rows, losses = model or reference.load(job["model"]["path"]), read_lines(job["data"]["train"]), []
    optimizer = make_optimizer(model.parameters())
    for _ in range(steps):
        losses.append(loss_of(model, rows))
        losses[-1].backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return model, [loss.item() for loss in losses]


@pytest.mark.parametrize("workers", LAYOUTS)
def test_a_toy_objective_has_its_own_settings_metrics_and_predictions(job_for, tmp_path, workers):
    job = job_for("llama")
    data, rows = job["data"]["train"], read_lines(job["data"]["train"])
    settings = ["objective=openings", "objective.tokens=3", "train.steps=4", f"data.eval={data}"]
    run = train_with(toy_objective, workers, job, *settings)

    model, losses = train_plainly(job, openings_loss, adamw, 4)
    assert run.losses == pytest.approx(losses, rel=1e-5)
    assert run.metrics["eval_bits"] == pytest.approx(openings_loss(model, rows).item() / math.log(2), rel=1e-5)
    first = [opening_log_probabilities(model, row)[0].exp().item() for row in rows]
    assert run.metrics["eval_first_token_probability"] == pytest.approx(sum(first) / len(rows), rel=1e-4)
    assert "Openings (tokens 3)" in (run.folder / "model/README.md").read_text()

    with plugged_in(toy_objective.registered):
        with pytest.raises(JobError, match=r"objective\.tokens: 0 is not valid; use a whole number above 0"):
            load_job(job, ["objective=openings", "objective.tokens=0"])
        finished = FinishedRun.open(str(run.folder))
        asked = finished.job_for_questions([f"parallel.workers={workers}"])
        prepared = prediction.prepare_prediction(finished, asked, data, lambda _: None, map)
        task = PredictionTask(prepared.parts, chooses_resharding=False)
        on_ranks(workers, with_toy, toy_objective.registered, task, prepared.spec)
        prediction.write_predictions(prepared, Location.of(tmp_path / "predicted.jsonl"))
    predicted = [row["prediction_opening"] for row in read_lines(tmp_path / "predicted.jsonl")]
    assert predicted == pytest.approx([opening_score(model, row).item() for row in rows], rel=1e-4)


@pytest.mark.parametrize("workers", LAYOUTS)
def test_a_toy_model_kind_has_its_own_inputs_and_export_files(tmp_path, workers):
    def ciphered_loss(model, rows):
        shifted = [row | {"input_ids": [(token + 3) % VOCABULARY for token in row["input_ids"]]} for row in rows]
        return reference.loss(model, shifted)

    job = job_dict(tmp_path, save_model(tmp_path / "base", "llama", cipher_shift=3), token_rows())
    run = train_with(toy_kind, workers, job, "train.steps=4")

    model, losses = train_plainly(job, ciphered_loss, adamw, 4)
    assert run.losses == pytest.approx(losses, rel=1e-5) and "unpacked" not in run.notices
    assert reference.distance(reference.load(run.folder / "model").state_dict(), model.state_dict()) < 1e-4
    assert json.loads((run.folder / "model/cipher.json").read_text()) == {"shift": 3}


@pytest.mark.parametrize("workers", LAYOUTS)
def test_loading_planning_and_exporting_follow_a_toy_transform(job_for, tmp_path, workers):
    job = job_for("llama")
    run = train_with(toy_transform, workers, job, "train.steps=4")
    with plugged_in(toy_transform.registered):
        planned = plan(job)
        again = export_checkpoint(str(run.folder), [], "last", str(tmp_path / "again"), lambda _: None)

    model = reference.load(job["model"]["path"])
    for layer in model.model.layers:
        layer.mlp.down_proj.requires_grad_(False)
    _, losses = train_plainly(job, reference.loss, adamw, 4, model)
    assert run.losses == pytest.approx(losses, rel=1e-5) and "The down projections are frozen." in run.notices
    assert planned.trained_parameters == model.num_parameters(only_trainable=True) < planned.parameters
    for export in (run.folder / "model", again["model"]):
        assert reference.distance(reference.load(export).state_dict(), model.state_dict()) < 1e-4


def test_a_toy_batch_source_keeps_its_state_across_a_resume_in_another_layout(job_for):
    job, sizes = job_for("llama"), iter(range(1, 6))
    train_with(toy_batches, 1, job, "train.steps=5", task=StopAfter(3))
    run = train_with(toy_batches, 4, job, "train.steps=5")

    _, losses = train_plainly(job, lambda model, rows: reference.loss(model, rows[: next(sizes)]), adamw, 5)
    assert "Resuming after step 3" in run.notices and run.losses == pytest.approx(losses, rel=1e-5)


@pytest.mark.parametrize(("first", "then"), [(1, 4), (4, 1)])
def test_a_toy_optimizer_equals_its_reference_and_resumes_in_another_layout(job_for, first, then):
    job, settings = job_for("llama"), ["train.optimizer=momentum", "train.learning_rate=0.1", "train.steps=6"]
    train_on(first, job, *settings, *LAYOUTS[first], task=StopAfter(3))
    run = train_on(then, job, *settings, *LAYOUTS[then])

    model, losses = train_plainly(job, reference.loss, lambda weights: torch.optim.SGD(weights, 0.1, momentum=0.9), 6)
    assert "Resuming after step 3" in run.notices and run.losses == pytest.approx(losses, rel=1e-5)
    assert reference.distance(reference.load(run.folder / "model").state_dict(), model.state_dict()) < 1e-5
    assert "SGD with momentum" in (run.folder / "model/README.md").read_text()
    assert plan(job, settings).checkpoint_bytes == 8 * model.num_parameters()


@pytest.mark.parametrize(("override", "known"), [("objective=dpi", "sft"), ("train.optimizer=lion", "adamw")])
def test_an_unknown_kind_is_refused(job_for, override, known):
    with pytest.raises(JobError, match=f"is not valid; use {known}"):
        load_job(job_for("llama"), [override])


HEARD = []


class Listening(Callback):
    """Stands both in raytrain's own table and among the caller's callbacks."""

    @contextmanager
    def around_run(self, job, folder, report):
        HEARD.append((self, "began"))
        yield
        HEARD.append((self, f"ended as {folder.result().state}"))

    def on_step(self, step, metrics):
        HEARD.append((self, f"step {step}"))

    def on_save(self, step):
        HEARD.append((self, f"saved {step}"))


@pytest.mark.slow
def test_raytrains_callbacks_and_the_callers_follow_a_run_alike(job_for, monkeypatch):
    monkeypatch.setattr(callbacks, "CALLBACKS", [f"{__name__}:Listening"])
    theirs = Listening()
    train(job_for("llama"), ["train.steps=2"], callbacks=[theirs])

    expected = ["began", "step 1", "step 2", "saved 2", "ended as finished"]
    assert [event for callback, event in HEARD if callback is theirs] == expected
    assert [event for callback, event in HEARD if callback is not theirs] == expected
