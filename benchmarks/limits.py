"""Input past a limit, through the whole `raytrain train` command: the seconds and memory that refusing it takes."""

import gzip
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from common import SMOL

LINE = [b"x" * 1_000_000] * 1000
FILES = {
    "line.jsonl": [b'{"text": "', *LINE, b'"}\n'],
    "line.jsonl.gz": [b'{"text": "', *LINE, b'"}\n'],
    "line.csv": [b"prompt,completion\nq,", *LINE, b"\n"],
    "line.txt": LINE,
    "deep.jsonl": [b'{"a":' * 100_000, b"1", b"}" * 100_000],
}


def jobs(folder: Path) -> Iterator[tuple[str, Path]]:
    job = folder / "job.yaml"
    levels = [f"a{level + 1}: &a{level + 1} [{', '.join([f'*a{level}'] * 9)}]" for level in range(12)]
    job.write_text("\n".join(["a0: &a0 [x]", *levels]))
    yield "alias bomb", job
    for name, parts in FILES.items():
        with gzip.open(folder / name, "wb", 1) if name.endswith(".gz") else (folder / name).open("wb") as file:
            file.writelines(parts)
        job.write_text(json.dumps({"storage": str(folder), "model": {"path": SMOL}, "data": {"train": name}}))
        yield name, job
        (folder / name).unlink()


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        for name, job in jobs(Path(folder)):
            started = time.perf_counter()
            command = [sys.executable, "-m", "raytrain_app", "train", job]
            with subprocess.Popen(command, cwd=folder, stderr=subprocess.PIPE, text=True) as process:
                said = process.stderr.read().strip()
                _, status, usage = os.wait4(process.pid, 0)
            seconds, code = time.perf_counter() - started, os.waitstatus_to_exitcode(status)
            print(f"== {name}: exit {code}, {seconds:.1f} s, peak resident {usage.ru_maxrss / 1000:,.0f} MB\n{said}")


if __name__ == "__main__":
    main()
