"""In a small container, a lone worker trains without Ray."""

import os
import platform
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from raytrain_app import Callback, train
from raytrain_app.planning import host_memory
from raytrain_app.planning.tuning import Tuner
from raytrain_app.training import loop
from tests.support import reference
from tests.support.faults import weights_of
from tests.support.jobs import train_on

RUN = ["parallel.workers=1", "train.steps=40", "train.batch_size=2"]


def limit_memory(monkeypatch, folder, limit, used=0):
    (folder / "memory.max").write_text(f"{limit}\n")
    (folder / "memory.stat").write_text(f"anon {used}\n")
    monkeypatch.setattr(host_memory, "_CGROUP", folder)


def test_the_containers_limit_counts(monkeypatch, tmp_path):
    limit_memory(monkeypatch, tmp_path, 300 << 20, used=100 << 20)
    assert host_memory.free_host_memory() == 200 << 20 and host_memory.is_too_small_for_ray()
    limit_memory(monkeypatch, tmp_path, "max")
    assert host_memory.free_host_memory() > 300 << 20


@pytest.mark.slow
def test_a_lone_worker_trains_in_this_process_and_saves_on_ctrl_c(job_for, monkeypatch, tmp_path, capfd):
    class Interrupting(Callback):
        def on_step(self, step, metrics):
            if step == 2:
                os.kill(os.getpid(), signal.SIGINT)

    limit_memory(monkeypatch, tmp_path, 3 << 30)
    monkeypatch.setattr("raytrain_app.training.checkpoints.checkpointer._SECONDS_BETWEEN_ASKING", 0)
    job = job_for("llama")
    with pytest.raises(KeyboardInterrupt):
        train(job, RUN, callbacks=[Interrupting()])
    result = train(job, RUN)
    said = capfd.readouterr().err
    assert "Training in this process" in said and "Resuming after step 2" in said and "local Ray instance" not in said
    unbroken = train_on(1, job, *RUN, "name=unbroken")
    assert reference.distance(weights_of(Path(result.folder)), weights_of(unbroken.folder)) < 1e-6


@pytest.mark.release
def test_a_checkpoint_gives_a_lone_worker_its_retries_back(job_for, monkeypatch, tmp_path, capfd):
    failing = {2, 4}
    real = loop.accumulate_gradients

    def flaky(worker, examples, step, *arguments, **options):
        if step in failing:
            failing.remove(step)
            raise RuntimeError("CUDA error: unspecified launch failure")
        return real(worker, examples, step, *arguments, **options)

    limit_memory(monkeypatch, tmp_path, 3 << 30)
    monkeypatch.setattr(loop, "accumulate_gradients", flaky)
    monkeypatch.setattr(Tuner, "with_speed_settings", lambda _, each, *__: replace(each, saves_in_background=False))
    result = train(job_for("llama"), [*RUN, "train.steps=5", "checkpoint.every=1", "parallel.retries=1"])
    assert result.state == "finished" and capfd.readouterr().err.count("Retry 1 of 1") == 2


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the settings are glibc's")
@pytest.mark.parametrize(("command", "starts"), [("train", 2), ("plan", 1)])
def test_a_command_that_may_be_the_worker_starts_again_with_the_allocators_settings(command, starts):
    program = (
        "import os; print('started with', os.environ.get('GLIBC_TUNABLES'), flush=True); "
        "from raytrain_app.cli import main; main.is_too_small_for_ray = lambda: True; main.main()"
    )
    env = {name: value for name, value in os.environ.items() if name != "GLIBC_TUNABLES"}
    done = subprocess.run([sys.executable, "-c", program, command, "--help"], env=env, capture_output=True, text=True)
    assert done.returncode == 0 and done.stdout.count("started with") == starts
    assert ("tcache_count=0" in done.stdout) == (starts == 2)
