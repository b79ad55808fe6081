"""Real processes killed, frozen and signalled, under the command on a Ray of its own."""

import json
import re
import shutil
import signal
import subprocess

import psutil
import pytest
import torch

from raytrain_app import RunError, train
from raytrain_app.backends import tasks
from tests.support.cluster import Running, workers_of
from tests.support.commands import COMMAND, raytrain, write_job
from tests.support.faults import FreezeLoopThenRaise, kept_steps, weights_of
from tests.support.jobs import read_lines, train_on

pytestmark = pytest.mark.slow

RUN = ["train.steps=1000000", "train.batch_size=3", "data.shuffle=true", "model.config.resid_pdrop=0.1"]
LAYOUT = ["parallel.workers=2", "parallel.threads=1"]


@pytest.fixture
def job(job_for, tmp_path):
    return write_job(tmp_path / "job.yaml", job_for("gpt2"))


def test_one_run_through_every_kind_of_end_is_bit_identical(job, tmp_path):
    folder, arguments = tmp_path / "runs/job", [job, *RUN, *LAYOUT, "checkpoint.every=5"]
    with Running(tmp_path, *arguments, "parallel.retries=1") as first:
        first.wait_for("checkpoint saved")
        (folder / "ray.log").unlink()
        (folder / "ray.log").symlink_to("/dev/full")  # no failure can be logged
        workers_of(first.marked)[0].kill()
        first.wait_for("was killed, or lost its node. Retry 1 of 1", "Resuming", "checkpoint saved")
        workers_of(first.marked)[1].terminate()
        first.wait_for("Retry 1 of 1", "a worker is being preempted", "Resuming", "checkpoint saved")
        first.process.send_signal(signal.SIGHUP)
        first.process.terminate()  # as a login session that ends does
        assert first.process.wait(60) == 130 and first.marked.processes() == []
        assert (saved := kept_steps(folder)[-1]) == len(read_lines(folder / "metrics.jsonl"))
        assert "Traceback" not in first.said and f"saved up to step {saved} and stopped" in first.said
    (folder / "ray.log").unlink()
    with Running(tmp_path, *arguments) as second:
        second.wait_for("Resuming", "checkpoint saved")
        second.marked.kill()  # the whole cluster
    exported = json.loads(raytrain("export", folder).stdout)

    unbroken = train_on(2, job, *RUN, f"train.steps={exported['step']}", "name=unbroken")  # the rate is constant
    assert [line["loss"] for line in read_lines(folder / "metrics.jsonl")][: exported["step"]] == unbroken.losses
    torch.testing.assert_close(weights_of(exported["model"], ""), weights_of(unbroken.folder), rtol=0, atol=0)


@pytest.mark.release
def test_a_rank_that_stalls_is_named_within_the_deadline_and_the_budget_ends(job, tmp_path):
    with Running(tmp_path, job, *LAYOUT, "train.steps=1000000", "parallel.timeout=20", "parallel.retries=0") as run:
        run.wait_for("tokens/s")
        workers_of(run.marked)[1].send_signal(signal.SIGSTOP)
        assert run.process.wait(120) == 1 and run.marked.processes() == []
        assert re.match(r"Worker \d stalled for 20 s .*parallel\.retries \(0\) is used up", run.said.splitlines()[-1])


@pytest.mark.release
def test_a_lone_worker_that_freezes_or_loops_has_stalled_and_an_exception_is_not_retried(
    job, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(tasks, "run_training", FreezeLoopThenRaise(marks := tmp_path / "marks"))
    with pytest.raises(RunError, match=r"^Worker 0 failed: RuntimeError: mat1 and mat2 shapes") as raised:
        train(job, ["train.steps=9", "parallel.workers=1", "parallel.timeout=5"])
    retries = [line for line in capsys.readouterr().err.splitlines() if "Retry" in line]
    assert retries == [f"Worker 0 stalled for 5 s (parallel.timeout). Retry {number} of 3." for number in (1, 2)]
    assert "memory" not in str(raised.value).partition("See")[0]
    frozen, looping, raising = read_lines(marks)
    assert looping["time"] - frozen["time"] < 100 and raising["time"] - looping["time"] < 100
    assert not psutil.pid_exists(frozen["pid"]) or psutil.Process(frozen["pid"]).status() == psutil.STATUS_ZOMBIE


@pytest.mark.release
def test_running_out_of_memory_is_not_retried(job_for, tmp_path):
    job = write_job(tmp_path / "job.yaml", job_for("bloom", [(1_000_000, 1)]))  # unpacked, so its mask is square
    done = raytrain("train", job, "data.max_length=1000001")
    assert done.returncode == 1 and "Retry" not in done.stderr
    assert re.match(
        r"Worker 0 ran out of memory\. A worker needs about .*train\.micro_tokens", done.stderr.splitlines()[-1]
    )


@pytest.mark.release
def test_a_full_disk_leaves_the_earlier_checkpoint_usable(job, tmp_path):
    (small := tmp_path / "small").mkdir()
    script = 'mount -t tmpfs -o size=$1 none "$2" && d=$2 && shift 2 && "$@"; s=$?; cp -r "$d" "$d.copy"; exit $s'
    on_small_disk = ["unshare", "--mount", "--map-root-user", "sh", "-c", script, "sh", "1900k", small]
    if not shutil.which("unshare") or subprocess.run([*on_small_disk, "true"]).returncode:
        pytest.skip("needs a mount namespace")
    (tmp_path / "small.copy").rmdir()
    settings = [*LAYOUT, "train.steps=12", "checkpoint.every=3"]
    command = [*on_small_disk, *COMMAND, "train", job, *settings, f"storage={small}"]
    full = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert full.returncode == 1 and "No space left on device" in full.stderr.splitlines()[-1], full.stderr
    assert kept_steps(tmp_path / "small.copy/job") == [3]

    resumed = train_on(2, job, *settings, f"storage={tmp_path / 'small.copy'}")
    assert "Resuming after step 3" in resumed.notices and resumed.losses == train_on(2, job, *settings).losses
