"""The arguments and options that several commands take."""

from typing import Annotated

import typer
from typer.models import ArgumentInfo


def overrides_argument(example: str) -> ArgumentInfo:
    """Declares the KEY=VALUE arguments, with an example that suits the command."""
    return typer.Argument(metavar="[KEY=VALUE]...", help=f"Job settings to override, such as {example}.")


JobFile = Annotated[str, typer.Argument(metavar="JOB", help="A YAML job file.")]
Run = Annotated[str, typer.Argument(metavar="RUN", help="A run's folder or URI, or its name in ~/ray_results.")]
RunOrModel = Annotated[
    str, typer.Argument(metavar="MODEL", help="A run, or the folder, URI or hub name of any model or adapter.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
LayoutOverrides = Annotated[list[str] | None, overrides_argument("parallel.workers=8")]
Fresh = Annotated[bool, typer.Option("--fresh", help="Replace the run of this name with a new one.")]
