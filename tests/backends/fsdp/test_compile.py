"""`train.compile`. Most cases trace and differentiate as torch.compile does, but leave out its slow code generation."""

import random
import time
from contextlib import contextmanager
from dataclasses import dataclass
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch._dynamo.testing import CompileCounterWithBackend

from raytrain_app import JobError, load_job, plan
from raytrain_app.backends.fsdp import compile_trial
from raytrain_app.backends.tasks import start_worker
from raytrain_app.model.transforms import compiling
from raytrain_app.training.loop import accumulate_gradients
from tests.planning.llamas import llama_job
from tests.support import reference
from tests.support.cuda_branch import KERNELS, cuda_branch
from tests.support.jobs import (
    LORA,
    assert_step_is_exact,
    example_of,
    one_step,
    run_plainly,
    spec_of,
    step_on,
    token_rows,
    train_on,
)
from tests.support.ranks import on_ranks
from tests.training.test_prefixes import NESTED

ON = "train.compile=true"


@contextmanager
def compiling_with(backend):
    torch.compiler.reset()
    with patch.object(compiling, "_BACKEND", {"backend": backend}):
        yield


@dataclass
class Traced:
    task: object

    def __call__(self, *args):
        with compiling_with("aot_eager"):
            return self.task(*args)


def differing_steps(pair):
    """Of 1 to 9 examples, some with a prefix in common and some not."""
    generator = random.Random(0)
    for seed in range(50):
        shapes = [(generator.randint(3, 40), generator.randint(4, 30)) for _ in range(generator.randint(1, 9))]
        rows = token_rows(shapes, pair, seed)
        for row in rows[: seed % 4]:
            row["input_ids"][:3] = [5, 6, 7]
        yield [example_of(**row, pair=pair) for row in rows]


def count_graphs(spec, host):
    counter = CompileCounterWithBackend("aot_eager")
    with compiling_with(counter), cuda_branch() as flash_calls:
        worker = start_worker(spec, host)
        at_start, calls = counter.frame_count, worker.engine.compiler.calls
        for step, examples in enumerate(differing_steps(spec.source.config().is_encoder_decoder)):
            accumulate_gradients(worker, examples, step)
        compiler = worker.engine.compiler
        return at_start, counter.frame_count, compiler.fault, compiler.calls - calls, bool(flash_calls)


@pytest.mark.release
@pytest.mark.parametrize(
    ("family", "workers", "settings", "kinds", "calls"),
    [
        ("llama", 2, [LORA, "parallel.context=2", "train.recompute=2"], 1, 3),
        ("gemma2", 1, [], 2, 3),  # with a window, and without
        # The first block of the encoder and of the decoder holds the position bias, and the others don't.
        ("t5", 1, ["model.config={dropout_rate: 0.1}"], 4, 5),
    ],
)
def test_each_kind_of_block_is_one_graph_for_50_differing_packs(job_for, family, workers, settings, kinds, calls):
    """A graph break would be a fault, since blocks are compiled with `fullgraph`. One more graph is the head's."""
    spec = spec_of(job_for(family), ON, "train.precision=bf16", f"parallel.workers={workers}", *settings)
    for *found, compiled_calls, used_flash in on_ranks(workers, count_graphs, spec):
        assert found == [kinds + 1, kinds + 1, None]
        assert compiled_calls >= 50 * calls - 2  # a slice with one target leaves the head eager
        assert used_flash == (family == "llama" and KERNELS.flash)


@pytest.mark.slow
def test_it_equals_the_reference_with_lora_recomputation_context_and_shared_prefixes(job_for):
    settings = [ON, LORA, "train.recompute=all", "parallel.context=2", "train.micro_tokens=32"]
    for step in assert_step_is_exact(2, job_for("llama", rows=NESTED), *settings, task=Traced(one_step)):
        assert step.shares_prefixes and step.compiled_calls > 6


@pytest.mark.release
@pytest.mark.parametrize(("balancing", "parts"), [(0, 2), (0.5, 1)])
def test_experts_compile_unless_their_routers_are_recorded_and_mixers_stay_eager(job_for, balancing, parts):
    job, balanced = job_for("qwen3.5-moe"), f"train.balancing_loss={balancing}"
    (eager,), (compiled,) = step_on(1, job, balanced), step_on(1, job, balanced, ON, task=Traced(one_step))
    reference.assert_equal(compiled, eager.loss, eager.gradients)
    assert compiled.compiled_calls == 2 * parts  # the head and the block with attention, in the trial and in the step


