"""`raytrain runs`, `logs` and `clean`, from storage alone. The launchers' tests cover `stop`."""

import json
import shutil
import time
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from pyarrow import fs
from typer.testing import CliRunner

from raytrain_app import JobError, RunError, load_job
from raytrain_app.cli.main import app
from raytrain_app.reporting import heartbeat
from raytrain_app.reporting.events import Notice
from raytrain_app.reporting.heartbeat import Heartbeat
from raytrain_app.run import status
from raytrain_app.run.folder import RunFolder
from raytrain_app.run.leases import Lease
from raytrain_app.run.status import CommandFiles
from raytrain_app.storage.location import Location
from raytrain_app.tools.operating.following import log_of
from raytrain_app.tools.operating.listing import list_runs
from tests.support.faults import StopAfter, kept_steps
from tests.support.jobs import job_dict, token_rows, train_on
from tests.support.storage import contents

STORED = Path(__file__).parents[2] / "stored/format-1"


@pytest.fixture(scope="module")
def trained(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    job = job_dict(folder, tiny("llama"), token_rows()) | {"checkpoint": {"every": 1}}
    train_on(1, job, "name=done", "train.steps=3")
    train_on(1, job, "name=paused", "train.steps=6", "data.max_length=40", "data.overlong=drop", task=StopAfter(3))
    return folder / "runs"


@pytest.fixture
def storage(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "runs")


def command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


@contextmanager
def running(run):
    folder = RunFolder(Location.of(run))
    folder.attempts.begin_command()
    beat = Heartbeat(folder, lambda event: None, lambda: None)
    with beat.beating(6):
        yield beat


def test_runs_shows_each_runs_state_and_progress_and_nothing_else(storage):
    (storage / "notes").mkdir()
    shutil.copy(storage / "done/job.yaml", storage / "notes")
    done, paused = json.loads(command("runs", storage, "--json"))
    assert (done["name"], done["state"], done["step"], done["steps"], done["seconds_left"]) == (
        "done",
        "finished",
        3,
        3,
        None,
    )
    assert done["loss"] == json.loads((storage / "done/result.json").read_text())["loss"]
    assert done["size_bytes"] == sum(file.stat().st_size for file in (storage / "done").rglob("*") if file.is_file())
    assert (paused["state"], paused["step"], paused["steps"]) == ("stopped", 3, 6) and paused["seconds_left"] > 0
    assert command("runs", storage / "paused").splitlines()[1].split()[:3] == ["paused", "stopped", "3/6"]
    assert {(run.name, run.step, run.steps) for run in list_runs(str(STORED))} == {("full", 2, 4), ("lora", 2, 4)}
    with pytest.raises(JobError, match="there is no such folder"):
        list_runs(str(storage / "absent"))


def test_a_command_on_another_machine_is_alive_while_its_heartbeat_is_recent(storage):
    with running(storage / "paused") as beat:
        assert list_runs(str(storage / "paused"))[0].state == "running"
    files = CommandFiles(Location.of(storage / "paused"), beat._folder.token)
    for age, state in ((10, "running"), (status.SECONDS_TO_BE_MISSED + 1, "failed")):
        files.write_status(replace(files.read_status(), state="running", machine="other", time=time.time() - age))
        assert list_runs(str(storage / "paused"))[0].state == state


def test_the_log_spans_commands_and_parts_and_holds_the_error_but_no_secret(storage, monkeypatch):
    monkeypatch.setattr(heartbeat, "_PART_BYTES", 10)
    monkeypatch.setattr(heartbeat, "_SECONDS_BETWEEN_LOOKS", 0.05)
    run = storage / "paused"
    assert command("logs", run).startswith("step 1  loss ")
    with running(run) as beat:
        beat.show(Notice("the first command"))
    with pytest.raises(RunError), running(run) as beat:
        following = log_of(str(run), follow=True)
        assert next(following) == "the first command\n"
        for number in range(11):
            beat.show(Notice(f"a long line \x1b {number}"))
            time.sleep(0.07)
        raise RunError("can't reach s3://me:hunter2@bucket")
    *lines, error, ending = "".join(following).splitlines()
    assert lines == [f"a long line \\x1b {number}" for number in range(11)] and error.startswith("can't reach")
    assert ending.startswith("The run has failed at step 3") and b"hunter2" not in b"".join(contents(run).values())


@pytest.mark.parametrize("is_new", [True, False])
def test_following_waits_for_a_run_that_is_starting(storage, monkeypatch, is_new):
    """The train command takes each of its stages while the follower sleeps."""
    run = storage / ("new" if is_new else "paused")
    folder = RunFolder(Location.of(run))
    lease = Lease(Location.of(storage), "train")

    def train():
        yield
        if is_new:
            folder.store(*RunFolder.find(str(storage / "paused"))[1:])
        folder.attempts.begin_command()
        yield  # the run is claimed, and has no status yet
        beat = Heartbeat(folder, lambda event: None, lambda: None)
        with beat.beating(6):
            beat.show(Notice("training"))
            yield
        yield

    stages, notices = train(), []
    monkeypatch.setattr("raytrain_app.tools.operating.following.time", SimpleNamespace(sleep=lambda _: next(stages)))
    with lease:
        lease.hold([] if is_new else [folder.path / ".attempts"])
        *_, logged, ending = "".join(log_of(str(run), True, notices.append)).splitlines()
    assert logged == "training" and ending.startswith("The run has stopped") and "asked to stop" in ending
    assert len(notices) == 1 and "Waiting for it to start" in notices[0].text
    with pytest.raises(JobError, match="there is no run here"):
        next(log_of(str(storage / "absent"), follow=False))


def test_clean_shows_first_and_keeps_exports_and_what_a_run_needs_to_continue(storage):
    torn = shutil.copytree(max(storage.glob("paused/checkpoints/*")), storage / "paused/checkpoints/step-000004-1-ab-1")
    (torn / "checkpoint.json").unlink()
    (mine := min(storage.glob("done/checkpoints/*")) / "notes.txt").write_text("mine")
    before = contents(storage)
    shown = command("clean", storage)
    assert contents(storage) == before and shown.count("\n") == 6 and "add --yes" in shown

    assert "Deleted" in command("clean", storage, "--yes")
    gone = {
        Path(name).parts[-2] if "checkpoints" in str(name) else Path(name).suffix
        for name in before.keys() - contents(storage).keys()
    }
    assert len(gone) == 5 and (kept_steps(storage / "done"), kept_steps(storage / "paused")) == ([], [3])
    assert mine.exists() and not torn.exists() and len(list(storage.glob(".raytrain-tokens/*.arrow"))) == 1
    resumed = train_on(1, load_job(storage / "paused/job.yaml", [f"storage={storage}"]))
    assert "Resuming after step 3" in resumed.notices and "cached" in resumed.notices


@pytest.mark.parametrize("reason", ["running", "its latest checkpoint is corrupt", "its export is gone"])
def test_clean_leaves_checkpoints_that_may_be_needed(storage, reason):
    run = storage / ("done" if "export" in reason else "paused")
    if reason == "running":
        with running(run):
            command("clean", run, "--yes")
    else:
        shutil.rmtree(run / "model", ignore_errors=True)
        if "corrupt" in reason:
            shard = max(run.glob("checkpoints/*/*.distcp"))
            shard.write_bytes(shard.read_bytes()[::-1])
        command("clean", run, "--yes")
    assert kept_steps(run) == ([3] if "export" in reason else [2, 3])


@pytest.mark.slow
def test_listing_runs_in_object_storage_takes_a_few_requests_for_each(storage, s3, monkeypatch):
    with running(storage / "paused"):
        pass
    for file in storage.rglob("*.distcp"):
        file.write_bytes(b"")
    for number in range(40):
        filesystem, path = Location.of(s3(f"runs/run-{number}")).opened()
        fs.copy_files(str(storage / ("done", "paused")[number % 2]), path, destination_filesystem=filesystem)
    requests, opened = [], Location.opened
    monkeypatch.setattr(Location, "opened", lambda location: requests.append(location) or opened(location))
    states = [run.state for run in list_runs(s3("runs"))]
    assert (states.count("finished"), states.count("stopped")) == (20, 20)
    assert 40 < len(requests) <= 40 * 10
