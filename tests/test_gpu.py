"""`pytest -m gpu`. These need CUDA, but neither Ray nor datasets. Layouts run as far as there are GPUs."""

import shutil
import subprocess
import sys

import pytest
import torch

from raytrain_app.model.attention import fused
from tests.support import reference
from tests.support.faults import StopAfter
from tests.support.jobs import LORA, assert_step_is_exact, read_lines, step_on, train_on
from tests.training.test_precision import HALF, assert_as_near_as_autocast

GPUS = torch.cuda.device_count()
LAYOUTS = [(1, 1), (2, 1), (2, 2), (4, 2)]


def on_gpus(test):
    return pytest.mark.gpu(pytest.mark.skipif(not GPUS, reason="needs CUDA")(test))


def needs(workers):
    if workers > GPUS:
        pytest.skip(f"needs {workers} GPUs")


@on_gpus
@pytest.mark.parametrize("dtype", HALF.values())
@pytest.mark.parametrize("head_dim", [16, 64, 128])
def test_the_fused_kernel_agrees_with_the_portable_one(dtype, head_dim):
    assert fused.fault(torch.device("cuda"), dtype, head_dim) is None


@on_gpus
@pytest.mark.parametrize("settings", [[], [LORA], ["parallel.offload=true", "train.recompute=all"]], ids=str)
@pytest.mark.parametrize("family", ["llama", "gpt2", "t5", "mistral", "gemma2"])
@pytest.mark.parametrize(("workers", "context"), LAYOUTS)
def test_fp32_equals_the_reference(job_for, family, workers, context, settings):
    needs(workers)
    assert_step_is_exact(workers, job_for(family), f"parallel.context={context}", *settings, device="cuda")


@on_gpus
@pytest.mark.parametrize("precision", HALF)
@pytest.mark.parametrize("family", ["llama", "gpt2", "mistral"])
@pytest.mark.parametrize(("workers", "context"), LAYOUTS)
def test_half_precision_is_about_as_near_as_autocast(job_for, family, workers, context, precision):
    needs(workers)
    job = job_for(family)
    step = step_on(workers, job, f"parallel.context={context}", f"train.precision={precision}", device="cuda")[0]
    assert_as_near_as_autocast(job, step, precision)


@on_gpus
@pytest.mark.parametrize("settings", [[], [LORA], ["parallel.offload=true"]], ids=str)
def test_a_whole_run_uses_the_fused_kernel_and_exports_what_it_trained(job_for, settings):
    job = job_for("llama")
    job["data"]["eval"] = job["data"]["train"]
    job["eval"] = {"metrics": ["exact_match"], "max_new_tokens": 4}
    run = train_on(min(GPUS, 2), job, "train.precision=auto", "train.steps=5", "profile=3", *settings, device="cuda")
    assert "Warning" not in run.notices and run.losses[-1] < run.losses[0]
    assert "ms" in run.notices.partition("is traced")[2] and 0 < run.metrics["mfu"] < 1
    assert (run.metrics["communication_share"] > 0) == (GPUS > 1)
    exported = reference.loss(reference.load(run.folder / "model"), read_lines(job["data"]["train"]))
    assert run.metrics["eval_loss"] == pytest.approx(exported.item(), rel=1e-2)


@on_gpus
@pytest.mark.parametrize("settings", [[], [LORA], ["parallel.offload=true"]], ids=str)
def test_a_run_resumes_from_a_background_save_and_from_a_blocking_one(job_for, settings):
    job, settings = job_for("llama"), ["train.steps=6", "checkpoint.every=2", *settings]
    unbroken = train_on(1, job, *settings, "name=unbroken", device="cuda")
    folder = train_on(min(GPUS, 2), job, *settings, device="cuda", task=StopAfter(3)).folder
    shutil.rmtree(next(folder.glob("checkpoints/step-000003-*")))
    assert "Resuming after step 2" in train_on(min(GPUS, 4), job, *settings, device="cuda", task=StopAfter(4)).notices
    run = train_on(1, job, *settings, device="cuda")
    assert "Resuming after step 4" in run.notices and run.losses == pytest.approx(unbroken.losses, rel=1e-4)


def test_the_gpu_tests_are_collected_without_ray_or_datasets(pytestconfig):
    hide = "import sys, pytest; sys.modules.update(ray=None, datasets=None); "
    command = [sys.executable, "-c", hide + "sys.exit(pytest.main(['-m', 'gpu', '--collect-only', '-q']))"]
    done = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert done.returncode == 0 and "test_the_fused_kernel_agrees" in done.stdout, done.stdout
