"""A job sent through the Ray Jobs API, and followed to its end."""

import asyncio
import json
import logging
import os
import re
import secrets
import shlex
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from raytrain_app.config.schema.job import Job
from raytrain_app.config.secrets import refuse_secrets
from raytrain_app.errors import JobError, RunError, first_line
from raytrain_app.launch.portable_job import without_data
from raytrain_app.launch.submit.bundle import JOB_FILE, SWEEP_FILE, write_bundle, write_sweep_bundle
from raytrain_app.launch.submit.dependencies import installing_dependencies
from raytrain_app.reporting.events import Notice, Report
from raytrain_app.tools.sweep.trials import Sweep

if TYPE_CHECKING:
    from ray.job_submission import JobDetails, JobSubmissionClient

_SECONDS_TO_RECONNECT = 120
_TOKEN_VARIABLES = ("RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH")


def submit(
    job: Job, address: str, fresh: bool, report: Report, install: bool = False, check: bool = False
) -> "Submission":
    """Sends the job to the cluster. With `check`, the cluster runs `raytrain check` on it instead of training."""
    if check and fresh:
        raise JobError("--fresh: a check has no run to delete; leave one of --check and --fresh out.")
    write = partial(write_bundle, without_data(job) if check else job)
    command = f"{'check' if check else 'train'} {JOB_FILE}"
    return _send(job.name, command, write, installing_dependencies(job) if install else {}, address, fresh, report)


def submit_sweep(sweep: Sweep, address: str, fresh: bool, report: Report, install: bool = False) -> "Submission":
    """Sends all the trials of a sweep to the cluster, as one Ray job."""
    write = partial(write_sweep_bundle, sweep)
    installation = installing_dependencies(*sweep.jobs) if install else {}
    return _send(f"{sweep.name}-sweep", f"sweep {SWEEP_FILE} --json", write, installation, address, fresh, report)


def _send(
    name: str,
    command: str,
    write: Callable[[Path, Report], None],
    installation: Mapping[str, object],
    address: str,
    fresh: bool,
    report: Report,
) -> "Submission":
    """Submits a raytrain command, with the bundle that `write` makes as its working folder."""
    refuse_secrets("--address", address)
    if not re.match(r"https?://[^/]", address):
        raise JobError(f"--address: {address} is not a Ray dashboard's URL; give one such as http://127.0.0.1:8265.")
    flags = " --fresh" if fresh else ""
    with tempfile.TemporaryDirectory() as scratch:
        bundle = Path(scratch, "job.zip")
        write(bundle, report)
        with _api_errors(address):
            client = _client(address)
            submission_id = client.submit_job(
                entrypoint=f"python -m raytrain_app {command}{flags}",  # a shell reads it
                submission_id=f"raytrain-{re.sub('[^A-Za-z0-9]+', '-', name)}-{secrets.token_hex(3)}",
                runtime_env={"working_dir": str(bundle), **installation},
            )
    submission = Submission(client, address, submission_id)
    report(Notice(f"Submitted as {submission_id}. {submission.commands()}"))
    return submission


def _client(address: str) -> "JobSubmissionClient":
    """Returns a Jobs API client. Ray reads these settings at import, and lets RAY_ADDRESS override `address`."""
    os.environ["RAY_API_SERVER_ADDRESS"] = address
    has_token = any(map(os.environ.get, _TOKEN_VARIABLES)) or Path("~/.ray/auth_token").expanduser().exists()
    os.environ.setdefault("RAY_AUTH_MODE", "token" if has_token else "disabled")
    from ray.job_submission import JobSubmissionClient

    logging.disable(logging.INFO)
    return JobSubmissionClient(address)


@contextmanager
def _api_errors(address: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Ray, requests and aiohttp each have their own exception types
        if type(error).__name__ == "AuthenticationError":
            raise RunError(
                f"--address: {address} refused access; set RAY_AUTH_TOKEN to the cluster's token, "
                "or RAY_AUTH_MODE=disabled if it has none."
            ) from None
        raise RunError(
            f"--address: no answer from Ray's Jobs API at {address} ({first_line(error)}); "
            "check the address, and any port forwarding."
        ) from None


@dataclass
class Submission:
    """A job that the cluster has accepted."""

    client: "JobSubmissionClient"
    address: str
    id: str
    _shown: int = 0  # how many characters of the log have been reported
    _last_lines: deque[str] = field(default_factory=lambda: deque(maxlen=500))

    def commands(self) -> str:
        job = f"--address {shlex.quote(self.address)} {self.id}"
        return f"To follow or end it:\n  ray job logs --follow {job}\n  ray job stop {job}"

    def follow(self, report: Report) -> dict[str, Any]:
        """Reports the log, and ends as the job's own command did: with its result, or by raising."""
        try:
            info = self._wait(report)
        except KeyboardInterrupt:
            report(Notice(f"The job goes on. {self.commands()}"))
            raise
        was_asked_to_stop = info.status == "STOPPED" and '  "state": "stopped"' in self._last_lines
        if info.status == "SUCCEEDED" or was_asked_to_stop:
            lines = list(self._last_lines)
            start = max((index for index, line in enumerate(lines) if line == "{"), default=len(lines))
            with suppress(ValueError):  # a check prints no JSON, and a log may have been lost with its node
                return json.JSONDecoder().raw_decode("\n".join(lines[start:]))[0]
            return {"submission_id": self.id}
        if info.status == "STOPPED" or info.driver_exit_code == 130:
            report(Notice(f"The Ray job {self.id} was stopped. The same command continues the run."))
            raise KeyboardInterrupt
        cause = f"with exit {info.driver_exit_code}" if info.driver_exit_code else f"({info.message})"
        lacks_library = any(line.startswith("ModuleNotFoundError") for line in self._last_lines)
        advice = " If the cluster lacks raytrain's dependencies, submit with --install." if lacks_library else ""
        error_class = JobError if info.driver_exit_code == 2 else RunError
        raise error_class(f"The Ray job {self.id} FAILED {cause}.{advice}")

    def _wait(self, report: Report) -> "JobDetails":
        lost_at = None
        while True:
            try:
                with _api_errors(self.address):
                    info = self.client.get_job_info(self.id)
                    has_ended = info.status.is_terminal()
                    lost_at = None
                    with suppress(Exception):  # the status says when it is over; the stream may break at any time
                        asyncio.run(self._show_log(report))
                if has_ended:
                    return info
            except RunError as error:
                lost_at = lost_at or time.monotonic()
                if time.monotonic() - lost_at > _SECONDS_TO_RECONNECT:
                    raise RunError(f"{error} The job may still be running. {self.commands()}") from None
            time.sleep(1)

    async def _show_log(self, report: Report) -> None:
        """Reports the log's new lines. The stream always starts at the beginning, so earlier lines are skipped."""
        position = 0
        unfinished = ""
        async for text in self.client.tail_job_logs(self.id):
            *lines, unfinished = (unfinished + text).split("\n")
            for line in lines:
                position += len(line) + 1
                if position > self._shown:
                    self._shown = position
                    self._last_lines.append(line)
                    report(Notice(line))
