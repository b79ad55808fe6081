"""T5-small on the E2E data: sacreBLEU on the test set, before and after 300 steps on two workers."""

import json
import sys
import tempfile
from pathlib import Path

from common import parser, run_job


def main() -> None:
    data = parser(__doc__).parse_args().data / "e2e"
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        job = {
            "model": {"path": "google-t5/t5-small"},
            "data": {
                "train": str(data / "trainset.csv"),
                "eval": str(data / "testset_w_refs.csv"),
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
