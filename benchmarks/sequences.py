"""Runs many random sequences of commands, failures and a user's edits, and checks that nothing is lost."""

import argparse
import sys
import tempfile
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))
from tests.support.sequences import run_sequences


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--sequences", type=int, default=2000)
    options.add_argument("--first-seed", type=int, default=0)
    options.add_argument("--commands", type=int, default=3, help="in each sequence")
    args, started = options.parse_args(), time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        counts = run_sequences(Path(folder), range(args.first_seed, args.first_seed + args.sequences), args.commands)
    print(f"{args.sequences:,} sequences in {time.monotonic() - started:,.0f} s lost nothing: {dict(counts)}")


if __name__ == "__main__":
    main()
