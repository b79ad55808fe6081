"""The commands that look after runs."""

import json
import sys
from dataclasses import asdict
from typing import Annotated

import typer

from raytrain_app.cli.arguments import AsJson, Run
from raytrain_app.errors import RunError, printable
from raytrain_app.reporting.amounts import size
from raytrain_app.reporting.progress import ProgressView
from raytrain_app.tools.operating import cleaning, following, listing

_PLACE = "A job's storage, or one run."


def runs(
    place: Annotated[
        str | None, typer.Argument(metavar="[STORAGE | RUN]", help=f"{_PLACE} Default: ~/ray_results.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """List runs, with their state, progress and size."""
    found = listing.list_runs(place)
    print(json.dumps(list(map(asdict, found))) if as_json else listing.as_table(found))


def logs(
    run: Run, follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on until the run ends.")] = False
) -> None:
    """Print what a run's commands have printed."""
    for text in following.log_of(run, follow):
        print(text, end="", flush=True)


def stop(run: Run) -> None:
    """Make a run save and stop, wherever it runs, and wait for that. Its command then exits with 0."""
    with ProgressView() as view:
        state = following.stop(run, view.show)
    if state.state == "running":
        raise RunError(f"{state.folder} has not stopped.")


def clean(
    place: Annotated[str, typer.Argument(metavar="STORAGE | RUN", help=_PLACE)],
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Delete without asking.")] = False,
) -> None:
    """Show the checkpoints and cached tokens that are no longer needed, then delete them."""
    with ProgressView() as view:
        leftovers = cleaning.find_leftovers(place, view.show)
        for each in leftovers:
            print(printable(f"{size(each.size):>10}  {each.location}  ({each.why})"), flush=True)
        total = size(sum(each.size for each in leftovers))
        if not leftovers:
            print("There is nothing to delete.")
        elif yes or (sys.stdin.isatty() and typer.confirm(f"Delete these {total}?")):
            print(f"Deleted {size(cleaning.delete(leftovers, view.show))}.")
        else:
            print(f"Nothing was deleted. To delete these {total}, add --yes.")


COMMANDS = (runs, logs, stop, clean)
