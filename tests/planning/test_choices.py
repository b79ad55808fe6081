import pytest

from raytrain_app import JobError, load_job
from raytrain_app.config.schema.parallel import ParallelSection
from raytrain_app.planning import choices
from raytrain_app.planning.choices import Hardware, Placement, fit_layout
from tests.support.jobs import spec_of
from tests.support.models import config_of


def job_with(*overrides):
    return load_job({"model": {"path": "m"}, "data": {"train": "t"}}, overrides)


@pytest.mark.parametrize(
    ("settings", "gpus", "expected"),
    [
        ({}, 0, Placement(1, "cpu")),
        ({"context": 2, "shard": 3}, 0, Placement(6, "cpu")),
        ({"context": 2}, 8, Placement(8, "cuda")),
        ({"device": "cpu", "workers": 5}, 8, Placement(5, "cpu")),
    ],
)
def test_placement(settings, gpus, expected):
    assert choices.choose_placement(ParallelSection(**settings), gpus, may_grow=False) == expected


def test_gpus_that_are_not_there_are_refused_unless_the_cluster_may_grow():
    wanted = ParallelSection(workers=4, device="cuda")
    assert choices.choose_placement(wanted, 0, may_grow=True) == Placement(4, "cuda")
    with pytest.raises(JobError, match="this machine has 2"):
        choices.choose_placement(wanted, 2, may_grow=False)
    with pytest.raises(JobError, match="3 does not divide 8 workers"):
        choices.choose_placement(ParallelSection(context=3), 8, may_grow=False)


@pytest.mark.parametrize(
    ("family", "device", "fast", "expected"),
    [
        ("llama", "cuda", [True, True], "bf16"),
        ("llama", "cuda", [True, False], "fp16"),
        ("t5", "cuda", [False], "fp32"),
        ("llama", "cpu", [True, False], "fp32"),
        ("llama", "cpu", [True], "bf16"),
    ],
)
def test_precision_suits_the_least_able_worker(family, device, fast, expected):
    workers = [Hardware("a", 8, device, each) for each in fast]
    assert choices.choose_precision("auto", config_of(family), workers) == expected


def test_bf16_is_refused_on_a_gpu_without_it():
    with pytest.raises(JobError, match="node old have no bf16"):
        choices.choose_precision("bf16", config_of("llama"), [Hardware("old", 8, "cuda", False)])


def test_workers_share_their_nodes_cores():
    a, b = Hardware("a", 8, "cpu", False), Hardware("b", 2, "cpu", False)
    assert [choices.choose_threads(ParallelSection(), mine, [a, a, b, b, b]) for mine in (a, b)] == [4, 1]


def test_learning_rates(job_for):
    cases = [("llama", []), ("llama", ["model.lora={}"]), ("t5", []), ("t5", ["train.learning_rate=1"])]
    specs = [spec_of(job_for(family), "train.learning_rate=auto", *settings) for family, settings in cases]
    assert [spec.job.train.learning_rate for spec in specs] == [2e-5, 2e-4, 3e-4, 1]


@pytest.mark.parametrize(
    ("nodes", "asked", "fitted"),
    [
        ("aaaabbbb", (4, 8), (4, 8)),
        ("aaabbb", (4, 4), (3, 3)),
        ("aaaabbb", (4, "all"), (1, "all")),
        ("aaaabb", (2, "node"), (2, 3)),
        ("aabb", (8, "node"), (4, "node")),
    ],
)
def test_an_elastic_layout_takes_the_largest_sizes_that_divide_the_workers(nodes, asked, fitted):
    parallel = ParallelSection(workers=[1, 8], context=asked[0], shard=asked[1])
    assert fit_layout(parallel, nodes) == {
        "workers": len(nodes),
        "context": fitted[0],
        "shard": fitted[1],
        "experts": 1,
    }


@pytest.mark.parametrize(("workers", "experts"), [(8, 8), (6, 2), (3, 1), (4, 4)])
def test_an_elastic_run_divides_its_experts_among_a_divisor_of_the_number_asked_for(workers, experts):
    assert fit_layout(ParallelSection(workers=[1, 8], experts=8), "a" * workers)["experts"] == experts
