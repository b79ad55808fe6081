"""The commands that send a job to a cluster."""

import sys
from typing import Annotated

import typer

from raytrain_app.cli.arguments import Fresh, JobFile, LayoutOverrides, overrides_argument
from raytrain_app.config.loading import load_job
from raytrain_app.reporting.progress import ProgressView
from raytrain_app.run.folder import to_json

Check = Annotated[bool, typer.Option("--check", help="Run raytrain check on the cluster instead of training.")]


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
) -> None:
    """Train on a Ray cluster.

    The command uploads the job and its local data, and prints the job's log until the job ends.

    \b
    Examples:
      raytrain submit job.yaml --address http://127.0.0.1:8265 --check
      raytrain submit job.yaml --address http://127.0.0.1:8265 --detach
    """
    from raytrain_app.launch.submit.submission import submit

    with ProgressView() as view:
        loaded = load_job(job, overrides or ())
        submission = submit(loaded, address, fresh, view.show, install, check)
        result = {"submission_id": submission.id} if detach else submission.follow(view.show)
        print(to_json(result, indent=2))


def manifest(
    job: JobFile,
    overrides: Annotated[list[str] | None, overrides_argument("cluster.queue=gpus")] = None,
    kind: Annotated[
        str, typer.Option("--kind", metavar="KIND", help="rayjob, raycluster, pytorchjob, trainjob or pipeline.")
    ] = "rayjob",
    check: Check = False,
) -> None:
    """Print the Kubernetes manifest for a job.

    \b
    Examples:
      raytrain manifest job.yaml | kubectl apply -f -
      raytrain manifest job.yaml --kind trainjob --check
    """
    from raytrain_app.launch.kubernetes import manifest

    with ProgressView() as view:
        text = manifest(load_job(job, overrides or ()), kind, view.show, check=check)
    sys.stdout.buffer.write(text.encode())  # UTF-8, whatever the locale


COMMANDS = (submit, manifest)
