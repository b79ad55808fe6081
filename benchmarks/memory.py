"""Each job's measured peak memory, against `raytrain plan` and against its budget in memory_budgets.json.

Run it when constraints.txt changes. It fails if a job takes 10% more than its budget, or the plan is out by 15%.
"""

import json
import sys
import tempfile
from pathlib import Path

from common import SMOL, parser, run_job

import raytrain_app

BUDGETS = Path(__file__).with_name("memory_budgets.json")
MOST_RISE, MOST_ERROR = 0.10, 0.15

MODELS = {
    "smol": SMOL,
    "gpt2": "openai-community/gpt2",
    "distilgpt2": "distilbert/distilgpt2",
    "t5": "google-t5/t5-small",
}
LORA, CONTEXT = "model.lora={}", ["parallel.workers=2", "parallel.context=2"]

# By name: the model, the length of its examples (None for GSM8K's own), and overrides.
CASES = {
    # The estimate's constants for the CPU's allocator were set with these in view.
    "smol": ("smol", None, ["train.batch_size=4"]),
    "smol-lora-context": ("smol", 512, [LORA, "train.batch_size=1", *CONTEXT]),
    "smol-recompute": ("smol", 256, ["train.batch_size=2", "train.recompute=all", "parallel.workers=2"]),
    "gpt2": ("gpt2", 256, ["train.batch_size=2"]),
    "gpt2-lora-accumulating": ("gpt2", None, [LORA, "train.batch_size=4", "train.micro_tokens=256"]),
    "t5": ("t5", None, ["train.batch_size=8", "parallel.workers=2"]),
    # These were chosen afterwards.
    "smol-hsdp": ("smol", 64, ["train.batch_size=4", "parallel={workers: 4, shard: 2}"]),
    "smol-lora-long-recompute": ("smol", 1536, [LORA, "train={batch_size: 1, steps: 2, recompute: 2}"]),
    "gpt2-context-recompute": ("gpt2", 600, ["train={batch_size: 1, steps: 2, recompute: all}", *CONTEXT]),
    "gpt2-saving": ("distilgpt2", None, ["train.batch_size=2", "checkpoint.every=1"]),
    "t5-lora-context": ("t5", 400, [LORA, "train.batch_size=2", *CONTEXT]),
    "t5-ddp-accumulating": (
        "t5",
        100,
        ["train.batch_size=8", "train.micro_tokens=300", "parallel={workers: 2, shard: none}"],
    ),
}


def job_of(name: str, data: Path, folder: Path) -> tuple[dict, list[str]]:
    model, length, overrides = CASES[name]
    rows = {"train": str(data / "gsm8k/train.jsonl"), "prompt": "{question}", "completion": "{answer}"}
    if length:
        labels = {"labels": list(range(100, 100 + length // 2))} if model == "t5" else {}
        unlike = [{"input_ids": list(range(first, first + length))} | labels for first in range(100, 132)]
        (folder / "rows.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in unlike))
        rows = {"train": str(folder / "rows.jsonl")}
    job = {"model": {"path": MODELS[model]}, "data": rows, "train": {"steps": 3}}
    return job, [*overrides, "parallel.device=cpu", "train.precision=fp32"]


def faults(measured: int, planned: int, budget: int | None) -> list[str]:
    found = ["over its budget"] * (measured >= (1 + MOST_RISE) * (budget or 0))
    return found + ["far from its plan"] * (abs(planned / measured - 1) > MOST_ERROR)


def main() -> None:
    options = parser(__doc__)
    options.add_argument("names", nargs="*", metavar="CASE", help="default: all")
    options.add_argument("--record", action="store_true", help="make what is measured the new budgets")
    arguments = options.parse_args()
    budgets, has_failed = json.loads(BUDGETS.read_text()), False
    for name in arguments.names or CASES:
        with tempfile.TemporaryDirectory() as scratch:
            job, overrides = job_of(name, arguments.data, Path(scratch))
            planned = raytrain_app.plan(job, overrides).peak_memory_bytes
            measured = run_job(job, Path(scratch), *overrides)[0][-1]["peak_memory_bytes"]
        if arguments.record:
            BUDGETS.write_text(json.dumps(budgets := budgets | {name: measured}, indent=2) + "\n")
        found = faults(measured, planned, budget := budgets.get(name))
        has_failed |= bool(found)
        print(
            f"{name:32} measured {measured >> 20:6,} MiB  planned {planned >> 20:6,} ({planned / measured - 1:+.1%})  "
            f"budget {f'{budget >> 20:6,}' if budget else 'none'}  {', '.join(found)}",
            flush=True,
        )
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
