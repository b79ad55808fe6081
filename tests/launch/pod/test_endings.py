import os
import pickle
import socket
import subprocess
import sys
import time

import pytest

from raytrain_app.errors import FinalRunError, JobError, OutOfMemory, RunError
from raytrain_app.launch.pod import endings, error_log
from raytrain_app.launch.pod.endings import Ending
from raytrain_app.launch.ray import job
from raytrain_app.model.load.files.folder import _reading
from raytrain_app.reporting.events import INTERRUPTED, Stopped
from raytrain_app.reporting.progress import ProgressView
from tests.launch.kubernetes.jobs import objects_of, pod_templates
from tests.support.commands import COMMAND, raytrain, write_job
from tests.support.operators import environment


@pytest.fixture(autouse=True)
def in_a_pod(tmp_path, monkeypatch):
    monkeypatch.setenv(endings.ENDING_FILE, str(tmp_path / "ending"))
    monkeypatch.setenv(error_log.ERROR_LOG, str(tmp_path / "errors/job.log"))
    monkeypatch.setattr(endings, "_endings", set())


def test_the_command_leaves_its_ending_and_its_error_for_the_pod(tmp_path):
    done = raytrain("train", tmp_path / "missing.yaml")
    assert done.returncode == 2 and endings.recorded_ending() is Ending.INVALID
    assert (tmp_path / "errors/job.log").read_text().endswith(f" UTC, not to be retried\n{done.stderr}")


@pytest.mark.parametrize(
    ("error", "ending"),
    [(JobError, Ending.INVALID), (OutOfMemory, Ending.INVALID), (FinalRunError, Ending.INVALID), (RunError, None)],
)
def test_only_an_error_that_would_come_again_is_final(error, ending, tmp_path):
    endings.record_error(error("can't reach https://me:hunter2@host"))
    assert endings.recorded_ending() is ending
    assert "hunter2" not in (tmp_path / "errors/job.log").read_text()


@pytest.mark.slow
def test_an_input_that_is_out_of_reach_is_retried_and_one_that_is_missing_is_not(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as closed:
        hub = f"http://127.0.0.1:{closed.getsockname()[1]}"
    job = {"model": {"path": "some/model"}, "data": {"train": str(tmp_path / "rows.jsonl")}, "storage": str(tmp_path)}
    (tmp_path / "rows.jsonl").write_text('{"text": "a"}\n')
    env = os.environ | {"HF_ENDPOINT": hub, "HF_HUB_OFFLINE": "0", "HF_HUB_CACHE": str(tmp_path / "cache")}
    command = [*COMMAND, "data", write_job(tmp_path / "job.yaml", job)]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 2 and "the hub does not serve it" in done.stderr
    assert endings.recorded_ending() is None and not error_log.logged_since(0).is_final


@pytest.mark.parametrize(("cause", "is_final"), [(OSError, False), (TimeoutError, False), (FileNotFoundError, True)])
def test_a_workers_error_still_says_whether_it_is_final_when_the_driver_rewords_it(cause, is_final):
    with pytest.raises(JobError) as in_worker, _reading("model.path", "a folder"):
        raise cause
    try:
        raise pickle.loads(pickle.dumps(in_worker.value))
    except JobError as error:
        assert JobError(f"{error} That is in a trial.").is_final == is_final


def test_the_log_keeps_the_first_error_of_the_latest_attempt(tmp_path):
    log = tmp_path / "errors/job.log"
    log.parent.mkdir()
    log.write_text("2020-01-01 00:00:00 UTC, not to be retried\nan earlier job's error\n")
    assert error_log.logged_since(time.time()) is None
    endings.record_error(OutOfMemory("Worker 9 ran out of memory."))
    endings.record_error(RunError("Worker 0 lost the others."))
    assert log.read_text().endswith("\nWorker 9 ran out of memory.\n")


def test_a_stopped_command_is_not_recorded_as_finished_though_it_exits_with_0():
    with pytest.raises(SystemExit) as leaving, endings.reporting():
        endings.record(Ending.STOPPED)
        sys.exit(0)
    assert leaving.value.code == 0 and endings.recorded_ending() is Ending.STOPPED


@pytest.mark.parametrize(
    ("script", "is_whole"),
    [("exec {}", True), ("true && {}", True), ("{} ; true", False)],
)
def test_only_the_last_command_of_a_ray_job_may_stop_it(script, is_whole, tmp_path):
    program = f"import runpy; print(runpy.run_path({job.__file__!r})['is_whole_ray_job']())"
    (tmp_path / "program.py").write_text(program)
    command = script.format(f"{sys.executable} {tmp_path}/program.py train 'my job.yaml'")
    env = os.environ | {job.JOB_CONFIG: "{}"}
    done = subprocess.run(command, shell=True, start_new_session=True, env=env, capture_output=True, text=True)
    assert done.stdout == f"{is_whole}\n", done.stderr


@pytest.mark.parametrize(
    ("kind", "kinds"), [("rayjob", "rayjob"), ("pytorchjob", "pytorchjob"), ("trainjob", "trainjob,trainingruntime")]
)
def test_a_stopped_run_says_how_to_continue_under_its_operator(kind, kinds, monkeypatch, capsys):
    driver = pod_templates(objects_of(kind, "cluster.namespace=team"))[0]["spec"]["containers"][0]
    monkeypatch.setenv("RAYTRAIN_HOW_TO_DELETE", environment(driver)["RAYTRAIN_HOW_TO_DELETE"])
    ProgressView().show(Stopped(3, INTERRUPTED))
    said = capsys.readouterr().err
    assert f"`kubectl delete {kinds},configmap -l raytrain/run=notes -n team`" in said and "same command" not in said


def test_only_a_rayjob_that_would_be_retried_is_stopped_for_being_invalid():
    def is_set(kind, *overrides):
        return endings.STOP_IF_INVALID in environment(
            pod_templates(objects_of(kind, *overrides))[0]["spec"]["containers"][0]
        )

    assert [is_set("rayjob"), is_set("rayjob", "parallel.retries=0"), is_set("raycluster")] == [True, False, False]
