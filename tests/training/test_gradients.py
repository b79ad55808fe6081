"""The layout never changes the loss or any gradient."""

from itertools import product

import pytest
import torch

from raytrain_app.parallel.layout import Layout
from tests.support.jobs import LORA, assert_step_is_exact, step_on
from tests.support.pairwise import pairwise_cases

FULL, ADAPTERS = (), (LORA,)

# Every distinct pair of context groups and shard groups on up to four workers. test_layout.py covers the other names
# for the same groups. Each shard size meets both methods.
LAYOUTS = [
    (1, 1, "all", FULL),
    (1, 1, "none", ADAPTERS),
    (2, 1, "all", ADAPTERS),
    (2, 1, "none", FULL),
    (2, 2, "context", FULL),
    (2, 2, "data", ADAPTERS),
    (3, 1, "node", FULL),
    (3, 1, 1, ADAPTERS),
    (3, 3, 3, ADAPTERS),
    (3, 3, "none", FULL),
    (4, 1, "all", FULL),
    (4, 1, "node", ADAPTERS),
    (4, 1, "context", FULL),
    (4, 2, "all", ADAPTERS),
    (4, 2, "data", FULL),
    (4, 2, "data", ADAPTERS),
    (4, 2, 2, FULL),
    (4, 2, "none", ADAPTERS),
    (4, 4, "all", FULL),
    (4, 4, 2, ADAPTERS),
    (4, 4, "none", FULL),
]


def test_the_cases_cover_every_distinct_layout():
    def groups(workers, context, shard):
        return repr(Layout.of(["a", "a", "b", "b"] if workers == 4 else ["a"] * workers, context, shard))

    every = {
        groups(workers, context, shard)
        for workers, context, shard in product(range(1, 5), range(1, 5), ["node", "data", "context", 1, 2, 3, 4])
        if workers % context == 0 and (isinstance(shard, str) or workers % shard == 0)
    }
    assert {groups(*case[:3]) for case in LAYOUTS} == every and len(every) == 19


@pytest.mark.cases(fast=3, ci=9)
@pytest.mark.parametrize(("workers", "context", "shard", "method"), LAYOUTS)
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


SOME_LAYOUTS = [(1, 1, "all"), (2, 2, "all"), (3, 3, "none"), (4, 2, "data")]


@pytest.mark.cases(fast=2, ci=4)
@pytest.mark.parametrize(
    ("family", "layout", "method"), pairwise_cases(["gpt2", "t5", "flan-t5"], SOME_LAYOUTS, [FULL, ADAPTERS])
)
def test_gpt2_and_t5_equal_the_reference(job_for, family, layout, method):
    workers, context, shard = layout
    settings = [f"parallel.context={context}", f"parallel.shard={shard}", "train.micro_tokens=48"]
    assert_step_is_exact(workers, job_for(family), *settings, *method)


@pytest.mark.cases(fast=1)
@pytest.mark.parametrize(("family", "micro_tokens"), [("llama", 1), ("t5", 1), ("gpt2", 17), ("t5", 4096)])
def test_micro_tokens_changes_nothing(job_for, family, micro_tokens):
    assert_step_is_exact(4, job_for(family), "parallel.context=2", f"train.micro_tokens={micro_tokens}")


@pytest.mark.cases(fast=1, ci=4)
@pytest.mark.parametrize("family", ["llama", "t5"])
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


MEMORY_SETTINGS = [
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
]


@pytest.mark.cases(fast=3, ci=8)
@pytest.mark.parametrize(
    ("family", "settings", "method"), pairwise_cases(["llama", "t5"], MEMORY_SETTINGS, [FULL, ADAPTERS])
)
def test_memory_settings_change_nothing(job_for, family, settings, method):
    attention = {"llama": "LlamaAttention", "t5": "T5Attention"}[family]
    settings = [setting.format(attention=attention) for setting in settings]
    workers = 4 if "parallel.shard=2" in settings else 2  # only replicas need more
    assert_step_is_exact(workers, job_for(family), "parallel.context=2", "train.micro_tokens=48", *settings, *method)


@pytest.mark.cases(fast=1)
@pytest.mark.parametrize("family", ["gpt2", "t5"])
def test_dropout_is_on_follows_the_seed_and_survives_recomputation(job_for, family):
    job = job_for(family)
    job["model"]["config"] = {"gpt2": {"attn_pdrop": 0.3}, "t5": {"dropout_rate": 0.3}}[family]
    first, recomputed, reseeded = (
        step_on(2, job, "parallel.context=2", setting)[0] for setting in ("seed=0", "train.recompute=all", "seed=1")
    )
    assert first.loss == recomputed.loss != reseeded.loss
    torch.testing.assert_close(first.gradients, recomputed.gradients)
