"""A sweep of six short runs of the quickstart, against the same six runs as separate commands.

Each side has a storage of its own, and so tokenises the data once. The script fails if any result differs.
"""

import argparse
import hashlib
import json
import subprocess
import sys
import tempfile
import time
from itertools import product
from pathlib import Path

_ROOT = Path(__file__).parents[1]
_GRID = {"train.learning_rate": [1e-4, 3e-4, 1e-3], "model.lora.rank": [8, 16]}


def timed(command: str, *arguments: str) -> tuple[float, dict]:
    """The seconds that a command takes on the quickstart, and what it prints."""
    started = time.perf_counter()
    words = [sys.executable, "-m", "raytrain_app", command, "jobs/quickstart.yaml", *arguments]
    printed = subprocess.run(words, cwd=_ROOT, check=True, stdout=subprocess.PIPE).stdout
    return time.perf_counter() - started, json.loads(printed)


def outcome(folder: str) -> dict:
    """Each step's loss and gradient norm, every eval score, and a checksum of each file of exported weights."""
    lines = [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]
    result = json.loads(Path(folder, "result.json").read_text())
    weights = sorted(Path(folder).glob("*/*.safetensors"))
    assert lines and weights and "eval_loss" in result
    return {
        "steps": [(line["loss"], line["grad_norm"]) for line in lines],
        "scores": {name: value for name, value in result.items() if "eval_" in name},
        "weights": [hashlib.sha256(file.read_bytes()).hexdigest() for file in weights],
    }


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="for every run on both sides")
    options.add_argument("--concurrent", default="1")
    options.add_argument("--commands", type=int, default=6, help="run only this many separately, and scale their time")
    args = options.parse_args()
    shared = ["train.steps=4", *args.overrides]
    with tempfile.TemporaryDirectory() as storage:
        axes = [f"{key}={values}" for key, values in _GRID.items()]
        flags = ["--json", "--concurrent", args.concurrent]
        sweep_seconds, result = timed("sweep", *axes, *shared, f"storage={storage}", *flags)
        swept = {tuple(trial["values"].values()): outcome(trial["folder"]) for trial in result["trials"]}
    print(f"the sweep: {sweep_seconds:.1f} s", flush=True)
    separate = {}
    seconds = []
    with tempfile.TemporaryDirectory() as storage:
        for number, values in enumerate(list(product(*_GRID.values()))[-args.commands :]):
            overrides = [f"{key}={value}" for key, value in zip(_GRID, values, strict=True)]
            taken, result = timed("train", *overrides, *shared, f"storage={storage}", f"name=run{number}")
            seconds.append(taken)
            separate[values] = outcome(result["folder"])
            print(f"a separate command: {taken:.1f} s", flush=True)
    left_out = len(swept) - len(seconds)
    total = sum(seconds) + left_out * min(seconds)
    print(f"six separate commands: {total:.1f} s, with {left_out} counted as the quickest of the others")
    print(f"the sweep takes {sweep_seconds / total:.1%} of their time")
    differing = [values for values in separate if separate[values] != swept[values]]
    if differing:
        sys.exit("\n".join(f"{values}: {separate[values]} but in the sweep {swept[values]}" for values in differing))
    print("losses, gradient norms, eval scores and exported weights are identical")


if __name__ == "__main__":
    main()
