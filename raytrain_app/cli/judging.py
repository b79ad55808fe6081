"""The commands that judge a run."""

from pathlib import Path
from typing import Annotated

import typer

from raytrain_app import api
from raytrain_app.cli import inference
from raytrain_app.cli.arguments import RunOrModel, overrides_argument
from raytrain_app.launch.connection import torchrun_rank
from raytrain_app.run.folder import to_json


def evaluate(
    run: RunOrModel,
    overrides: Annotated[list[str] | None, overrides_argument("data.eval=test.jsonl")] = None,
    output: Annotated[
        Path | None,
        typer.Option(metavar="FILE", dir_okay=False, help="Save the generated replies as JSONL. Needs eval.metrics."),
    ] = None,
    base: inference.Base = False,
) -> None:
    """Score a run's model, or any model, on eval data.

    The metrics are printed as JSON.

    \b
    Examples:
      raytrain evaluate runs/notes data.eval=test.jsonl
      raytrain evaluate runs/notes data.eval=test.jsonl --base
      raytrain evaluate runs/notes 'eval.metrics=[bleu]' --output replies.jsonl
    """
    evaluation = api.evaluate(run, overrides or (), output, base=base)
    if not torchrun_rank():
        print(to_json(evaluation.metrics, indent=2))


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


COMMANDS = (evaluate, report)
