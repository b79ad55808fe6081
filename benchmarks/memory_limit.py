"""A speed job with default settings, as in a container whose memory is limited. It needs Linux and root.

The command and all of Ray's processes are shown the limit and their use of it as cgroup files, in a mount namespace of
their own. Nothing enforces the limit, so this samples their private memory, and fails if that was ever above it.
"""

import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil
from cases import NAMES, job_of
from common import Timed, parser, timed_job

_CGROUP = Path("/sys/fs/cgroup")
_INSIDE = "RAYTRAIN_BENCHMARK_NAMESPACE"


def private_bytes() -> int:
    """What all of this process's descendants hold that is not backed by a file. Shared pages count once."""
    total = 0
    for process in psutil.Process().children(recursive=True):
        with suppress(OSError):  # it has ended, or this is not Linux
            lines = Path(f"/proc/{process.pid}/smaps_rollup").read_text().splitlines()
            total += sum(int(line.split()[1]) << 10 for line in lines if line.startswith(("Pss_Anon", "Pss_Shmem")))
    return total


def watched(train: Callable[[], Timed], on_sample: Callable[[int], None] = lambda _: None) -> tuple[Timed, int]:
    """Trains, and also returns the peak of `private_bytes`, which is sampled twice a second."""

    def watch() -> None:
        while not done.wait(0.5):
            samples.append(private_bytes())
            on_sample(samples[-1])

    samples, done = [0], threading.Event()
    threading.Thread(target=watch, daemon=True).start()
    try:
        return train(), max(samples)
    finally:
        done.set()


def show_use(used: int) -> None:
    for name, text in (("memory.current", used), ("memory.stat", f"anon {used}\ninactive_file 0\nactive_file 0")):
        (_CGROUP / "next").write_text(f"{text}\n")
        (_CGROUP / "next").replace(_CGROUP / name)


def main() -> None:
    options = parser(__doc__)
    options.add_argument("name", choices=NAMES)
    options.add_argument("mebibytes", type=int)
    options.add_argument("--steps", type=int, default=3)
    options.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    args = options.parse_args()
    if _INSIDE not in os.environ:
        mounting = f'mount -t tmpfs none {_CGROUP} && {_INSIDE}=1 exec "$@"'
        os.execvp("unshare", ["unshare", "--mount", "sh", "-c", mounting, "sh", *sys.orig_argv])
    (_CGROUP / "memory.max").write_text(f"{args.mebibytes << 20}\n")
    show_use(0)
    timed, peak = watched(lambda: timed_job(job_of(args.name, args.data, args.steps), *args.set), show_use)
    print(f"{timed}; all processes took {peak >> 20:,} of {args.mebibytes:,} MiB")
    sys.exit(peak > args.mebibytes << 20)


if __name__ == "__main__":
    main()
