"""What the benchmarks share: their --data option, and running a job as a user would."""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    data = os.environ.get("RAYTRAIN_DATA")
    parser.add_argument(
        "--data", type=Path, default=data, required=not data, help="see docs/performance.md; default: $RAYTRAIN_DATA"
    )
    return parser


def gsm8k_job(data: Path, steps: int) -> dict:
    return {
        "model": {"path": SMOL},
        "data": {
            "train": str(data / "gsm8k/train.jsonl"),
            "prompt": "{question}",
            "completion": "{answer}",
            "shuffle": False,
        },
        "train": {"steps": steps, "batch_size": 16, "precision": "fp32", "schedule": "constant", "warmup": 0},
        "parallel": {"device": "cpu"},
    }


def run_job(job: dict, folder: Path, *overrides: str) -> tuple[list[dict], dict]:
    """The lines of metrics.jsonl, and the final metrics."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "job.yaml").write_text(json.dumps({**job, "storage": str(folder), "name": "run"}))
    command = [sys.executable, "-m", "raytrain_app", "train", str(folder / "job.yaml"), *overrides]
    result = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    lines = Path(result["folder"], "metrics.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines], result["metrics"]
