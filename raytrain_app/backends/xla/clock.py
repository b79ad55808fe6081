"""Where XLA's time goes: Python tracing a graph, the compiler, and the devices running it."""

import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch_xla.core.xla_model as xm
from torch_xla.debug import metrics, profiler

from raytrain_app.errors import counted
from raytrain_app.training.engine import WriteTrace


class Clock:
    def __init__(self) -> None:
        self._tracing = 0.0

    @contextmanager
    def tracing(self) -> Iterator[None]:
        """Times tracing. A model that reads a tensor's value compiles meanwhile, and that time is left out."""
        started = time.perf_counter() - _metric("CompileTime")[1]
        with profiler.Trace("tracing"):
            yield
        self._tracing += time.perf_counter() - _metric("CompileTime")[1] - started

    def totals(self) -> dict[str, float]:
        xm.wait_device_ops()
        compilations, compiling = _metric("CompileTime")
        return {
            "tracing_seconds": self._tracing,
            "compile_seconds": compiling,
            "device_seconds": _metric("ExecuteReplicatedTime")[1],
            "compilations": compilations,
        }

    @contextmanager
    def profiling(self) -> Iterator[WriteTrace]:
        def write(file: Path) -> list[str]:
            with folder:
                trace = next(Path(folder.name).rglob("*.trace.json.gz"), None)
                if not trace:
                    raise RuntimeError("XLA's profiler left no trace")
                shutil.move(trace, file)
            deltas = {name: total - before[name] for name, total in after.items()}
            return [
                f"  {deltas['tracing_seconds']:8.3f} s  tracing, in Python",
                f"  {deltas['compile_seconds']:8.3f} s  compiling {counted(int(deltas['compilations']), 'graph')}",
                f"  {deltas['device_seconds']:8.3f} s  on the devices",
            ]

        folder = tempfile.TemporaryDirectory()
        before = self.totals()
        profiler.start_trace(folder.name)
        try:
            yield write
            after = self.totals()
        finally:
            profiler.stop_trace()


def _metric(name: str) -> tuple[int, float]:
    """Returns an XLA metric's count and total seconds."""
    count, nanoseconds, _ = metrics.metric_data(name) or (0, 0, None)
    return count, nanoseconds / 1e9
