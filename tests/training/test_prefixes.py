"""Shared prefixes are computed once, and change no loss or gradient."""

import random

import pytest

from raytrain_app import load_job, plan
from raytrain_app.backends.tasks import start_worker
from raytrain_app.training.loop import accumulate_gradients
from tests.support import reference
from tests.support.jobs import LORA, assert_step_is_exact, spec_of, train_on
from tests.support.models import VOCABULARY
from tests.support.ranks import on_ranks


def tokens(count, generator=random.Random(0)):  # noqa: B008
    return [generator.randrange(5, VOCABULARY) for _ in range(count)]


def row(prompt, reply, after=()):
    return {"input_ids": [*prompt, *reply, *after], "labels": [-100] * len(prompt) + reply + [-100] * len(after)}


SYSTEM, ONE, OTHER, QUESTION, REPLY = (tokens(count) for count in (13, 21, 9, 4, 6))
NESTED = [
    row(SYSTEM + ONE + QUESTION, REPLY),
    row(SYSTEM + OTHER, tokens(17)),
    row(SYSTEM + ONE + tokens(3), tokens(2), after=tokens(3)),
    row(tokens(5), tokens(8)),  # nothing in common
    row(SYSTEM + ONE + QUESTION, REPLY),  # a duplicate
    row(SYSTEM + ONE + QUESTION, REPLY[:3] + tokens(5)),  # parts within its targets
    row(SYSTEM + ONE + QUESTION + REPLY + tokens(2), tokens(4)),  # goes on from another's end
    row(SYSTEM[:1], SYSTEM[1:] + ONE[:5]),  # its targets are the others' prompt
    {"input_ids": SYSTEM, "labels": tokens(13)},  # the same tokens with other targets
    row(SYSTEM + OTHER, tokens(1)),
]


@pytest.mark.cases(fast=1)
@pytest.mark.parametrize("method", [[], [LORA]], ids=["full", "lora"])
@pytest.mark.parametrize(
    ("workers", "context", "micro_tokens"), [(1, 1, 4096), (2, 1, 64), (3, 3, 4096), (4, 2, 32), (4, 4, 4096)]
)
def test_nested_prefixes_equal_the_reference(job_for, workers, context, micro_tokens, method):
    settings = [f"parallel.context={context}", f"train.micro_tokens={micro_tokens}", *method]
    steps = assert_step_is_exact(workers, job_for("llama", rows=NESTED), *settings)
    assert steps[0].shares_prefixes is True  # a fault that the probe sees would leave the step exact, but unpacked


@pytest.mark.cases(fast=1)
@pytest.mark.parametrize("family", ["gpt2", "mistral", "gemma2", "mixtral", "bloom"])
def test_learned_positions_windows_caps_experts_and_unpacked_models(job_for, family):
    settings = [f"parallel.context={1 if family == 'bloom' else 2}", "train.recompute=2", "train.share_prefixes=true"]
    steps = assert_step_is_exact(2, job_for(family, rows=NESTED), *settings)
    assert steps[0].shares_prefixes is (family != "bloom")


def tokens_computed(spec, host):
    worker, counts = start_worker(spec, host), []
    worker.engine.model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: counts.append(ids[0].numel()))
    accumulate_gradients(worker, spec.train.take(range(len(spec.train))), 1)
    return sum(counts)


@pytest.mark.parametrize(
    ("family", "settings", "is_shared"),
    [
        ("llama", [], True),
        ("llama", ["train.share_prefixes=false"], False),
        ("llama", ["model.config={attention_dropout: 0.1}"], False),
        ("llama", ["model.lora={dropout: 0.1}"], False),
        ("gpt2", ["model.config={resid_pdrop: 0.1}"], False),
        ("gpt2", ["model.config={resid_pdrop: 0.1}", "train.share_prefixes=true"], True),
        ("mixtral", ["model.config={router_jitter_noise: 0.1}"], False),
    ],
)
def test_a_prefix_is_computed_once_unless_training_is_random(job_for, family, settings, is_shared):
    job = job_for(family, rows=[row(ONE, [first, 7, 7]) for first in (10, 11, 12)])
    computed = on_ranks(1, tokens_computed, spec_of(job, "parallel.workers=1", *settings))
    assert computed == [21 + 3 * 2 if is_shared else 3 * 24]
    assert plan(job, settings).settings["train.share_prefixes"] is is_shared


def test_a_run_and_its_evaluation_equal_the_reference_and_count_the_examples_own_tokens(job_for):
    job = job_for("llama", rows=NESTED)
    trained = train_on(2, job, "train.steps=3", f"data.eval={job['data']['train']}")
    expected = reference.train(model := reference.load(job["model"]["path"]), [NESTED] * 3, [1e-3] * 3)
    assert trained.losses == pytest.approx([loss for loss, _ in expected], rel=1e-5)
    assert trained.metrics["eval_loss"] == pytest.approx(reference.loss(model, NESTED).item(), rel=1e-5)
    assert trained.lines[0]["tokens"] == sum(len(each["input_ids"]) for each in NESTED)
    assert load_job(trained.folder / "job.yaml").train.share_prefixes is True and "sharing prefixes" in trained.notices


def test_auto_takes_larger_micro_batches_only_where_they_save_repeating_a_prefix(job_for):
    def chosen(prefix):
        job = job_for("llama", rows=[row(prefix + tokens(250 - len(prefix)), [7]) for _ in range(64)])
        return plan(job, ["train.batch_size=64", "parallel.device=cpu"]).settings["train.micro_tokens"]

    assert chosen(tokens(5)) == 2048 < chosen(tokens(200))
