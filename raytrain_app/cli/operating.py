"""The commands that list, follow, stop and clean runs."""

import json
import sys
from typing import Annotated, Literal

import typer

from raytrain_app.cli.arguments import AsJson, Run
from raytrain_app.errors import RunError, printable
from raytrain_app.reporting.amounts import size
from raytrain_app.reporting.progress import ProgressView
from raytrain_app.tools.operating import cleaning, following, listing

_PLACE_HELP = "A folder or URI that holds runs, or one run."


def runs(
    place: Annotated[
        str | None, typer.Argument(metavar="[STORAGE | RUN]", help=f"{_PLACE_HELP} Default: ~/ray_results.")
    ] = None,
    sort: Annotated[
        Literal["name", "best"],
        typer.Option(metavar="name|best", help="With best, runs are ranked by their best eval score."),
    ] = "name",
    as_json: AsJson = False,
) -> None:
    """List runs, with their state, progress, best eval score and size.

    \b
    Examples:
      raytrain runs
      raytrain runs runs --sort best
      raytrain runs s3://my-bucket/runs --json
    """
    listed = sorted(listing.list_runs(place), key=lambda run: run.name)
    by_score = sort == "best"
    if as_json:
        print(json.dumps(listing.as_records(listed, by_score)))
    else:
        print(listing.as_table(listed, by_score))


def logs(
    run: Run,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Wait for the run to start, and print until it ends.")
    ] = False,
) -> None:
    """Print a run's log.

    \b
    Example:
      raytrain logs s3://my-bucket/runs/notes --follow
    """
    with ProgressView() as view:
        for text in following.log_of(run, follow, view.show):
            print(text, end="", flush=True)


def stop(run: Run) -> None:
    """Make a run save a checkpoint and stop.

    This works from any machine that can reach the run's storage, and waits until the run has
    stopped. The run's train command then exits with code 0.

    \b
    Example:
      raytrain stop s3://my-bucket/runs/notes
    """
    with ProgressView() as view:
        state = following.stop(run, view.show)
    if state.state == "running":
        raise RunError(f"{state.folder} has not stopped.")


def clean(
    place: Annotated[str, typer.Argument(metavar="STORAGE | RUN", help=_PLACE_HELP)],
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Delete without asking.")] = False,
) -> None:
    """Delete checkpoints, samples and cached tokens that no run needs.

    The command lists them, and asks before it deletes anything.

    \b
    Examples:
      raytrain clean s3://my-bucket/runs
      raytrain clean runs/notes --yes
    """
    with ProgressView() as view:
        leftovers = cleaning.find_leftovers(place, view.show)
        for leftover in leftovers:
            line = f"{size(leftover.size):>10}  {leftover.location}  ({leftover.why})"
            print(printable(line), flush=True)
        total = size(sum(leftover.size for leftover in leftovers))
        if not leftovers:
            print("There is nothing to delete.")
        elif yes or (sys.stdin.isatty() and typer.confirm(f"Delete these {total}?")):
            freed_bytes = cleaning.delete(leftovers, view.show)
            print(f"Deleted {size(freed_bytes)}.")
        else:
            print(f"Nothing was deleted. To delete these {total}, add --yes.")


COMMANDS = (runs, logs, stop, clean)
