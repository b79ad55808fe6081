"""The commands that use a finished run's model."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from raytrain_app import api
from raytrain_app.cli.arguments import AsJson, Run, RunOrModel, overrides_argument
from raytrain_app.config import yaml_text
from raytrain_app.data.chat.reading import read_tools
from raytrain_app.data.readers.standard_input import piped_batches
from raytrain_app.data.rows import BadRow
from raytrain_app.errors import JobError, first_line
from raytrain_app.launch.connection import torchrun_rank
from raytrain_app.storage.small_files import read_small
from raytrain_app.storage.text import decode
from raytrain_app.tools.inference.overrides import REPLY_LIMITS, is_an_override, overridden_keys

Base = Annotated[bool, typer.Option("--base", help="Use the model that the run started from.")]


def predict(
    run: RunOrModel,
    rows: Annotated[
        str, typer.Argument(metavar="INPUT", help="A data file, or a source such as '{path: owner/set, split: test}'.")
    ],
    output: Annotated[str, typer.Option(metavar="FILE", help="The .jsonl, .csv, .xlsx or .parquet file or URI.")],
    overrides: Annotated[list[str] | None, overrides_argument("sampling.max_new_tokens=512")] = None,
    base: Base = False,
) -> None:
    """Add a model's prediction to each row of a file.

    If the command is interrupted, run it again to continue.

    \b
    Examples:
      raytrain predict runs/notes new.csv --output predicted.csv
      raytrain predict runs/notes new.csv parallel.workers=8 --output out.jsonl
      raytrain predict Qwen/Qwen3-0.6B new.csv --output out.jsonl
    """
    source = yaml_text.parse(rows, "INPUT") if rows.startswith("{") else rows
    count = api.predict(run, source, output, overrides or (), base=base)
    if not torchrun_rank():
        print(json.dumps({"output": output, "rows": count}))


def generate(
    run: Run,
    arguments: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[PROMPT]... [KEY=VALUE]...",
            help="A text, a row as JSON, or a job setting to override. Default: each line of stdin is a prompt.",
        ),
    ] = None,
    base: Base = False,
    max_new_tokens: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, help="The most tokens in a reply. Default: it follows the run's data."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Print a run's reply, class or score for each prompt.

    \b
    Examples:
      raytrain generate runs/notes "Lunch at the old mill, Friday 1pm"
      raytrain generate runs/notes "Lunch on Friday" sampling.temperature=0.7
      raytrain generate runs/notes --base --json < prompts.txt
    """
    overrides = [argument for argument in arguments or () if is_an_override(argument)]
    prompts = [argument for argument in arguments or () if argument not in overrides]
    batches = [prompts] if prompts else piped_batches()
    _overrides_the_limit(overrides, max_new_tokens)

    from raytrain_app.prepare.used_model.finished import FinishedRun
    from raytrain_app.tools.inference.local_model import LocalModel
    from raytrain_app.tools.inference.local_scores import LocalScorer
    from raytrain_app.tools.inference.prompts import print_predictions, print_replies

    finished = FinishedRun.open(run)
    objective = finished.job.objective_settings
    if max_new_tokens and not objective.generates:
        raise JobError(f"--max-new-tokens: {objective.model_name} generates no text; remove it.")
    model = LocalModel(finished, base, overrides)
    if objective.generates:
        print_replies(model, batches, max_new_tokens or model.max_new_tokens, as_json)
    else:
        print_predictions(LocalScorer(model, finished), batches, as_json)


def chat(
    run: Run,
    overrides: Annotated[list[str] | None, overrides_argument("sampling.temperature=0.7")] = None,
    base: Base = False,
    max_new_tokens: Annotated[
        int | None,
        typer.Option(
            metavar="N", min=1, help="The most tokens in a reply. Default: 1024, or more if the data needs it."
        ),
    ] = None,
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
    has_limit = _overrides_the_limit(overrides or [], max_new_tokens)

    from raytrain_app.prepare.used_model.finished import FinishedRun
    from raytrain_app.tools.inference.chat import chat
    from raytrain_app.tools.inference.local_model import LocalModel

    model = LocalModel(FinishedRun.open(run), base, overrides or (), "chat")
    limit = model.max_new_tokens if has_limit else max_new_tokens or model.max_new_tokens_in_chat
    chat(model, limit, functions)


def _overrides_the_limit(overrides: list[str], max_new_tokens: int | None) -> bool:
    """Tells whether an override limits the replies. Raises if the option does too."""
    keys = [key for key in overridden_keys(each for each in overrides if "=" in each) if key in REPLY_LIMITS]
    if keys and max_new_tokens:
        raise JobError(f"{keys[0]}: --max-new-tokens already sets the limit; keep one of the two.")
    return bool(keys)


def _tools_in(file: Path) -> list[dict[str, Any]] | None:
    """Reads the function definitions in the file that `--tools` names."""
    try:
        return read_tools(decode(read_small(file)))
    except (OSError, ValueError, BadRow) as error:
        raise JobError(f"--tools: can't read {file} ({first_line(error)}); give a JSON list of functions.") from None


COMMANDS = (predict, generate, chat)
