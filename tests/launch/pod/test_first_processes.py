"""A container's first process, around scripts that stand in for Ray and torchrun. The rehearsals run the real ones."""

import os
import shlex
import signal
import sys
import time

import psutil
import pytest

from raytrain_app.launch.pod import first_process, torchrun_node
from raytrain_app.launch.pod.endings import ENDING_FILE
from raytrain_app.launch.pod.error_log import ERROR_LOG
from tests.launch.kubernetes.jobs import objects_of
from tests.support.commands import Background, wait_until

_DRIVER = """
import signal, sys, time
signal.signal(signal.SIGHUP, lambda *_: (time.sleep(0.5), print("saved", flush=True), sys.exit(130)))
print("training", flush=True)
time.sleep(60)
"""


def started(tmp_path, module, *arguments, **env):
    command = [sys.executable if word == "python" else word for word in first_process.command_of(module)]
    return Background([*command, *arguments], tmp_path / "log", **env)


def ray_node(tmp_path, role, script):
    return started(tmp_path, "ray_node", role, KUBERAY_GEN_RAY_START_CMD=shlex.join(["bash", "-c", script]))


@pytest.mark.slow
def test_a_head_has_its_jobs_save_and_leaves_without_waiting_for_ray(tmp_path):
    job = shlex.join(["sh", "-c", f"{shlex.join([sys.executable, '-c', _DRIVER])}; echo the shell saw $?"])
    with ray_node(tmp_path, "head", f"trap '' TERM; RAY_JOB_CONFIG_JSON_ENV_VAR=x {job}; sleep 60") as head:
        head.wait_for("training")
        head.process.terminate()
        assert head.process.wait(30) == 143
        assert "saved\nthe shell saw 130" in head.said
        wait_until(lambda: not head.marked.processes(), 5)


@pytest.mark.release
def test_a_worker_passes_the_notice_on_and_stays_only_while_it_has_work(tmp_path):
    script = "trap 'echo notice' TERM; (exec -a ray::RayTrainWorker sleep 5; ) & (exec -a ray::IDLE sleep 60) & "
    with ray_node(tmp_path, "worker", f"{script} echo up; while true; do sleep 0.1; done") as worker:
        worker.wait_for("up")
        began = time.monotonic()
        worker.process.terminate()
        assert worker.process.wait(30) == 143
        assert "notice" in worker.said and 5 < time.monotonic() - began < 15


def test_a_signal_that_comes_while_python_starts_is_kept(tmp_path):
    with ray_node(tmp_path, "worker", "exec sleep 60") as worker:
        while psutil.Process(worker.process.pid).cmdline()[:1] != [sys.executable]:
            time.sleep(0.001)
        worker.process.terminate()
        assert worker.process.wait(30) == 143  # and not -15, which a first process would never get


@pytest.fixture
def torchrun(tmp_path, monkeypatch):
    """Returns the pod's exit code and torchrun's number of starts, given what it does at each start."""
    monkeypatch.setenv(ENDING_FILE, str(tmp_path / "ending"))
    monkeypatch.setattr(torchrun_node, "_SECONDS_BEFORE_RESTART", 0)
    monkeypatch.setattr(first_process, "_POLL_SECONDS", 0.01)
    handler = signal.getsignal(signal.SIGTERM)
    starts = tmp_path / "starts"
    starts.touch()

    def run(*scripts):
        cases = "".join(f"{number}) {script};; " for number, script in enumerate(scripts, 1))
        define = f"end() {{ printf $1 > ${ENDING_FILE}; }}; evict() {{ trap '' TERM; kill $PPID; sleep 0.1; }}"
        script = f"{define}; echo >> {starts}; case $(wc -l < {starts}) in {cases} esac"
        return torchrun_node.main(["sh", "-c", script]), starts.read_text().count("\n")

    yield run
    signal.signal(signal.SIGTERM, handler)


@pytest.mark.parametrize(
    ("scripts", "code"),
    [
        (["end FINISHED"], 0),
        (["exit 1"], 1),
        (["kill -9 $$"], 1),
        (["end FINISHED; exit 1"], 1),
        (["end INVALID; exit 1"], 2),
        (["end STOPPED"], 3),
        (["evict; end INTERRUPTED; exit 1"], 130),
        (["evict; exit 1"], 130),
        (["evict; end FINISHED; exit 1"], 0),
        (["end INTERRUPTED; exit 1"] * 5 + ["end FINISHED"], 0),
        (["end INTERRUPTED; exit 1", "exit 1"], 1),
    ],
)
def test_a_kubeflow_pod_says_how_it_ended_and_outlasts_the_eviction_of_another(torchrun, scripts, code):
    assert torchrun(*scripts) == (code, len(scripts))


@pytest.mark.parametrize(("ending", "again"), [("STOPPED", (3, 1)), ("INVALID", (2, 1)), ("FINISHED", (0, 2))])
def test_a_restarted_container_does_not_run_a_stopped_or_invalid_job_again(torchrun, ending, again):
    torchrun(f"end {ending}; exit 1")
    assert torchrun("", "exit 0") == again


@pytest.mark.parametrize(
    ("heading", "again"),
    [
        ("$(date -u '+%F %T') UTC, not to be retried", (2, 1)),
        ("$(date -u '+%F %T') UTC", (0, 2)),
        ("2020-01-01 00:00:00 UTC, not to be retried", (0, 2)),
    ],
    ids=["final", "passing", "an earlier job's"],
)
def test_a_pod_does_not_wait_for_another_that_has_failed_for_good(torchrun, tmp_path, monkeypatch, heading, again):
    monkeypatch.setenv(ERROR_LOG, str(tmp_path / "job.log"))
    torchrun(f'echo "{heading}" > ${ERROR_LOG}; exit 1')
    assert torchrun("", "exit 0") == again


def test_the_autoscaler_leaves_with_its_head(tmp_path):
    cluster = objects_of("raycluster", "parallel.workers=[8, 16]")[-1]["spec"]
    command = [*cluster["autoscalerOptions"]["command"], *cluster["autoscalerOptions"]["args"]]
    (tmp_path / "ray").write_text('#!/bin/sh\necho "$@"; exec sleep 5\n')
    (tmp_path / "ray").chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "RAY_CLUSTER_NAME": "a", "RAY_CLUSTER_NAMESPACE": "b"}
    with Background(command, tmp_path / "log", **env) as sidecar:
        sidecar.wait_for("kuberay-autoscaler --cluster-name a --cluster-namespace b")
        sidecar.process.terminate()
        assert sidecar.process.wait(3) == 143
