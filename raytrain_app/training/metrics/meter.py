"""Measuring a step: its time and where that went, its speed, its memory, and on request a profiler's trace."""

import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

from raytrain_app.config.schema.job import profiled_steps
from raytrain_app.data.examples import Example
from raytrain_app.errors import RaytrainError, first_line
from raytrain_app.model.load.base import DTYPES
from raytrain_app.planning.devices import peak_flops, peak_memory
from raytrain_app.reporting.events import Notice
from raytrain_app.reporting.stored_run import Line
from raytrain_app.training.worker import Worker


class Meter:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._started = 0.0
        self._saving = 0.0
        self._totals: dict[str, float] = {}

    def start_step(self) -> None:
        self._totals = self._worker.engine.totals()
        self._started = time.perf_counter()
        self._worker.mesh.stopwatch.start()
        self._worker.engine.data_stopwatch.start()

    @contextmanager
    def saving(self) -> Iterator[None]:
        """Times a checkpoint's pause. It counts towards the next step, since this step's line is already written."""
        started = time.perf_counter()
        yield
        self._saving = time.perf_counter() - started

    def end_step(self, examples: Sequence[Example]) -> Line:
        """Returns the step's costs over all ranks. This is a collective."""
        worker = self._worker
        mesh = worker.mesh
        deltas = {name: round(total - self._totals[name], 6) for name, total in worker.engine.totals().items()}
        waited = mesh.stopwatch.stop()
        if mesh.workers == 1:
            waited = 0.0
        on_data = worker.engine.data_stopwatch.stop()
        elapsed = time.perf_counter() - self._started
        by_rank = mesh.gather(on_data, waited, self._saving, elapsed, peak_memory(mesh.device))
        data, communication, saving, stepping = by_rank[:, :4].mean(0).tolist()
        seconds = time.perf_counter() - self._started
        tokens = sum(example.tokens for example in examples)
        times = {
            "data": data,
            "compute": max(0, stepping - data - communication),
            "communication": communication,
            "checkpoint": saving,
        }
        return {
            "tokens": tokens,
            "target_tokens": sum(example.targets for example in examples),
            "seconds": seconds,
            "peak_memory_bytes": int(by_rank[:, 4].max()),
            "tokens_per_second": round(tokens / seconds, 2),
            **{f"{name}_share": round(spent / sum(times.values()), 6) for name, spent in times.items()},
            **deltas,
        }

    def with_mfu(self, cost: Line, examples: Sequence[Example]) -> Line:
        """Adds the model FLOPs utilisation. The first call measures the peak, and is a collective."""
        worker = self._worker
        if worker.footprint is None:
            return cost | {"mfu": None}
        flops = worker.footprint.step_flops(examples, worker.execution.share_prefixes)
        mfu = flops / cost["seconds"] / self._peak_flops if flops else 0.0
        return cost | {"mfu": float(f"{mfu:.6g}")}  # a tiny model on a GPU has less than a millionth

    @contextmanager
    def profiling(self, step: int) -> Iterator[None]:
        """Traces the step on rank 0, if the job's `profile` names it."""
        worker = self._worker
        if not (worker.is_rank_zero and step in profiled_steps(worker.job)):
            yield
            return
        with worker.engine.profiling() as write_trace:
            yield
        target = worker.spec.folder.profiles / f"step-{step}.json.gz"
        try:
            with tempfile.TemporaryDirectory() as scratch:
                trace = Path(scratch, target.name)
                summary = write_trace(trace)
                target.upload(trace)
        except (OSError, RuntimeError, RaytrainError) as error:
            worker.report(Notice(f"Warning: can't write {target} ({first_line(error)})."))
        else:
            kept_at = worker.spec.folder.path / "profiles" / target.name  # where it moves to, under --fresh
            worker.report(Notice("\n".join([f"Step {step} is traced in {kept_at}", *summary])))

    @cached_property
    def _peak_flops(self) -> float:
        """Returns the peak matmul FLOP/s of all workers. Read it after a step, as idle cores start at half speed."""
        mesh = self._worker.mesh
        execution = self._worker.execution
        mesh.gather(0)  # workers that share cores have to measure at the same time
        local = peak_flops(mesh.device, DTYPES[execution.precision], execution.threads)
        return mesh.gather(local).sum().item()
