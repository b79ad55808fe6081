"""SmolLM2-135M-Instruct on GSM8K: the first losses on one worker, and on four with `context: 2`."""

import sys
import tempfile
from pathlib import Path

from cases import job_of
from common import parser, run_job


def main() -> None:
    job = job_of("gsm8k", parser(__doc__).parse_args().data, steps=3, on_cpu=True)
    losses = []
    for layout in (["parallel.workers=1"], ["parallel.workers=4", "parallel.context=2"]):
        with tempfile.TemporaryDirectory() as folder:
            lines, _ = run_job(job, Path(folder), *layout)
        losses.append([line["loss"] for line in lines])
        print(" ".join(layout), *(f"{loss:.7f}" for loss in losses[-1]), flush=True)
    difference = max(abs(one - four) for one, four in zip(*losses, strict=True))
    print(f"largest difference: {difference:.1e}")
    sys.exit(difference > 1e-3)


if __name__ == "__main__":
    main()
