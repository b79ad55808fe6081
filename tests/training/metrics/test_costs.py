"""What a run measures of itself, and what it chooses for its memory."""

import gzip
import json
import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from unittest.mock import patch

import pytest
import torch.distributed as dist

from raytrain_app import JobError, load_job
from raytrain_app.backends.fsdp import starting
from raytrain_app.data.dataset import Examples
from raytrain_app.planning.estimates.memory import CPU_PROCESS_BYTES
from raytrain_app.training import loop
from raytrain_app.training.checkpoints.checkpointer import Checkpointer
from raytrain_app.training.metrics import meter
from tests.support.faults import StopAfter
from tests.support.jobs import run_plainly, spec_of, train_on

PAUSE = 1.0
SHARES = [f"{name}_share" for name in ("data", "compute", "communication", "checkpoint")]


def run_slowly(spec, host):
    """Step 2 waits for data, step 3 for its second rank, and step 4 comes after a slow checkpoint."""

    def slowed(owner, name, is_due):
        real = getattr(owner, name)
        return patch.object(owner, name, lambda *a, **k: (time.sleep(PAUSE * is_due()), real(*a, **k))[1])

    def steps_done():
        return len(rates)

    rates, learning_rate = [], loop.learning_rate
    with (
        patch.object(loop, "learning_rate", lambda *args: rates.append(learning_rate(*args)) or rates[-1]),
        slowed(Examples, "take", lambda: steps_done() == 1),
        slowed(loop, "accumulate_gradients", lambda: steps_done() == 2 and dist.get_rank() == 1),
        slowed(Checkpointer, "_begin", lambda: steps_done() == 3),
    ):
        return run_plainly(spec, host)


@pytest.mark.slow
def test_time_is_counted_where_it_was_spent(job_for):
    trained = train_on(2, job_for("llama"), "train.steps=4", "checkpoint.every=3", task=run_slowly)
    for line in trained.lines:
        assert sum(line[key] for key in SHARES) == pytest.approx(1, abs=1e-5) and 0 < line["mfu"] < 1
        assert line["tokens_per_second"] == pytest.approx(line["tokens"] / line["seconds"], abs=0.01)
    _, data, straggling, saving = (
        {key: line[key] * line["seconds"] / (1 - line["checkpoint_share"]) for key in SHARES} for line in trained.lines
    )
    assert data["data_share"] > 0.8 * PAUSE > 4 * straggling["data_share"]
    # One of the two ranks was busy, and the other waited for it, inside FSDP.
    assert min(straggling["communication_share"], straggling["compute_share"]) > 0.4 * PAUSE
    assert saving["checkpoint_share"] > 0.8 * PAUSE > straggling["checkpoint_share"]
    assert sum(trained.metrics[key] for key in SHARES) == pytest.approx(1, abs=1e-4)


def run_on_a_fast_device(spec, host):
    with patch.object(meter, "peak_flops", lambda *_: 1e18):
        return run_plainly(spec, host)


def test_a_tiny_share_of_the_peak_is_not_rounded_to_zero(job_for):
    assert 0 < train_on(1, job_for("llama"), "train.steps=2", task=run_on_a_fast_device).metrics["mfu"] < 1e-6


@dataclass
class WithMemory:
    mebibytes: int  # besides the process's own
    task: Callable = run_plainly

    def __call__(self, spec, host):
        free = (CPU_PROCESS_BYTES + (self.mebibytes << 20)) / 0.9 - CPU_PROCESS_BYTES
        with patch.object(starting, "free_memory", lambda _: free):
            return self.task(spec, host)


@pytest.mark.slow
def test_auto_follows_the_memory_that_there_is_and_never_changes_the_result(job_for):
    job = job_for("llama", [(100, 100)] * 16)
    ample, tight, short = (train_on(1, job, f"name={name}", task=WithMemory(name)) for name in (500, 6, 0))
    chosen = [load_job(each.folder / "job.yaml").train for each in (ample, tight, short)]
    assert (chosen[0].micro_tokens, chosen[0].recompute) == (2048, "none") and "may not fit" not in tight.notices
    assert chosen[1].micro_tokens < 2048 and f"micro_tokens {chosen[1].micro_tokens}, recompute" in tight.notices
    assert re.search(r"Warning: this may not fit\. A worker needs about 54\d MiB, with room for 540 MiB", short.notices)
    assert tight.losses == pytest.approx(ample.losses, rel=1e-5) == short.losses


@pytest.mark.slow
def test_a_resumed_run_keeps_its_choice_unless_it_no_longer_fits(job_for):
    job = job_for("llama", [(100, 100)] * 16)
    tasks = (WithMemory(500, StopAfter(1)), WithMemory(6, StopAfter(2)), WithMemory(500))
    sizes = [re.search(r"micro_tokens (\d+),", train_on(1, job, "train.steps=3", task=t).notices)[1] for t in tasks]
    assert sizes[0] == "2048" != sizes[1] == sizes[2]


@pytest.mark.slow
def test_chosen_steps_are_traced(job_for):
    job = job_for("llama")
    trained = train_on(2, job, "train.steps=3", "profile=[2]")
    (trace,) = (trained.folder / "profiles").iterdir()
    names = {event.get("name") for event in json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]}
    assert trace.name == "step-2.json.gz" and {"aten::mm", "FSDP::all_gather"} <= names
    assert len(re.findall(r"^ +[\d.]+% +[\d.]+ ms", trained.notices, re.MULTILINE)) == 10
    assert trained.losses == train_on(2, job, "train.steps=3", "name=plain").losses
    with pytest.raises(JobError, match="profile: the run has only 1 step"):
        spec_of(job, "name=other", "profile=2")
