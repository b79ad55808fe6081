"""The commands that judge data and runs."""

import json
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from raytrain_app import api
from raytrain_app.cli import inference
from raytrain_app.cli.arguments import AsJson, RunOrModel, overrides_argument
from raytrain_app.launch.connection import torchrun_rank
from raytrain_app.run.folder import to_json


def audit(
    subject: Annotated[str, typer.Argument(metavar="JOB | RUN", help="A YAML job file, or a finished run.")],
    overrides: Annotated[list[str] | None, overrides_argument("parallel.workers=8")] = None,
    output: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="Write every row with its findings, as .jsonl, .csv, .xlsx or .parquet."),
    ] = None,
    cleaned: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="Write the rows that are no copies or leaks, as .jsonl or .parquet."),
    ] = None,
    max_loss: Annotated[
        float | None, typer.Option(metavar="LOSS", min=0, help="Also leave rows with a higher loss out of --cleaned.")
    ] = None,
    max_ifd: Annotated[
        float | None, typer.Option(metavar="RATIO", min=0, help="Also leave rows with a higher ifd out of --cleaned.")
    ] = None,
    no_loss: Annotated[bool, typer.Option("--no-loss", help="Only compare the rows, and load no model.")] = False,
    as_json: AsJson = False,
) -> None:
    """Find the bad rows of the training data.

    The audit gives each row's loss, and finds copies, conflicting answers, likely wrong labels
    and rows that are also in the eval data.

    \b
    Examples:
      raytrain audit job.yaml --output findings.xlsx
      raytrain audit runs/intents --cleaned clean.jsonl --max-loss 3
    """
    found = api.audit(
        subject, overrides or (), output=output, cleaned=cleaned, max_loss=max_loss, max_ifd=max_ifd, losses=not no_loss
    )
    if not torchrun_rank():
        print(json.dumps(asdict(found)) if as_json else found)


def evaluate(
    run: RunOrModel,
    overrides: Annotated[list[str] | None, overrides_argument("data.eval=test.jsonl")] = None,
    output: Annotated[
        Path | None,
        typer.Option(metavar="FILE", dir_okay=False, help="Save the generated replies as JSONL. Needs eval.metrics."),
    ] = None,
    base: inference.Base = False,
    alone: Annotated[bool, typer.Option("--alone", help="Don't score the run's base beside it.")] = False,
    tasks: Annotated[
        str | None,
        typer.Option(metavar="TASK,...", help="Also run these lm-evaluation-harness tasks, or their YAML files."),
    ] = None,
    limit: Annotated[int | None, typer.Option(metavar="N", min=1, help="The most documents of each task.")] = None,
    shots: Annotated[
        int | None, typer.Option(metavar="N", min=0, help="The examples in each prompt. Default: the task's own.")
    ] = None,
    as_chat: Annotated[bool, typer.Option("--as-chat", help="Ask the tasks under the model's chat template.")] = False,
    include_path: Annotated[str | None, typer.Option(metavar="FOLDER", help="A folder of your own tasks.")] = None,
) -> None:
    """Score a run beside its base, or any model.

    The scores are printed as JSON. For a run, a table first shows how each has changed, with a
    95% confidence interval.

    \b
    Examples:
      raytrain evaluate runs/notes data.eval=test.jsonl
      raytrain evaluate runs/notes --tasks arc_easy,hellaswag --limit 500
      raytrain evaluate runs/notes 'eval.metrics=[bleu]' --output replies.jsonl --alone
    """
    names = [name.strip() for name in (tasks or "").split(",") if name.strip()]
    scored = api.evaluate(
        run,
        overrides or (),
        output,
        base=base,
        compare=not alone,
        tasks=names,
        limit=limit,
        shots=shots,
        as_chat=as_chat,
        include_path=include_path,
    )
    if torchrun_rank():
        return
    if scored.changes:
        print(scored.as_table(), file=sys.stderr)
    print(to_json(scored.as_json(), indent=2))


def report(
    runs: Annotated[list[str], typer.Argument(metavar="RUN...", help="One run, or several to compare.")],
    output: Annotated[
        str | None,
        typer.Option(
            metavar="FILE",
            help="Default: report.html in the run's folder, or ./comparison.html for several runs.",
        ),
    ] = None,
) -> None:
    """Write an HTML report on one or more runs.

    The runs need not have finished. The report's location is printed.

    \b
    Examples:
      raytrain report runs/notes
      raytrain report runs/a runs/b --output both.html
    """
    from raytrain_app.reporting.page.writing import write_report

    print(write_report(runs, output))


COMMANDS = (audit, evaluate, report)
