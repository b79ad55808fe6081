"""Two workers against one, in turn. On the CPU they share its cores, so 100% would mean that sharding costs nothing."""

import json
import random
import statistics
import tempfile
from pathlib import Path

from cases import job_of
from common import parser, timed_job

LONG = 2048


def compare(name: str, job: dict, layout: list[str], repeats: int) -> None:
    shares = []
    for _ in range(repeats):
        one, two = timed_job(job), timed_job(job, "parallel.workers=2", *layout)
        print(f"{name}: one worker {one}; two {two}", flush=True)
        shares.append(two.speed / one.speed)
    print(f"{name}: median {statistics.median(shares):.0%} of {[round(each, 2) for each in shares]}", flush=True)


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--steps", type=int, default=3)
    options.add_argument("--repeats", type=int, default=3)
    args = options.parse_args()
    compare("GSM8K, sharded", job := job_of("gsm8k", args.data, args.steps), [], args.repeats)
    with tempfile.TemporaryDirectory() as folder:
        rows = [{"input_ids": random.Random(seed).choices(range(100, 40_000), k=LONG)} for seed in range(args.steps)]
        (path := Path(folder, "rows.jsonl")).write_text("".join(f"{json.dumps(row)}\n" for row in rows))
        job |= {"data": {"train": str(path)}, "train": job["train"] | {"batch_size": 1}}
        compare(f"{LONG:,} tokens, context: 2", job, ["parallel.context=2"], args.repeats)


if __name__ == "__main__":
    main()
