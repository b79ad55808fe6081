"""Public data sets as they are published: every row's decoded targets against the file, then one step of training.

The expected text is read with the standard library alone. `--no-training` checks the targets only.
"""

import csv
import json
import sys
import tempfile
from collections.abc import Callable
from itertools import groupby
from pathlib import Path

from common import SMOL, parser, run_job
from transformers import AutoTokenizer

from raytrain_app import load_job
from raytrain_app.prepare.run import prepare_run
from raytrain_app.run.folder import RunFolder


def called(function: dict) -> str:
    arguments = function["arguments"]
    body = {"name": function["name"], "arguments": json.loads(arguments) if isinstance(arguments, str) else arguments}
    return f"<tool_call>\n{json.dumps(body, ensure_ascii=False)}\n</tool_call>"


def openai(row: dict) -> list[str]:
    turns = [turn for turn in row["messages"] if turn["role"] == "assistant"]
    said = [[turn.get("content"), *(called(call["function"]) for call in turn.get("tool_calls", []))] for turn in turns]
    return ["\n".join(filter(None, parts)) for parts in said]


def sharegpt(row: dict) -> list[str]:
    turns = [turn for turn in row["conversations"] if turn["from"] in ("gpt", "function_call")]
    return [turn["value"] if turn["from"] == "gpt" else called(json.loads(turn["value"])) for turn in turns]


TOOLS = {"chat_template": "chatml"}
SQUALITY = {
    "prompt": "{document}\n\n{questions[0].question_text}",
    "completion": "{questions[0].responses[0].response_text}",
}
FILES: dict[str, tuple[dict, Callable[[dict], list[str]]]] = {
    "gsm8k/*": ({"prompt": "{question}", "completion": "{answer}"}, lambda row: [row["answer"]]),
    "e2e/*": ({"prompt": "{mr}", "completion": "{ref}"}, lambda row: [row["ref"]]),
    "chat_messages/*": (TOOLS, openai),
    "chat_sharegpt/dummy*": ({}, sharegpt),
    "chat_sharegpt/glaive*": (TOOLS, sharegpt),
    "instruct/identity.json": ({}, lambda row: [row["output"]]),
    "instruct/seed_tasks.jsonl": (
        {"prompt": "{instruction}\n\n{instances[0].input}", "completion": "{instances[0].output}"},
        lambda row: [row["instances"][0]["output"]],
    ),
    "long_squality/*": (SQUALITY, lambda row: [row["questions"][0]["responses"][0]["response_text"]]),
    "scitldr/*": ({"prompt": "{source}", "completion": "{target[0]}"}, lambda row: [row["target"][0]]),
}


def rows_of(path: Path) -> list[dict]:
    with path.open(encoding="utf-8", newline="") as file:
        if path.suffix == ".csv":
            return list(csv.DictReader(file))
        return json.load(file) if path.suffix == ".json" else [json.loads(line) for line in file]


def wrong_rows(job: dict, expected: list[list[str]]) -> list[int]:
    tokenizer, loaded = AutoTokenizer.from_pretrained(SMOL), load_job(job)
    examples = prepare_run(loaded, RunFolder.of(loaded), lambda event: None).train
    wrong = []
    for number, replies in enumerate(expected, 1):
        labels = [label for example in examples.take_rows([number - 1]) for label in example.labels.tolist()]
        runs = [list(run) for is_target, run in groupby(labels, lambda label: label != -100) if is_target]
        if [tokenizer.decode(run) for run in runs] != [f"{reply}<|im_end|>" for reply in replies]:
            wrong.append(number)
    return wrong


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--no-training", action="store_true")
    args, failed = options.parse_args(), False
    for pattern, (settings, replies_of) in FILES.items():
        for path in sorted(args.data.glob(pattern)):
            with tempfile.TemporaryDirectory() as folder:
                job = {
                    "storage": folder,
                    "model": {"path": SMOL, "lora": {}},
                    "data": {"train": str(path), "max_length": 16384, "shuffle": False, **settings},
                    "train": {"steps": 1, "batch_size": 1, "recompute": "all"},
                    "export": {"merge": False},
                }
                expected = [replies_of(row) for row in rows_of(path)]
                wrong = wrong_rows(job, expected)
                trained = "" if args.no_training else f", loss {run_job(job, Path(folder))[1]['loss']:.3f}"
            print(f"== {path.relative_to(args.data)}: {len(expected):,} rows, wrong: {wrong}{trained}", flush=True)
            failed |= bool(wrong)
    sys.exit(failed)


if __name__ == "__main__":
    main()
