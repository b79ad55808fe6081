"""The commands that use a finished run's model."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from raytrain_app import api
from raytrain_app.cli.arguments import AsJson, Overrides, Run
from raytrain_app.config import yaml_text
from raytrain_app.data.chat.reading import read_tools
from raytrain_app.data.readers.standard_input import piped_lines
from raytrain_app.data.rows import BadRow
from raytrain_app.errors import JobError, first_line, printable
from raytrain_app.launch.connection import torchrun_rank
from raytrain_app.storage import text as encoding
from raytrain_app.storage.small_files import read_small

Base = Annotated[bool, typer.Option("--base", help="Ask the model that the run started from.")]
_CHAT_TOKENS = 1024


def predict(
    run: Run,
    rows: Annotated[
        str, typer.Argument(metavar="INPUT", help="A source, such as a file, or {path: ..., split: test}.")
    ],
    output: Annotated[str, typer.Option(help="A .jsonl, .csv or .parquet file or URI.")],
    overrides: Overrides = None,
) -> None:
    """Write each input row again, with the run's prediction. If cut short, the same command continues."""
    count = api.predict(run, yaml_text.parse(rows, "INPUT") if rows.startswith("{") else rows, output, overrides or ())
    if not torchrun_rank():
        print(json.dumps({"output": output, "rows": count}))


def generate(
    run: Run,
    prompts: Annotated[
        list[str] | None,
        typer.Argument(metavar="[PROMPT]...", help="A text, or a row as JSON. Default: each line of stdin."),
    ] = None,
    base: Base = False,
    max_new_tokens: Annotated[int | None, typer.Option(min=1, help="Default: the job's eval.max_new_tokens.")] = None,
    as_json: AsJson = False,
) -> None:
    """Print a run's reply to each prompt."""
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
    overrides: Overrides = None,
    base: Base = False,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="The longest reply.")] = _CHAT_TOKENS,
    tools: Annotated[
        Path | None, typer.Option(help="A JSON file that lists the functions that the model may call.")
    ] = None,
) -> None:
    """Talk to a run's model, which remembers the conversation."""
    functions = _tools_in(tools) if tools else None

    from raytrain_app.prepare.finished import FinishedRun
    from raytrain_app.tools.inference import chat as conversation
    from raytrain_app.tools.inference.local_model import LocalModel

    conversation.chat(LocalModel(FinishedRun.open(run), base, overrides or ()), max_new_tokens, functions)


def _tools_in(file: Path) -> list[dict[str, Any]] | None:
    try:
        return read_tools(encoding.decode(read_small(file)))
    except (OSError, ValueError, BadRow) as error:
        raise JobError(f"--tools: can't read {file} ({first_line(error)}); give a JSON list of functions.") from None


COMMANDS = (predict, generate, chat)
