"""The commands that send a job to a cluster."""

import sys
from typing import Annotated

import typer

from raytrain_app.cli.arguments import Fresh, JobFile, LayoutOverrides, overrides_argument
from raytrain_app.cli.sweeping import Concurrent, StopEarly
from raytrain_app.config.loading import load_job
from raytrain_app.errors import JobError
from raytrain_app.reporting.progress import ProgressView
from raytrain_app.run.folder import to_json
from raytrain_app.tools.sweep.arguments import sweep_from_arguments

Check = Annotated[bool, typer.Option("--check", help="Run raytrain check on the cluster instead of training.")]
IsSweep = Annotated[
    bool, typer.Option("--sweep", help="Run raytrain sweep, in which a KEY=[A, B] lists values to try.")
]


def submit(
    job: JobFile,
    address: Annotated[
        str,
        typer.Option(
            metavar="URL",
            envvar=["RAY_API_SERVER_ADDRESS", "RAY_ADDRESS"],
            help="The Ray dashboard's address.",
        ),
    ],
    overrides: LayoutOverrides = None,
    detach: Annotated[bool, typer.Option("--detach", help="Print the Ray job's id, and don't wait.")] = False,
    install: Annotated[bool, typer.Option("--install", help="Have Ray install the dependencies on each node.")] = False,
    fresh: Fresh = False,
    check: Check = False,
    is_sweep: IsSweep = False,
    stop_early: StopEarly = False,
    concurrent: Concurrent = None,
) -> None:
    """Train on a Ray cluster.

    The command uploads the job and its local data, and prints the job's log until the job ends.

    \b
    Examples:
      raytrain submit job.yaml --address http://127.0.0.1:8265 --check
      raytrain submit job.yaml --address http://127.0.0.1:8265 --detach
      raytrain submit job.yaml 'seed=[1, 2]' --sweep --address http://127.0.0.1:8265
    """
    from raytrain_app.launch.submit.submission import submit, submit_sweep

    with ProgressView() as view:
        if _wants_a_sweep(is_sweep, check, stop_early, concurrent):
            sweep = sweep_from_arguments(job, overrides or (), stop_early, concurrent, view.show)
            submission = submit_sweep(sweep, address, fresh, view.show, install)
        else:
            submission = submit(load_job(job, overrides or ()), address, fresh, view.show, install, check)
        result = {"submission_id": submission.id} if detach else submission.follow(view.show)
        print(to_json(result, indent=2))


def manifest(
    job: JobFile,
    overrides: Annotated[list[str] | None, overrides_argument("cluster.queue=gpus")] = None,
    kind: Annotated[
        str, typer.Option("--kind", metavar="KIND", help="rayjob, raycluster, pytorchjob, trainjob or pipeline.")
    ] = "rayjob",
    check: Check = False,
    is_sweep: IsSweep = False,
    stop_early: StopEarly = False,
    concurrent: Concurrent = None,
) -> None:
    """Print the Kubernetes manifest for a job.

    \b
    Examples:
      raytrain manifest job.yaml | kubectl create -f -
      raytrain manifest job.yaml --kind trainjob --check
      raytrain manifest job.yaml 'seed=[1, 2]' --sweep --concurrent 2
    """
    from raytrain_app.launch.kubernetes import manifest
    from raytrain_app.launch.kubernetes.sweeps import sweep_manifest

    with ProgressView() as view:
        if _wants_a_sweep(is_sweep, check, stop_early, concurrent):
            sweep = sweep_from_arguments(job, overrides or (), stop_early, concurrent, view.show)
            text = sweep_manifest(sweep, kind, view.show)
        else:
            text = manifest(load_job(job, overrides or ()), kind, view.show, check=check)
    sys.stdout.buffer.write(text.encode())  # UTF-8, whatever the locale


def _wants_a_sweep(is_sweep: bool, check: bool, stop_early: bool, concurrent: int | None) -> bool:
    """Returns `is_sweep`, unless another option contradicts it."""
    if is_sweep and check:
        raise JobError("--check: a check is of one job; leave --sweep out, and give each key one value.")
    if not is_sweep and (stop_early or concurrent):
        raise JobError(f"{'--stop-early' if stop_early else '--concurrent'}: it applies to a sweep; add --sweep.")
    return is_sweep


COMMANDS = (submit, manifest)
