"""Writing a checkpoint, and restoring an intact one. The methods that write or restore are collectives.

Saving has its own thread and gloo group, and writes a manifest last. torch's `async_save` gives the ranks no step after
the write in which to agree that the checkpoint is complete.
"""

import time
import zlib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from raytrain_app.parallel.mesh import all_gather_objects, on_rank_zero
from raytrain_app.reporting.events import Notice
from raytrain_app.run import attempts
from raytrain_app.run.folder import to_json
from raytrain_app.storage.location import Location, cause_of
from raytrain_app.training.checkpoints.catalog import METRICS, UNFINISHED, Catalog, Checkpoint, CheckpointManifest
from raytrain_app.training.checkpoints.tensors import TensorReader, write_tensors
from raytrain_app.training.engine import State
from raytrain_app.training.preflight import Attempt
from raytrain_app.training.worker import Worker

TRIES = 3
_STORAGE_PATIENCE = 10  # times parallel.timeout, as ranks read and write unequal amounts


class Store:
    def __init__(self, worker: Worker, attempt: Attempt) -> None:
        self._worker = worker
        self._attempt = attempt
        self._catalog = Catalog(attempt.folder.checkpoints, worker.spec.record.id)
        self._damaged: set[Location] = set()
        self.deadline = _STORAGE_PATIENCE * worker.job.parallel.timeout  # seconds
        # Saves run at the same time as training steps, so they need a process group of their own.
        self._group = dist.new_group(backend="gloo", timeout=timedelta(seconds=self.deadline))

    def new(self, step: int) -> Checkpoint:
        return self._catalog.new(step, self._attempt.name)

    def write(self, state: State, manifest: CheckpointManifest, lines: Sequence[dict[str, Any]]) -> list[str]:
        """Returns why each try failed, the same on every rank. `TRIES` reasons mean that the save failed."""
        with suppress(OSError):  # the write will find that too, and is tried again
            on_rank_zero(self._attempt.refuse_if_replaced, self._group)
        causes: list[str] = []
        while len(causes) < TRIES:
            cause = self._write_once(state, manifest, lines)
            if not cause:
                break
            causes.append(cause)
            time.sleep(len(causes) % TRIES)
        return causes

    def _write_once(self, state: State, manifest: CheckpointManifest, lines: Sequence[dict[str, Any]]) -> str | None:
        checkpoint = self.new(manifest.step)
        written, error = write_tensors(state, checkpoint.location, self._group)
        outcomes = all_gather_objects((written, cause_of(error) if error else None), self._group)

        def commit() -> str | None:
            cause = next(filter(None, (cause for _, cause in outcomes)), None)
            is_committed = False
            try:
                if not cause:
                    metrics = as_jsonl(lines)
                    (checkpoint.location / METRICS).write_bytes(metrics)
                    files = {name: file for rank_files, _ in outcomes for name, file in rank_files.items()}
                    files[METRICS] = (len(metrics), zlib.crc32(metrics))
                    self._attempt.refuse_if_replaced()
                    checkpoint.commit(replace(manifest, files=files))
                    is_committed = True
            except OSError as error:
                cause = cause_of(error)
            finally:
                if not is_committed:
                    with suppress(OSError):
                        checkpoint.delete()  # its files may be what filled the disk
            return cause

        return on_rank_zero(commit, self._group)

    def add_evaluation(self, line: dict[str, Any]) -> None:
        """Adds a line's scores to the checkpoint of its step. One write of the manifest does it, so it is atomic."""
        scores = {name: value for name, value in line.items() if name.startswith("eval_")}

        def add() -> None:
            self._attempt.refuse_if_replaced()
            for checkpoint in self._catalog.newest_first():
                if checkpoint.step == line["step"] and checkpoint.manifest and not checkpoint.damage:
                    checkpoint.commit(replace(checkpoint.manifest, evaluation=scores))

        on_rank_zero(add, self._group)

    def prune(self, best_first: Sequence[int]) -> None:
        with suppress(OSError):  # the next save will try again
            self._attempt.refuse_if_replaced()
            self._catalog.prune(self._attempt.name, self._worker.job.checkpoint.keep, best_first, self._damaged)

    def restore_latest(self, state: State) -> Checkpoint | None:
        found = on_rank_zero(self._catalog.newest_first, self._group)
        if self._worker.is_rank_zero:
            self._attempt.refuse_if_replaced()
            for checkpoint in found:
                if checkpoint.damage == UNFINISHED:
                    checkpoint.delete()
        if self._attempt.folder.replaces_a_run:  # the old run's checkpoints may still be there
            found = [each for each in found if attempts.age(each.attempt)[1] == self._attempt.folder.token]
        restored = self._restore(found, state)
        if found and not restored:
            self._worker.report(Notice("No checkpoint can be used, so the run starts from its first step."))
        return restored

    def restore_best(self, best_first: Sequence[int], state: State) -> Checkpoint | None:
        found = on_rank_zero(self._catalog.newest_first, self._group)
        return self._restore((each for step in best_first for each in found if each.step == step), state)

    def _restore(self, candidates: Iterable[Checkpoint], state: State) -> Checkpoint | None:
        mesh = self._worker.mesh
        for checkpoint in candidates:
            local_damage = checkpoint.damage or checkpoint.checksum_damage(slice(mesh.rank, None, mesh.workers))
            by_rank = all_gather_objects(local_damage, self._group)
            damage = next(filter(None, by_rank), None)
            if not damage:
                TensorReader(checkpoint).fill(state, self._group)
                return checkpoint
            self._damaged.add(checkpoint.location)
            self._worker.report(Notice(f"Skipping the checkpoint {checkpoint.location.name}: {damage}."))
        return None


def as_jsonl(lines: Iterable[dict[str, Any]]) -> bytes:
    return "".join(to_json(line) + "\n" for line in lines).encode()
