"""Preparing data: time and memory as the rows grow, the second start, and TRL on the same rows and cores.

The rows are GSM8K's, each with its number in front so that no two are alike. Imports are not timed.
"""

import json
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import suppress
from importlib import import_module
from itertools import cycle, islice
from pathlib import Path

import psutil
from common import SMOL, parser


def write_rows(source: Path, target: Path, count: int) -> None:
    rows = [json.loads(line) for line in source.read_text().splitlines()]
    with target.open("w") as file:
        for number, row in enumerate(islice(cycle(rows), count)):
            print(json.dumps({**row, "question": f"{number}. {row['question']}"}), file=file)


def ours(rows: Path) -> tuple[float, int]:
    """All of `raytrain data`, loading the tokenizer included."""
    from raytrain_app.api import preview

    for module in ("launch.parallel_map", "prepare.pipeline"):  # which it would import late
        import_module(f"raytrain_app.{module}")
    data = {"train": str(rows), "prompt": "{question}", "completion": "{answer}"}
    started = time.perf_counter()
    described = preview({"storage": str(rows.parent / "runs"), "model": {"path": SMOL}, "data": data})
    return time.perf_counter() - started, described["tokens"]


def trl(rows: Path, processes: int | None) -> tuple[float, int]:
    """Building the trainer, from rows that are already loaded and in its own form."""
    from datasets import load_dataset
    from transformers import AutoModelForCausalLM, AutoTokenizer
    from trl import SFTConfig, SFTTrainer

    def as_chat(row: dict) -> dict:
        return {
            "prompt": [{"role": "user", "content": row["question"]}],
            "completion": [{"role": "assistant", "content": row["answer"]}],
        }

    multiprocessing.set_start_method("fork", force=True)  # as in a script of its own
    model, tokenizer = AutoModelForCausalLM.from_pretrained(SMOL), AutoTokenizer.from_pretrained(SMOL)
    with tempfile.TemporaryDirectory() as folder:
        dataset = load_dataset("json", data_files=str(rows), split="train", cache_dir=folder)
        dataset = dataset.map(as_chat, remove_columns=dataset.column_names)
        config = SFTConfig(folder, use_cpu=True, bf16=False, report_to="none", dataset_num_proc=processes)
        started = time.perf_counter()
        trainer = SFTTrainer(model, config, train_dataset=dataset, processing_class=tokenizer)
        seconds = time.perf_counter() - started
        return seconds, sum(len(ids) for batch in trainer.train_dataset.iter(1000) for ids in batch["input_ids"])


def private_bytes() -> int:
    """Of all our descendants: the memory that no file backs, with pages that forks share counted once."""
    total = 0
    for process in psutil.Process().children(recursive=True):
        with suppress(OSError):
            lines = Path(f"/proc/{process.pid}/smaps_rollup").read_text().splitlines()
            total += sum(int(line.split()[1]) << 10 for line in lines if line.startswith("Pss_Anon:"))
    return total


def measure(label: str, function: Callable[..., tuple[float, int]], *arguments: object) -> float:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        future, peak = pool.submit(function, *arguments), 0
        while not wait([future], timeout=0.5).done:
            peak = max(peak, private_bytes())
        seconds, tokens = future.result()
    print(f"== {label}: {seconds:.1f} s, {tokens:,} tokens, peak private memory {peak / 1e6:,.0f} MB", flush=True)
    return seconds


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--rows", type=int, default=100_000, help="the larger file has ten times as many")
    args = options.parse_args()
    os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_DATASETS_DISABLE_PROGRESS_BARS": "1"}
    with tempfile.TemporaryDirectory() as folder:
        small, large = Path(folder, "small.jsonl"), Path(folder, "large.jsonl")
        write_rows(args.data / "gsm8k/train.jsonl", small, args.rows)
        write_rows(args.data / "gsm8k/train.jsonl", large, 10 * args.rows)
        first = measure(f"raytrain, {args.rows:,} rows", ours, small)
        best = min(measure(f"TRL, dataset_num_proc={n}", trl, small, n) for n in (os.cpu_count(), None))
        grown = measure(f"raytrain, {10 * args.rows:,} rows", ours, large)
        measure("raytrain, the same again", ours, large)
    print(f"== 10x the rows take {grown / first:.2f}x as long; TRL's best takes {best / first:.2f}x our time")


if __name__ == "__main__":
    main()
