"""The layout never changes the loss or any gradient."""

import pytest
import torch

from tests.support.jobs import LORA, assert_step_is_exact, step_on

METHODS = pytest.mark.parametrize("method", [[], [LORA]], ids=["full", "lora"])


def layout_case(workers, context, shard):
    """Many names come to the same groups, so the quick suite leaves the repeats out."""
    is_quick = shard == "all" or (workers == 4 and (context == 2 or shard in (2, "none")))
    return pytest.param(workers, context, shard, marks=() if is_quick else pytest.mark.slow)


LAYOUTS = [
    layout_case(workers, context, shard)
    for workers in (1, 2, 3, 4)
    for divisors in [[n for n in range(1, workers + 1) if workers % n == 0]]
    for context in divisors
    for shard in ["all", "node", "data", "context", "none", *divisors]
]


@METHODS
@pytest.mark.parametrize(("workers", "context", "shard"), LAYOUTS)
def test_every_layout_equals_the_reference_and_holds_its_share(job_for, workers, context, shard, method):
    layout = [f"parallel.context={context}", f"parallel.shard={shard}", "train.micro_tokens=48"]
    steps = assert_step_is_exact(workers, job_for("llama"), *layout, *method)

    node = 2 if workers == 4 else workers
    ways = {"all": workers, "node": node, "data": workers // context, "context": context, "none": 1}.get(shard, shard)
    for kind in ("trainable", "frozen", "optimizer"):
        total = steps[0].total[kind]
        assert sum(step.held[kind] for step in steps) == total * workers // ways
        # A shard is whole rows, and LoRA's A has only three.
        assert max(step.held[kind] for step in steps) <= total / ways * (1.2 if method else 1.03)
    assert steps[0].total["optimizer"] == 2 * steps[0].total["trainable"] > 0


@METHODS
@pytest.mark.parametrize("family", ["gpt2", "t5", pytest.param("flan-t5", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("workers", "context", "shard"), [(1, 1, "all"), (4, 1, 2), (4, 2, "all"), (4, 2, "data"), (4, 4, "none")]
)
def test_gpt2_and_t5_equal_the_reference(job_for, family, workers, context, shard, method):
    layout = [f"parallel.context={context}", f"parallel.shard={shard}", "train.micro_tokens=48"]
    assert_step_is_exact(workers, job_for(family), *layout, *method)


@pytest.mark.parametrize("family", ["llama", "gpt2", "t5"])
@pytest.mark.parametrize("micro_tokens", [1, 17, 4096])
def test_micro_tokens_changes_nothing(job_for, family, micro_tokens):
    assert_step_is_exact(4, job_for(family), "parallel.context=2", f"train.micro_tokens={micro_tokens}")


@pytest.mark.parametrize("family", ["llama", "gpt2", "t5"])
@pytest.mark.parametrize(
    ("shapes", "context"),
    [([(60, 2)], 2), ([(7, 9)], 1), ([(7, 9), (1, 1), (20, 3)], 1), ([(1, 1)], 4)],
    ids=["a slice without targets", "1 row", "3 rows", "fewer tokens than peers"],
)
def test_ranks_with_nothing_to_do_add_zero(job_for, family, shapes, context):
    assert_step_is_exact(4, job_for(family, shapes), f"parallel.context={context}")


def test_labels_need_not_be_the_inputs_and_may_have_gaps(job_for):
    rows = [{"input_ids": [5, 6, 7, 8, 9, 10], "labels": [99, 20, -100, 21, -100, 22]}, {"input_ids": [9, 8, 7]}]
    assert_step_is_exact(2, job_for("llama", rows=rows), "parallel.context=2")


def test_t5_labels_with_gaps_feed_the_decoder_as_transformers_does(job_for):
    rows = [{"input_ids": [5, 6, 7], "labels": [20, -100, 21, 22, -100]}, {"input_ids": [9], "labels": [8]}]
    assert_step_is_exact(2, job_for("t5", rows=rows), "parallel.context=2")


@pytest.mark.parametrize(
    ("family", "method"),
    [
        pytest.param("llama", [], id="llama-full"),
        pytest.param("t5", [LORA], id="t5-lora"),
        pytest.param("llama", [LORA], id="llama-lora", marks=pytest.mark.slow),
        pytest.param("t5", [], id="t5-full", marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize(
    "settings",
    [
        ["train.recompute=all"],
        ["train.recompute=2", "parallel.reshard=false"],
        ["parallel.wrap=1000"],
        ["parallel.wrap=1", "train.recompute=all"],
        ["parallel.wrap=[Linear]"],
        ["parallel.wrap=[{attention}]", "train.recompute=all"],
        ["parallel.wrap=1000000000"],
        ["parallel.offload=true"],
        ["parallel.reshard=step", "train.recompute=2"],
        ["parallel.reshard=step", "parallel.shard=2", "parallel.offload=true"],
    ],
    ids=" ".join,
)
def test_memory_settings_change_nothing(job_for, family, settings, method):
    attention = {"llama": "LlamaAttention", "t5": "T5Attention"}[family]
    settings = [setting.format(attention=attention) for setting in settings]
    assert_step_is_exact(4, job_for(family), "parallel.context=2", "train.micro_tokens=48", *settings, *method)


@pytest.mark.parametrize("family", ["gpt2", "t5"])
def test_dropout_is_on_follows_the_seed_and_survives_recomputation(job_for, family):
    job = job_for(family)
    job["model"]["config"] = {"gpt2": {"attn_pdrop": 0.3}, "t5": {"dropout_rate": 0.3}}[family]
    first, recomputed, reseeded = (
        step_on(2, job, "parallel.context=2", setting)[0] for setting in ("seed=0", "train.recompute=all", "seed=1")
    )
    assert first.loss == recomputed.loss != reseeded.loss
    torch.testing.assert_close(first.gradients, recomputed.gradients)