def wrong_code(graph, inputs):
    return lambda *args: [each * 1.01 if each.is_floating_point() else each for each in graph(*args)]


def no_compiler(graph, inputs):
    raise RuntimeError("no working C++ compiler found")


def crashing_code(graph, inputs):
    return lambda *args: 1 / 0


@dataclass
class RunWith:
    backend: object

    def __call__(self, spec, host):
        with compiling_with(self.backend):
            return run_plainly(spec, host)


def run_failing_in_step_2(spec, host):
    def backend(graph, inputs):
        return (no_compiler if is_stepping else lambda *_: graph)(graph, inputs)

    def on_event(event):
        nonlocal is_stepping
        if hasattr(event, "steps"):
            is_stepping = True
            torch.compiler.reset()

    is_stepping, host.on_event = False, on_event
    return RunWith(backend)(spec, host)


@pytest.mark.cases(ci=1)
@pytest.mark.parametrize(
    ("task", "setting", "cause"),
    [
        (RunWith(wrong_code), "seed=0", "% from eager's"),
        (RunWith(no_compiler), "seed=0", "no working C++ compiler"),
        (RunWith(crashing_code), "train.recompute=all", "division by zero"),
        (run_failing_in_step_2, "train.recompute=all", "no working C++ compiler"),
        (run_plainly, "parallel.wrap=[LlamaMLP]", "parallel.wrap: block"),
    ],
    ids=["wrong", "not built", "crashing", "later", "wrap"],
)
def test_on_any_failure_it_trains_in_eager_mode_and_says_so(job_for, task, setting, cause):
    job = job_for("llama")
    trained = train_on(1, job, ON, "train.steps=3", setting, task=task)
    (warning,) = (line for line in trained.notices.splitlines() if "Warning" in line)
    assert "training in eager mode" in warning and cause in warning
    assert trained.losses == pytest.approx(train_on(1, job, "train.steps=3", "name=eager").losses, rel=1e-5)


@dataclass
class FailingOn:
    ranks: set
    backend: object

    def __call__(self, spec, host):
        backend = self.backend if dist.get_rank() in self.ranks else lambda graph, _: graph
        with patch.object(compile_trial, "_SECONDS_TO_MEET", 3 if len(self.ranks) == 1 else 60):
            return RunWith(backend)(spec, host)


@pytest.mark.release
@pytest.mark.parametrize("task", [FailingOn({1}, no_compiler), FailingOn({0, 1}, crashing_code)], ids=["one", "both"])
def test_all_ranks_fall_back_if_none_is_left_in_a_collective(job_for, task):
    trained = train_on(2, job_for("llama"), ON, task=task)
    assert "training in eager mode" in trained.notices and len(trained.losses) == 1


@pytest.mark.release
def test_a_rank_that_crashes_alone_stops_the_run_without_waiting_for_the_timeout(job_for):
    started = time.monotonic()
    with pytest.raises(JobError, match=r"failed on rank 1, and not on all ranks \(.*division by zero.*compile=false"):
        train_on(2, job_for("llama"), ON, "parallel.timeout=200", task=FailingOn({1}, crashing_code))
    assert time.monotonic() - started < 150


@pytest.mark.release
def test_generated_code_trains_as_eager_does_and_evaluates_and_generates(job_for):
    job = job_for("llama", rows=NESTED)
    job["data"]["eval"], job["eval"] = job["data"]["train"], {"metrics": ["exact_match"], "max_new_tokens": 2}
    compiled, eager = (train_on(1, job, "train.steps=3", f"train.compile={on}", f"name={on}") for on in (True, False))
    assert (
        ", compiled" in compiled.notices
        and "training in eager" not in compiled.notices
        and "ompil" not in eager.notices
    )
    assert compiled.losses == pytest.approx(eager.losses, rel=1e-5)
    assert compiled.metrics["eval_loss"] == pytest.approx(eager.metrics["eval_loss"], rel=1e-5)
    assert load_job(compiled.folder / "job.yaml").train.compile is True


def test_auto_is_on_for_cuda_runs_that_are_long_enough(tmp_path):
    def compiles(steps, device):
        settings = ["model.config={num_hidden_layers: 2}", "data.max_length=4096", f"train.steps={steps}"]
        return plan(llama_job(tmp_path, "8B"), [*settings, f"parallel.device={device}"]).settings["train.compile"]

    assert (compiles(10_000, "cuda"), compiles(10, "cuda"), compiles(10_000, "cpu")) == (True, False, False)
