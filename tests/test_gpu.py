"""`pytest -m gpu`. These need CUDA, but neither Ray nor datasets. Layouts run as far as there are GPUs.

With RAYTRAIN_GPU_TESTS_ON=cpu they are rehearsed on one CPU worker, as `make test-all` does.
"""

import os
import shutil
import subprocess
import sys

import pytest
import torch

from raytrain_app.backends.fsdp.cuda import local_faults
from raytrain_app.backends.tasks import start_worker
from raytrain_app.parallel.sharding import local_shard
from raytrain_app.tools.check.generation import check_generator
from raytrain_app.training import loop
from tests.model.quantization import test_qlora
from tests.support import reference
from tests.support.faults import StopAfter
from tests.support.jobs import (
    LORA,
    assert_step_is_exact,
    job_dict,
    read_lines,
    spec_of,
    step_on,
    token_rows,
    train_on,
    write_rows,
)
from tests.support.models import config_of, save_model
from tests.support.ranks import on_ranks
from tests.training.test_precision import HALF, assert_as_near_as_autocast
from tests.training.test_prefixes import NESTED

DEVICE = os.environ.get("RAYTRAIN_GPU_TESTS_ON", "cuda")
GPUS = torch.cuda.device_count() if DEVICE == "cuda" else 1
LAYOUTS = [(1, 1), (2, 1), (2, 2), (4, 2)] if DEVICE == "cuda" else [(1, 1)]


def on_gpus(test):
    return pytest.mark.gpu(pytest.mark.skipif(not GPUS, reason="needs CUDA")(test))


def needs(workers):
    if workers > GPUS:
        pytest.skip(f"needs {workers} GPUs")


@pytest.mark.cases(ci=2)
@on_gpus
@pytest.mark.parametrize("dtype", HALF.values())
@pytest.mark.parametrize("head_dim", [16, 64, 128])
def test_the_fast_kernels_agree_with_the_portable_one(dtype, head_dim):
    faults = local_faults(config_of("llama", head_dim=head_dim), torch.device(DEVICE, 0), dtype)
    has_flash = DEVICE == "cuda" and torch.cuda.get_device_capability()[0] >= 8
    assert faults == {"bucketed": None} | ({"flash": None, "flash_sinks": None} if has_flash else {})


@pytest.mark.cases(ci=2)
@on_gpus
@pytest.mark.parametrize("settings", [[], [LORA], ["parallel.offload=true", "train.recompute=all"]], ids=str)
@pytest.mark.parametrize("family", ["llama", "gpt2", "t5", "mistral", "gemma2"])
@pytest.mark.parametrize(("workers", "context"), LAYOUTS)
def test_fp32_equals_the_reference(job_for, family, workers, context, settings):
    needs(workers)
    assert_step_is_exact(workers, job_for(family), f"parallel.context={context}", *settings, device=DEVICE)


@pytest.mark.cases(ci=1)
@on_gpus
@pytest.mark.parametrize("family", ["qwen3.5-moe", "nemotron-h", "gpt-oss-8", "llama4"])
@pytest.mark.parametrize(("workers", "context"), LAYOUTS)
def test_hybrids_and_divided_experts_equal_the_reference(job_for, family, workers, context):
    needs(workers)
    layout = [f"parallel.context={context}", f"parallel.experts={min(workers, 2)}"]
    assert_step_is_exact(workers, job_for(family), *layout, device=DEVICE)


@pytest.mark.cases(ci=1)
@on_gpus
@pytest.mark.parametrize("settings", [[], ["parallel.offload=true", "train.recompute=all"]], ids=str)
@pytest.mark.parametrize(("workers", "context"), LAYOUTS)
def test_qlora_equals_the_reference(job_for, workers, context, settings):
    needs(workers)
    test_qlora.assert_step_is_exact(workers, job_for("llama"), f"parallel.context={context}", *settings, device=DEVICE)


@pytest.mark.cases(ci=2)
@on_gpus
@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.parametrize("kind", ["adamw8bit", "muon"])
def test_an_optimizer_trains_as_it_does_on_the_cpu(tmp_path, kind, offload):
    job = job_dict(tmp_path, save_model(tmp_path / "base", "llama", intermediate_size=300), token_rows())
    settings = [f"train.optimizer={kind}", "train.steps=4"]
    on_cpu = train_on(1, job, *settings, "name=cpu")
    run = train_on(min(GPUS, 4), job, *settings, f"parallel.offload={offload}", device=DEVICE)
    assert run.losses == pytest.approx(on_cpu.losses, rel=1e-3) and run.losses[-1] < 0.99 * run.losses[0]


@pytest.mark.cases(ci=1)
@on_gpus
@pytest.mark.parametrize("precision", HALF)
@pytest.mark.parametrize("family", ["llama", "gpt2", "mistral", "gemma2", "t5"])
@pytest.mark.parametrize(("workers", "context"), LAYOUTS)
def test_half_precision_is_about_as_near_as_autocast(job_for, family, workers, context, precision):
    needs(workers)
    if (family, precision) == ("t5", "fp16"):
        pytest.skip("T5 refuses fp16")
    job = job_for(family)
    step = step_on(workers, job, f"parallel.context={context}", f"train.precision={precision}", device=DEVICE)[0]
    assert_as_near_as_autocast(job, step, precision)


