"""The Ray job that runs this process, if there is one."""

import json
import os
import shlex
import signal
import sys
import time
from contextlib import suppress

import psutil

from raytrain_app.errors import first_line

JOB_CONFIG = "RAY_JOB_CONFIG_JSON_ENV_VAR"  # which Ray sets for a job's entrypoint
_SECONDS_TO_BE_STOPPED = 30


def is_whole_ray_job() -> bool:
    """Tells whether this command is a Ray job's entrypoint or ends it, and is not a step in someone's script."""
    if JOB_CONFIG not in os.environ:
        return False
    with suppress(psutil.Error, ValueError):
        leader = psutil.Process(os.getsid(0))  # Ray starts the entrypoint's shell in a session of its own
        arguments = sys.argv[1:]
        return leader.pid == os.getpid() or shlex.split(leader.cmdline()[-1])[-len(arguments) :] == arguments
    return False


def stop_own_ray_job() -> bool:
    """Has Ray stop the job, whose status is then STOPPED whatever the exit code. Returns whether Ray has done so."""
    signals = []
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda received, _: signals.append(received))
    try:
        from ray.job_submission import JobSubmissionClient

        JobSubmissionClient().stop_job(json.loads(os.environ[JOB_CONFIG])["metadata"]["job_submission_id"])
    except Exception as error:  # Ray and requests each have their own exception types
        print(f"Ray did not mark the job as stopped ({first_line(error)}).", file=sys.stderr)
        return False
    deadline = time.monotonic() + _SECONDS_TO_BE_STOPPED
    while not signals and time.monotonic() < deadline:  # an exit before Ray's signal would decide the status
        time.sleep(0.1)
    return bool(signals)
