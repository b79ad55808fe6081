"""T5-small on the E2E data: sacreBLEU on the test set, before and after 300 steps on two workers."""

import csv
import json
import sys
import tempfile
from pathlib import Path

from common import parser, run_job


def as_jsonl(source: Path, target: Path) -> str:
    with source.open(newline="", encoding="utf-8") as file:
        target.write_text("".join(json.dumps(row) + "\n" for row in csv.DictReader(file)))
    return str(target)


def main() -> None:
    data = parser(__doc__).parse_args().data / "e2e"
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        job = {
            "model": {"path": "google-t5/t5-small"},
            "data": {
                "train": as_jsonl(data / "trainset.csv", folder / "train.jsonl"),
                "eval": as_jsonl(data / "testset_w_refs.csv", folder / "test.jsonl"),
                "prompt": "{mr}",
                "completion": "{ref}",
            },
            "train": {"steps": 300, "batch_size": 16, "learning_rate": 1e-3, "schedule": "linear", "warmup": 0},
            "parallel": {"workers": 2, "reshard": False},
            "eval": {"metrics": ["bleu", "rouge"], "max_new_tokens": 80, "batch_size": 64},
        }
        _, metrics = run_job(job, folder, "train.precision=fp32")
    print(json.dumps(metrics, indent=2))
    sys.exit(metrics["eval_bleu"] < 61)


if __name__ == "__main__":
    main()
