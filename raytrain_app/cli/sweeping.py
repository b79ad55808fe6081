"""The command that trains a job with several settings, and ranks the runs."""

import json
import sys
from dataclasses import asdict
from typing import Annotated

import typer

from raytrain_app import api
from raytrain_app.cli.arguments import AsJson, JobFile
from raytrain_app.errors import FinalRunError, RunError, counted
from raytrain_app.launch.pod import endings
from raytrain_app.reporting.progress import ProgressView
from raytrain_app.tools.sweep.arguments import sweep_from_arguments
from raytrain_app.tools.sweep.history import FELL_BEHIND
from raytrain_app.tools.sweep.table import as_text

StopEarly = Annotated[
    bool, typer.Option("--stop-early", help="Stop a sweep's trials that are behind the others. Needs eval.every.")
]
Concurrent = Annotated[
    int | None,
    typer.Option(
        metavar="N", min=1, help="The trials of a sweep to train at once. Default: as many as there are GPUs for."
    ),
]


def sweep(
    job: JobFile,
    arguments: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="KEY=[A, B]... [KEY=VALUE]...",
            help="Keys with the values to try, and job settings to override in every trial.",
        ),
    ] = None,
    stop_early: StopEarly = False,
    concurrent: Concurrent = None,
    fresh: Annotated[bool, typer.Option("--fresh", help="Replace the run of each trial with a new one.")] = False,
    as_json: AsJson = False,
) -> None:
    """Train each combination of settings, and rank the runs.

    Each trial is an ordinary run, and they are ranked by eval.best. The same command continues
    a sweep that was cut short, and with more values it trains only the new combinations.

    \b
    Examples:
      raytrain sweep job.yaml 'train.learning_rate=[1e-4, 3e-4, 1e-3]'
      raytrain sweep job.yaml 'model.lora.rank=[8, 32]' 'seed=[1, 2]' --json
      raytrain sweep job.yaml 'train.batch_size=[8, 32]' eval.every=0.25 --stop-early
    """
    with ProgressView() as view:
        trials = sweep_from_arguments(job, arguments or (), stop_early, concurrent, view.show)
    result = api.run_sweep(trials, fresh)
    print(as_text(result), file=sys.stderr if as_json else sys.stdout, flush=True)
    if as_json:
        print(json.dumps(asdict(result), indent=2), flush=True)
    states = [trial.state for trial in result.trials]
    if "failed" in states:
        raise RunError(f"{counted(states.count('failed'), 'trial')} failed. The same command tries again.")
    if set(states) == {"diverged"}:
        raise FinalRunError("Every trial diverged; try lower values of train.learning_rate.")
    if any(trial.state == "stopped" and trial.reason != FELL_BEHIND for trial in result.trials):
        endings.record(endings.Ending.STOPPED)


COMMANDS = (sweep,)
