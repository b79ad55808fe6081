"""Tokens per second of raytrain and of TRL's SFTTrainer, in turn, on the same rows, model and cores.

raytrain alternates with the best of a sweep of TRL's settings. The first step of each run is not timed.
"""

import json
import multiprocessing
import os
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from itertools import islice
from pathlib import Path
from unittest.mock import patch

from common import SMOL, gsm8k_job, parser, run_job

from raytrain_app.planning.allocator import CPU_WORKER_ENVIRONMENT, keeping_freed_memory

SWEEP = [
    {"per_device_train_batch_size": 1},
    {"per_device_train_batch_size": 2},
    {"per_device_train_batch_size": 4, "padding_free": True, "max_length": None},
]


def trl_steps(data: Path, steps: int, settings: dict, allocator: bool) -> tuple[list[float], float]:
    """Each step's seconds, and the first loss."""
    import torch
    from datasets import Dataset
    from transformers import AutoModelForCausalLM, TrainerCallback
    from trl import SFTConfig, SFTTrainer

    with (data / "gsm8k/train.jsonl").open() as file:
        rows = [json.loads(line) for line in islice(file, 16 * steps)]
    chats = [
        {
            "prompt": [{"role": "user", "content": row["question"]}],
            "completion": [{"role": "assistant", "content": row["answer"]}],
        }
        for row in rows
    ]
    seconds: list[float] = []

    class Clock(TrainerCallback):
        def on_step_begin(self, *args: object, **kwargs: object) -> None:
            self.started = time.perf_counter()

        def on_step_end(self, *args: object, **kwargs: object) -> None:
            seconds.append(time.perf_counter() - self.started)

    with tempfile.TemporaryDirectory() as folder:
        config = SFTConfig(
            folder,
            max_steps=steps,
            gradient_accumulation_steps=16 // settings["per_device_train_batch_size"],
            gradient_checkpointing=False,
            train_sampling_strategy="sequential",
            learning_rate=2e-5,
            lr_scheduler_type="constant",
            use_cpu=True,
            bf16=False,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            **settings,
        )
        model = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
        trainer = SFTTrainer(model, config, train_dataset=Dataset.from_list(chats), callbacks=[Clock()])
        with keeping_freed_memory("cpu") if allocator else nullcontext():
            trainer.train()
    return seconds, trainer.state.log_history[0]["loss"]


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--steps", type=int, default=3)
    options.add_argument("--repeats", type=int, default=2)
    options.add_argument("--no-sweep", action="store_true", help="take TRL's batch 1 x accumulation 16 as its best")
    args = options.parse_args()
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

    def ours() -> tuple[float, int]:
        with tempfile.TemporaryDirectory() as folder:
            lines, _ = run_job(gsm8k_job(args.data, args.steps), Path(folder), "parallel.workers=1")
        tokens = sum(line["tokens"] for line in lines[1:])
        speed = tokens / sum(line["seconds"] for line in lines[1:])
        print(f"== raytrain: {speed:.1f} tokens/s, first loss {lines[0]['loss']:.4f}", flush=True)
        return speed, tokens

    def theirs(settings: dict, tokens: int, allocator: bool = False) -> float:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            seconds, loss = pool.submit(trl_steps, args.data, args.steps, settings, allocator).result()
        speed = tokens / sum(seconds[1:])
        note = " given raytrain's allocator settings" * allocator
        print(f"== TRL {settings}{note}: {speed:.1f} tokens/s, first loss {loss:.4f}", flush=True)
        return speed

    speed, tokens = ours()
    swept = [theirs(settings, tokens) for settings in SWEEP[: 1 if args.no_sweep else None]]
    best = SWEEP[swept.index(max(swept))]
    pairs = [(speed, max(swept)), *((ours()[0], theirs(best, tokens)) for _ in range(args.repeats - 1))]
    with patch.dict(os.environ, CPU_WORKER_ENVIRONMENT):
        theirs(best, tokens, allocator=True)
    ratios = [mine / other for mine, other in pairs]
    print(f"== ratio to TRL's best: median {statistics.median(ratios):.2f}, each {[round(r, 2) for r in ratios]}")


if __name__ == "__main__":
    main()