@pytest.mark.cases(ci=1)
@on_gpus
@pytest.mark.parametrize("settings", [[], [LORA], ["parallel.offload=true"]], ids=str)
def test_a_whole_run_uses_the_fused_kernel_and_exports_what_it_trained(job_for, tmp_path, settings):
    job = job_for("llama")
    job["data"]["eval"] = write_rows(tmp_path / "eval.jsonl", token_rows(seed=1))
    job["eval"] = {"metrics": ["exact_match"], "max_new_tokens": 4}
    run = train_on(min(GPUS, 2), job, "train.precision=auto", "train.steps=5", "profile=3", *settings, device=DEVICE)
    warnings = [line for line in run.notices.splitlines() if "Warning" in line and "replies were cut" not in line]
    assert not warnings and run.losses[-1] < run.losses[0]
    assert "ms" in run.notices.partition("is traced")[2] and 0 < run.metrics["mfu"] < 1
    assert (run.metrics["communication_share"] > 0) == (GPUS > 1)
    exported = reference.loss(reference.load(run.folder / "model"), read_lines(job["data"]["eval"]))
    assert run.metrics["eval_loss"] == pytest.approx(exported.item(), rel=1e-2)


@pytest.mark.cases(ci=1)
@on_gpus
@pytest.mark.parametrize("settings", [[], [LORA], ["parallel.offload=true"]], ids=str)
def test_a_run_resumes_from_a_background_save_and_from_a_blocking_one(job_for, settings):
    job, settings = job_for("llama"), ["train.steps=6", "checkpoint.every=2", *settings]
    unbroken = train_on(1, job, *settings, "name=unbroken", device=DEVICE)
    folder = train_on(min(GPUS, 2), job, *settings, device=DEVICE, task=StopAfter(3)).folder
    shutil.rmtree(next(folder.glob("checkpoints/step-000003-*")))
    assert "Resuming after step 2" in train_on(min(GPUS, 4), job, *settings, device=DEVICE, task=StopAfter(4)).notices
    run = train_on(1, job, *settings, device=DEVICE)
    assert "Resuming after step 4" in run.notices and run.losses == pytest.approx(unbroken.losses, rel=1e-4)


@pytest.mark.cases(ci=1)
@on_gpus
@pytest.mark.parametrize(
    ("family", "settings"),
    [("llama", [LORA, "train.recompute=all"]), ("gemma2", []), ("t5", [])],
    ids=["llama", "gemma2", "t5"],
)
def test_a_compiled_step_is_about_as_near_as_autocast(job_for, family, settings):
    job, workers = job_for(family, rows=None if family == "t5" else NESTED), min(GPUS, 2)
    settings = [f"parallel.context={workers}", "train.compile=true", "train.precision=bf16", *settings]
    step = step_on(workers, job, *settings, device=DEVICE)[0]
    assert step.compiled_calls > 3
    assert_as_near_as_autocast(job, step, "bf16")


@pytest.mark.release
@on_gpus
def test_a_compiled_run_with_dropout_has_eagers_losses(job_for):
    job, settings = job_for("gpt2"), ["model.config={attn_pdrop: 0.1, resid_pdrop: 0.1}", "train.steps=3"]
    compiled = train_on(1, job, *settings, "train.compile=true", device=DEVICE)
    assert ", compiled" in compiled.notices and "Warning" not in compiled.notices
    eager = train_on(1, job, *settings, "name=eager", device=DEVICE)
    assert compiled.losses == pytest.approx(
        eager.losses, rel=1e-4 if DEVICE == "cuda" else 0.02
    )  # a CPU's masks differ


def checked_generator(spec, host):
    worker = start_worker(spec, host)
    return check_generator(worker), worker.generator.fallback


@pytest.mark.cases(ci=2)
@on_gpus
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", []),
        ("llama", [LORA, "model.quantize=nf4"]),
        ("llama", ["parallel.offload=true"]),
        ("gemma3", []),
        ("gpt-oss-8", []),
        ("t5", []),
        ("qwen3.5", []),
    ],
    ids=str,
)
def test_the_generator_agrees_with_plain_generate(job_for, family, settings, precision):
    settings = [f"train.precision={precision}", *settings]
    check, fallback = step_on(min(GPUS, 2), job_for(family), *settings, device=DEVICE, task=checked_generator)[0]
    assert check.ok and fallback is None, check


def steps_that_may_not_wait(spec, host):
    worker = start_worker(spec, host)
    updater, examples = loop.Updater.of(worker), spec.train.take(range(len(spec.train)))
    updater.step(loop.accumulate_gradients(worker, examples, 1), 1e-3)
    torch.cuda.set_sync_debug_mode("error")
    try:
        loop.accumulate_gradients(worker, examples, 2)
        updater.optimizer.sum_of_squares()
        updater.optimizer.step(0.5, 1e-3)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return all(local_shard(tensor).is_pinned() for tensor in updater.optimizer.state(copy=True)["model"].values())


@on_gpus
@pytest.mark.skipif(DEVICE != "cuda", reason="needs CUDA itself")
@pytest.mark.parametrize("family", ["llama", "t5"])
def test_nothing_but_the_update_waits_for_the_gpu_and_saves_are_pinned(job_for, family):
    spec = spec_of(job_for(family), "parallel.workers=1", "train.precision=bf16")
    assert on_ranks(1, steps_that_may_not_wait, spec, device=DEVICE) == [True]


@pytest.mark.release
def test_the_gpu_tests_are_collected_without_ray_or_datasets(pytestconfig):
    hide = "import sys, pytest; sys.modules.update(ray=None, datasets=None); "
    command = [sys.executable, "-c", hide + "sys.exit(pytest.main(['-m', 'gpu', '--collect-only', '-q']))"]
    env = os.environ | {"CI": ""}  # such a host skips the modules that need Ray
    done = subprocess.run(command, cwd=pytestconfig.rootpath, env=env, capture_output=True, text=True)
    assert done.returncode == 0 and "test_the_fast_kernels_agree" in done.stdout, done.stdout
