"""The jobs that speed is measured on. Device and precision are `auto`, so they run as they are on a GPU."""

import json
from pathlib import Path

from common import SMOL

NAMES = ("gsm8k", "gsm8k-lora", "system-prompt", "t5")


def job_of(name: str, data: Path, steps: int, on_cpu: bool = False) -> dict:
    gsm8k = data / "gsm8k/train.jsonl"
    job = {
        "model": {"path": SMOL},
        "data": {"train": str(gsm8k), "prompt": "{question}", "completion": "{answer}", "shuffle": False},
        "train": {"steps": steps, "batch_size": 16, "schedule": "constant", "warmup": 0},
        "parallel": {"workers": 1},
    }
    if on_cpu:
        job["parallel"]["device"], job["train"]["precision"] = "cpu", "fp32"
    if name == "gsm8k-lora":
        job["model"]["lora"] = {"rank": 16, "alpha": 32}
    if name == "system-prompt":
        worked = [json.loads(line) for line in gsm8k.read_text().splitlines()[-3:]]
        job["data"]["system"] = "\n\n".join(f"{row['question']}\n{row['answer']}" for row in worked)
    if name == "t5":  # its steps are a tenth as long, and its file is sorted
        job["model"]["path"], job["train"]["steps"] = "google-t5/t5-small", 5 * steps
        job["data"] = {"train": str(data / "e2e/trainset.csv"), "prompt": "{mr}", "completion": "{ref}"}
    return job
