"""The commands that use a finished run's model."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from raytrain_app import api
from raytrain_app.cli.arguments import AsJson, Run, overrides_argument
from raytrain_app.config import yaml_text
from raytrain_app.data.chat.reading import read_tools
from raytrain_app.data.readers.standard_input import piped_lines
from raytrain_app.data.rows import BadRow
from raytrain_app.errors import JobError, first_line, printable
from raytrain_app.launch.connection import torchrun_rank
from raytrain_app.storage.small_files import read_small
from raytrain_app.storage.text import decode

Base = Annotated[bool, typer.Option("--base", help="Use the model that the run started from.")]
_CHAT_MAX_NEW_TOKENS = 1024


def predict(
    run: Run,
    rows: Annotated[
        str, typer.Argument(metavar="INPUT", help="A data file, or a source such as '{path: owner/set, split: test}'.")
    ],
    output: Annotated[str, typer.Option(metavar="FILE", help="The .jsonl, .csv or .parquet file or URI to write.")],
    overrides: Annotated[list[str] | None, overrides_argument("eval.max_new_tokens=512")] = None,
) -> None:
    """Add a run's prediction to each row of a file.

    If the command is interrupted, run it again to continue.

    \b
    Examples:
      raytrain predict runs/notes new.csv --output predicted.csv
      raytrain predict runs/notes new.csv parallel.workers=8 --output out.jsonl
    """
    source = yaml_text.parse(rows, "INPUT") if rows.startswith("{") else rows
    count = api.predict(run, source, output, overrides or ())
    if not torchrun_rank():
        print(json.dumps({"output": output, "rows": count}))


def generate(
    run: Run,
    prompts: Annotated[
        list[str] | None,
        typer.Argument(metavar="[PROMPT]...", help="A text, or a row as JSON. Default: each line of stdin."),
    ] = None,
    base: Base = False,
    max_new_tokens: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, help="The most tokens in a reply. Default: the job's eval.max_new_tokens."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Print a run's reply to each prompt.

    \b
    Examples:
      raytrain generate runs/notes "Lunch at the old mill, Friday 1pm"
      raytrain generate runs/notes --base --json < prompts.txt
    """
    from raytrain_app.prepare.finished import FinishedRun
    from raytrain_app.tools.inference import output
    from raytrain_app.tools.inference.local_model import LocalModel
    from raytrain_app.tools.inference.task import columns_of

    generator = LocalModel(FinishedRun.open(run), base)
    for prompt in prompts or piped_lines():
        row, reply = generator.reply_to_line(prompt, max_new_tokens or generator.job.eval.max_new_tokens)
        text = output.as_json(row | columns_of(reply)) if as_json else reply.answer
        print(printable(text) if sys.stdout.isatty() else text, flush=True)


def chat(
    run: Run,
    overrides: Annotated[list[str] | None, overrides_argument("sampling.temperature=0.7")] = None,
    base: Base = False,
    max_new_tokens: Annotated[
        int, typer.Option(metavar="N", min=1, help="The most tokens in a reply.")
    ] = _CHAT_MAX_NEW_TOKENS,
    tools: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A JSON list of the functions that the model may call.")
    ] = None,
) -> None:
    """Chat with a run's model.

    Type /clear to forget the conversation, and /exit or Ctrl-D to end it.

    \b
    Examples:
      raytrain chat runs/notes
      raytrain chat runs/notes sampling.temperature=0.7 --tools tools.json
    """
    functions = _tools_in(tools) if tools else None

    from raytrain_app.prepare.finished import FinishedRun
    from raytrain_app.tools.inference.chat import chat
    from raytrain_app.tools.inference.local_model import LocalModel

    generator = LocalModel(FinishedRun.open(run), base, overrides or ())
    chat(generator, max_new_tokens, functions)


def _tools_in(file: Path) -> list[dict[str, Any]] | None:
    """Reads the function definitions in the file that `--tools` names."""
    try:
        return read_tools(decode(read_small(file)))
    except (OSError, ValueError, BadRow) as error:
        raise JobError(f"--tools: can't read {file} ({first_line(error)}); give a JSON list of functions.") from None


COMMANDS = (predict, generate, chat)
