"""The `raytrain` command. Results go to stdout and progress to stderr."""

import atexit
import gc
import io
import json
import os
import signal
import sys
import time
from dataclasses import asdict
from importlib import metadata
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from raytrain_app import api
from raytrain_app.cli import inference, operating
from raytrain_app.cli.arguments import AsJson, JobFile, Overrides, Run
from raytrain_app.config.loading import load_job
from raytrain_app.errors import JobError, RunError
from raytrain_app.launch.connection import torchrun_rank
from raytrain_app.launch.interrupts import treat_signals_as_ctrl_c
from raytrain_app.reporting.progress import ProgressView
from raytrain_app.reporting.streams import protect_stderr
from raytrain_app.runs.folder import to_json

app = typer.Typer(
    help="Fine-tune Hugging Face models with FSDP on Ray Train.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)

Fresh = Annotated[bool, typer.Option("--fresh", help="Delete the run of this name, and start again.")]
Check = Annotated[bool, typer.Option("--check", help="Run raytrain check there, in place of training.")]
Device = Annotated[str | None, typer.Option(help="To judge by: a GPU or TPU, as H100 or v6e, or a size, as 24GiB.")]
Kind = Annotated[str, typer.Option(help="rayjob, raycluster, pytorchjob, trainjob or pipeline.")]
Checkpoint = Annotated[str | None, typer.Option(help="last, best or a step. Default: export.checkpoint.")]
ExportFolder = Annotated[str | None, typer.Option(help="A folder or URI for model/ and adapter/.")]
RepliesFile = Annotated[Path | None, typer.Option(help="Save the generated replies here, as JSONL.", dir_okay=False)]


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print("raytrain", next((found.version for found in metadata.distributions(name="raytrain")), "(not installed)"))
        raise typer.Exit


Version = Annotated[bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")]


@app.callback()
def _options(version: Version = False) -> None:
    pass


@app.command()
def train(job: JobFile, overrides: Overrides = None, fresh: Fresh = False) -> None:
    """Train a job or continue it, and print where the results are, as JSON."""
    result = api.train(job, overrides or (), fresh=fresh)
    if not torchrun_rank():
        print(to_json(asdict(result), indent=2))


@app.command()
def check(
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="[JOB] [KEY=VALUE]...", help="Without a job, a Llama is checked.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Prove that these workers, this layout and this storage train correctly. Needs no weights and no data."""
    from raytrain_app.launch.check import check, job_to_check
    from raytrain_app.tools.check import results

    job = job_to_check(arguments or [])
    with ProgressView() as view:
        checks = check(job, view.show)
    if not torchrun_rank():
        print(json.dumps(results.as_json(checks)) if as_json else "\n".join(map(str, checks)), flush=True)
    if failed := [outcome.name for outcome in checks if not outcome.ok]:
        raise RunError(f"The check failed: {', '.join(failed)}.")


@app.command()
def plan(job: JobFile, overrides: Overrides = None, device: Device = None, as_json: AsJson = False) -> None:
    """Show a job's groups, memory and traffic, and whether it fits. Needs no weights and no cluster."""
    from raytrain_app.planning.display import format_plan

    job_plan = api.plan(job, overrides or (), device=device)
    print(json.dumps(asdict(job_plan)) if as_json else format_plan(job_plan))


@app.command()
def submit(
    job: JobFile,
    address: Annotated[
        str, typer.Option(envvar=["RAY_API_SERVER_ADDRESS", "RAY_ADDRESS"], help="Such as http://127.0.0.1:8265.")
    ],
    overrides: Overrides = None,
    detach: Annotated[bool, typer.Option("--detach", help="Print the Ray job's id, and don't wait.")] = False,
    install: Annotated[bool, typer.Option("--install", help="Have Ray install the dependencies on each node.")] = False,
    fresh: Fresh = False,
    check: Check = False,
) -> None:
    """Send a job and its local data to a Ray cluster, and follow it."""
    from raytrain_app.launch.submit.submission import submit

    with ProgressView() as view:
        submission = submit(load_job(job, overrides or ()), address, fresh, view.show, install, check)
        print(to_json({"submission_id": submission.id} if detach else submission.follow(view.show), indent=2))


@app.command()
def manifest(job: JobFile, overrides: Overrides = None, kind: Kind = "rayjob", check: Check = False) -> None:
    """Print what runs a job on Kubernetes, as YAML."""
    from raytrain_app.launch.kubernetes import manifest

    with ProgressView() as view:
        text = manifest(load_job(job, overrides or ()), kind, view.show, check=check)
    sys.stdout.buffer.write(text.encode())  # UTF-8, whatever the locale


@app.command()
def data(job: JobFile, overrides: Overrides = None, as_json: AsJson = False) -> None:
    """Show what the model will see: the first examples with their targets, lengths and totals."""
    described = api.preview(job, overrides or ())
    if as_json:
        print(json.dumps(described))
        return
    from raytrain_app.reporting.preview import show

    console = Console(soft_wrap=True)
    show(console, "train", described)
    if described["eval"]:
        show(console, "eval", described["eval"], samples=1)


@app.command()
def export(run: Run, overrides: Overrides = None, checkpoint: Checkpoint = None, output: ExportFolder = None) -> None:
    """Export a checkpoint in this process, and print where it went, as JSON."""
    from raytrain_app.training.export.from_checkpoint import export_checkpoint

    with ProgressView() as view:
        print(to_json(export_checkpoint(run, overrides or (), checkpoint, output, view.show), indent=2))


@app.command()
def evaluate(run: Run, overrides: Overrides = None, output: RepliesFile = None) -> None:
    """Evaluate a run's export on workers, and print the metrics, as JSON."""
    evaluation = api.evaluate(run, overrides or (), output)
    if not torchrun_rank():
        print(to_json(evaluation.metrics, indent=2))


@app.command()
def report(
    runs: Annotated[list[str], typer.Argument(metavar="RUN...", help="One run, or several to compare.")],
    output: Annotated[
        str | None, typer.Option(help="Default: report.html in the run's folder, or comparison.html here.")
    ] = None,
) -> None:
    """Write an HTML report on runs, finished or not, and print where it is."""
    from raytrain_app.reporting.page.writing import write_report

    print(write_report(runs, output))


@app.command("import")
def import_(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="An Axolotl or LLaMA-Factory config.")],
    workers: Annotated[int | None, typer.Option(min=1, help="The GPUs that it ran on. Default: 1.")] = None,
) -> None:
    """Print another trainer's config as a job file, with what became of each key."""
    from raytrain_app.tools.importing import import_config

    translation = import_config(file, workers)
    sys.stdout.buffer.write(translation.job_file().encode())  # UTF-8, whatever the locale
    print(translation.summary(), file=sys.stderr)


for command in (*inference.COMMANDS, *operating.COMMANDS):
    app.command()(command)


def main() -> None:
    # torch and transformers create a million long-lived objects, which the garbage collector takes seconds to scan.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # an unencodable character must not lose a result
    protect_stderr()
    treat_signals_as_ctrl_c()
    try:
        app(prog_name="raytrain")
    except (JobError, RunError) as error:
        if torchrun_rank("LOCAL_RANK"):  # if local rank 0 prints the same error, torchrun ends this rank first
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            time.sleep(10)
        print(error, file=sys.stderr)
        sys.exit(2 if isinstance(error, JobError) else 1)
