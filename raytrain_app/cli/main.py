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
from raytrain_app.cli import clusters, inference, judging, operating, sweeping
from raytrain_app.cli.arguments import AsJson, Fresh, JobFile, LayoutOverrides, Run, overrides_argument
from raytrain_app.cli.help import PlainHelpCommand
from raytrain_app.errors import JobError, RunError
from raytrain_app.launch.connection import torchrun_rank
from raytrain_app.launch.interrupts import treat_signals_as_ctrl_c
from raytrain_app.launch.pod import endings
from raytrain_app.planning.allocator import restart_with_worker_settings
from raytrain_app.planning.host_memory import is_too_small_for_ray
from raytrain_app.reporting.progress import ProgressView
from raytrain_app.reporting.streams import protect_stderr
from raytrain_app.run.folder import to_json

app = typer.Typer(
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # typer's rich help shows every flag as an option that takes a <bool>
)


def _print_version(is_requested: bool) -> None:
    if not is_requested:
        return
    versions = (distribution.version for distribution in metadata.distributions(name="raytrain"))
    print("raytrain", next(versions, "(not installed)"))
    raise typer.Exit


Version = Annotated[bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")]


@app.callback()
def _global_options(version: Version = False) -> None:
    """Fine-tune Hugging Face models with FSDP on Ray Train.

    Run raytrain COMMAND --help to see a command's options and examples.

    \b
    Examples:
      raytrain data job.yaml
      raytrain train job.yaml
      raytrain chat runs/notes
    """


@app.command(cls=PlainHelpCommand)
def train(
    job: JobFile,
    overrides: Annotated[list[str] | None, overrides_argument("train.steps=100")] = None,
    fresh: Fresh = False,
) -> None:
    """Train a model, or resume its run.

    After a failure, the same command resumes from the last checkpoint. The run's folder and
    metrics are printed as JSON.

    \b
    Examples:
      raytrain train job.yaml
      raytrain train job.yaml name=short train.steps=100 --fresh
    """
    result = api.train(job, overrides or (), fresh=fresh)
    if not torchrun_rank():
        print(to_json(asdict(result), indent=2))


@app.command(cls=PlainHelpCommand)
def check(
    arguments: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[JOB] [KEY=VALUE]...",
            help="A YAML job file, and settings to override. Without a job file, a small Llama is checked.",
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Test that a machine or cluster trains correctly.

    The check trains a small copy of the model with the job's workers, layout and storage. It
    needs no weights and no data.

    \b
    Examples:
      raytrain check job.yaml
      raytrain check parallel.workers=4 parallel.context=2 --json
    """
    from raytrain_app.launch.check import check, job_to_check
    from raytrain_app.tools.check import results

    job = job_to_check(arguments or [])
    with ProgressView() as view:
        checks = check(job, view.show)
    if not torchrun_rank():
        text = json.dumps(results.as_json(checks)) if as_json else "\n".join(map(str, checks))
        print(text, flush=True)
    failed = [outcome.name for outcome in checks if not outcome.ok]
    if failed:
        raise RunError(f"The check failed: {', '.join(failed)}.")


@app.command(cls=PlainHelpCommand)
def plan(
    job: JobFile,
    overrides: LayoutOverrides = None,
    device: Annotated[
        str | None,
        typer.Option(
            "--device",
            metavar="NAME|SIZE",
            help="A GPU or TPU, such as H100 or v6e, or a memory size, such as 24GiB. Default: this machine.",
        ),
    ] = None,
    rows: Annotated[int | None, typer.Option("--rows", metavar="N", help="The number of training rows.")] = None,
    tokens: Annotated[
        int | None, typer.Option("--tokens", metavar="N", help="Each row's length. The data is then not read.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Estimate a job's memory use, and whether it fits.

    The plan also shows the process groups and the network traffic. It needs no weights and no
    cluster.

    \b
    Examples:
      raytrain plan job.yaml --device H100
      raytrain plan job.yaml parallel.workers=8 --device 24GiB
      raytrain plan job.yaml --device H100 --rows 200000 --tokens 900
    """
    from raytrain_app.planning.display import format_plan

    job_plan = api.plan(job, overrides or (), device=device, rows=rows, tokens=tokens)
    print(json.dumps(asdict(job_plan)) if as_json else format_plan(job_plan))


@app.command(cls=PlainHelpCommand)
def data(
    job: JobFile,
    overrides: Annotated[list[str] | None, overrides_argument("data.max_length=2048")] = None,
    as_json: AsJson = False,
) -> None:
    """Preview a job's tokenised data.

    The preview marks the tokens that count in the loss, and shows the lengths and totals.

    \b
    Examples:
      raytrain data job.yaml
      raytrain data job.yaml data.max_length=2048 data.overlong=drop --json
    """
    preview = api.preview(job, overrides or ())
    if as_json:
        print(json.dumps(preview))
        return
    from raytrain_app.reporting.preview.terminal import show_preview

    show_preview(Console(soft_wrap=True), preview)


@app.command(cls=PlainHelpCommand)
def export(
    run: Run,
    overrides: Annotated[list[str] | None, overrides_argument("export.dtype=bf16")] = None,
    checkpoint: Annotated[
        str | None, typer.Option(metavar="last|best|STEP", help="Default: the job's export.checkpoint.")
    ] = None,
    output: Annotated[
        str | None,
        typer.Option(
            metavar="FOLDER",
            help="A folder or URI for model/ and adapter/. Default: exports/step-N in the run's folder.",
        ),
    ] = None,
) -> None:
    """Convert a checkpoint to Hugging Face format.

    The command needs no workers, and prints the export's location as JSON.

    \b
    Examples:
      raytrain export runs/notes --checkpoint best
      raytrain export runs/notes export.dtype=bf16 --checkpoint 1200 --output out
    """
    from raytrain_app.training.export.from_checkpoint import export_checkpoint

    with ProgressView() as view:
        exported = export_checkpoint(run, overrides or (), checkpoint, output, view.show)
        print(to_json(exported, indent=2))


@app.command("import", cls=PlainHelpCommand)
def import_(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="An Axolotl or LLaMA-Factory config.")],
    workers: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="The number of GPUs that the config ran on. Default: 1.")
    ] = None,
) -> None:
    """Convert an Axolotl or LLaMA-Factory config to a job file.

    The job file is printed, with comments that say what became of each key.
    The exit code is 2 if the job's objective, data or trained parameters may differ.

    \b
    Example:
      raytrain import axolotl.yml --workers 8 > job.yaml
    """
    from raytrain_app.tools.importing import import_config

    translation = import_config(file, workers)
    sys.stdout.buffer.write(translation.job_file().encode())  # UTF-8, whatever the locale
    print(translation.summary(), file=sys.stderr)
    if not translation.is_faithful:
        raise typer.Exit(2)


for command in (*sweeping.COMMANDS, *clusters.COMMANDS, *judging.COMMANDS, *inference.COMMANDS, *operating.COMMANDS):
    app.command(cls=PlainHelpCommand)(command)


@endings.reporting()
def main() -> None:
    """Runs the command line. An invalid job exits with code 2, and a failed run with code 1."""
    if sys.argv[1:2] == ["train"] and is_too_small_for_ray():  # so this process may be the worker
        restart_with_worker_settings()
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
        endings.record_error(error)
        if torchrun_rank("LOCAL_RANK"):
            # Wait, so that an error on every rank is printed once: when local rank 0 exits, torchrun ends this rank.
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            time.sleep(10)
        print(error, file=sys.stderr)
        sys.exit(2 if isinstance(error, JobError) else 1)
