import os
import subprocess
import sys

import pytest

from raytrain_app.errors import JobError, OutOfMemory, RunError
from raytrain_app.launch.pod import endings
from raytrain_app.launch.pod.endings import Ending
from raytrain_app.launch.ray import job
from raytrain_app.reporting.events import INTERRUPTED, Stopped
from raytrain_app.reporting.progress import ProgressView
from tests.launch.kubernetes.jobs import objects_of, pod_templates
from tests.support.commands import raytrain
from tests.support.operators import environment


@pytest.fixture(autouse=True)
def in_a_pod(tmp_path, monkeypatch):
    monkeypatch.setenv(endings.ENDING_FILE, str(tmp_path / "ending"))
    monkeypatch.setenv(endings.ERROR_LOG, str(tmp_path / "errors/job.log"))
    monkeypatch.setattr(endings, "_endings", set())


def test_the_command_leaves_its_ending_and_its_error_for_the_pod(tmp_path):
    done = raytrain("train", tmp_path / "missing.yaml")
    assert done.returncode == 2 and endings.recorded_ending() is Ending.INVALID
    assert (tmp_path / "errors/job.log").read_text().endswith(f" UTC\n{done.stderr}")


@pytest.mark.parametrize(
    ("error", "ending"), [(JobError, Ending.INVALID), (OutOfMemory, Ending.INVALID), (RunError, None)]
)
def test_only_an_error_that_would_come_again_is_final(error, ending, tmp_path):
    endings.record_error(error("can't reach https://me:hunter2@host"))
    assert endings.recorded_ending() is ending
    assert "hunter2" not in (tmp_path / "errors/job.log").read_text()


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
