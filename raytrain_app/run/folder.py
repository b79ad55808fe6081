"""The folder that holds a run. A different run is never allowed to write to it."""

import json
import math
import secrets
import shlex
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Literal

from raytrain_app.config.schema.job import Job, exported_folders
from raytrain_app.config.secrets import refuse_secrets
from raytrain_app.errors import JobError
from raytrain_app.run import attempts, dependents, identity, ownership, replacement
from raytrain_app.run import record as job_record
from raytrain_app.run.record import FORMAT, SPARE_FILE, Record, Unreadable, read_content
from raytrain_app.storage import output_files
from raytrain_app.storage.location import Location, storage_errors
from raytrain_app.storage.manifests import Manifest


@dataclass(frozen=True)
class Result:
    """How a run ended. `model` is None for LoRA without merging, `adapter` without LoRA, and both if it was stopped."""

    folder: str
    model: str | None
    adapter: str | None
    metrics: dict[str, Any]
    state: Literal["finished", "stopped"] = "finished"


class RunFolder:
    def __init__(self, path: Location) -> None:
        self.path = path
        self.token = secrets.token_hex(3)  # identifies the command that opened the folder
        self.attempts = attempts.Attempts(path, self.token)
        self.replaces_a_run = False  # whether this command has claimed the folder from another run, under --fresh
        self.pending = path / ownership.PENDING
        self.report = path / "report.html"
        self.tensorboard = path / "tensorboard"
        self.offline_step = path / ownership.OFFLINE_STEP
        self.row_digests = path / ownership.ROW_DIGESTS
        self.checkpoints = path / "checkpoints"
        self.model = path / "model"
        self.adapter = path / "adapter"

    @property
    def is_pending(self) -> bool:
        """Whether this command's run has yet to replace the old one. Every process asks the storage, so all agree."""
        return self.replaces_a_run and (self.pending / job_record.FILE).exists()

    @property
    def home(self) -> Location:
        return self.pending if self.is_pending else self.path

    # A pending run has its own version of each of these files.

    @property
    def job_file(self) -> Location:
        return self.home / job_record.FILE

    @property
    def metrics(self) -> Location:
        return self.home / "metrics.jsonl"

    @property
    def generations(self) -> Location:
        return self.home / "generations.jsonl"

    @property
    def starts(self) -> Location:
        return self.home / "starts.jsonl"

    @property
    def reference(self) -> Location:
        return self.home / ownership.REFERENCE

    @property
    def profiles(self) -> Location:
        return self.home / "profiles"

    @property
    def rollouts(self) -> Location:
        return self.home / "rollouts"

    @property
    def result_file(self) -> Location:
        return self.home / "result.json"

    @classmethod
    def of(cls, job: Job) -> "RunFolder":
        return cls(Location.of(job.storage) / job.name)

    @classmethod
    def find(cls, run: str) -> tuple["RunFolder", Job, Record]:
        """Finds a stored run by its folder or URI, or by its name in the default storage."""
        found = cls.search(run)
        if found is None:
            raise JobError(f"{run}: there is no run here; give the folder that holds job.yaml.")
        return found

    @classmethod
    def search(cls, run: str) -> tuple["RunFolder", Job, Record] | None:
        """Returns what `find` does, or None if there is no such run."""
        refuse_secrets("RUN", run)
        places = [Location.of(run)]
        if places[0].is_local:
            places.append(Location.of(Job.model_fields["storage"].default) / run)
        for folder in map(cls, places):
            stored = folder.stored()
            if stored:
                return folder, *stored
        return None

    def stored(self) -> tuple[Job, Record] | None:
        """Returns the run stored here, or None. Raises `JobError` if there is a run but its job can't be read."""
        try:
            return self._stored()
        except Unreadable as damage:
            raise self._job_is_lost(damage) from None

    def store(self, job: Job, record: Record) -> None:
        for file in (self.home / SPARE_FILE, self.job_file):
            file.write_bytes(job_record.encoded(job, record))

    def restore_job_file(self) -> bool:
        """Restores a missing or truncated job.yaml from its spare copy. Returns whether it did."""
        with storage_errors(self.path):
            spare = self._spare_for(read_content(self.job_file))
            if spare:
                self.job_file.write_bytes(spare)
        return spare is not None

    def needs_training(self, job: Job, record: Record, fresh: bool = False) -> bool:
        """Returns whether to train, and changes nothing. Raises `JobError` if the job may not use this folder."""
        with storage_errors(self.path):
            stored = self._holds_a_run() if fresh else self.same_run(job, record)
            names = [name for name in self.path.listing() if not name.startswith(".")]
            if stored:  # job.yaml may be only a copy, in which case any outputs beside it are not this run's
                names = [name for name in names if name in (*ownership.OUTPUTS, "exports", "ray.log")]
            if names and not (stored and self._was_run_here()):
                raise JobError(
                    f"name: {self.path} holds files that are not a raytrain run, such as {names[0]}; "
                    f"move them elsewhere, or use name={job.name}-2."
                )
            if not fresh and self.result():
                return False
            ownership.refuse_to_write(self.path, fresh)
            if fresh and stored:
                replacement.refuse_to_replace(self.path)
            return True

    @contextmanager
    def claim(self, job: Job, record: Record, fresh: bool = False) -> Iterator[None]:
        """Takes the folder for this command, or refuses without changing it.

        With `fresh`, a run in the folder stays as it is until `replace_old_run` is called.
        """
        with storage_errors(self.path):
            will_train = self.needs_training(job, record, fresh)
            is_new = not (self._holds_a_run() if fresh else self.stored())
            if will_train:
                self.attempts.begin_command()
                replacement.settle(self.path)
            if is_new or (fresh and "wandb" in job.report.trackers):
                self.offline_step.delete()
            if is_new:
                self.store(job, record)
            elif fresh:
                replacement.begin_pending(self.path, self.token, job_record.encoded(job, record))
                self.replaces_a_run = True
            if will_train and not self.replaces_a_run:
                for name in ownership.STATE_FILES:  # which are about to change
                    Manifest.of(self.path / name).file.delete()
        try:
            if will_train:
                self._check_other_runs(job)
            yield
        except JobError:
            with suppress(OSError):  # if training never began, free the name for the corrected job
                if is_new and not self.metrics.exists() and self.attempts.is_newest():
                    for name in (job_record.FILE, SPARE_FILE, "ray.log", ownership.REFERENCE, attempts.FOLDER):
                        (self.path / name).delete()
                    ownership.delete_if_empty(self.path)
            raise
        finally:
            with suppress(OSError):  # the next command would do it too
                if self.replaces_a_run and self.attempts.is_newest():
                    replacement.settle(self.path)

    def replace_old_run(self, job: Job) -> None:
        """Deletes the run that `--fresh` replaces. Call it once the new run has a checkpoint."""
        if self.is_pending:
            replacement.replace_old_run(self.path, job)

    def _check_other_runs(self, job: Job) -> None:
        """Checks again now that other commands can see this one, since they may have started at the same moment."""
        with storage_errors(self.path):
            if self.replaces_a_run:
                replacement.refuse_to_replace(self.path)
            for needed in dependents.runs_needed_by(job):
                if needed != self.path:
                    dependents.register(self.path, needed)
                    replacement.refuse_if_being_replaced(needed)

    def same_run(self, job: Job, record: Record) -> tuple[Job, Record] | None:
        """Returns the stored run, or None. Raises `JobError` if the stored run differs from this job."""
        stored = self.stored()
        if stored is None:
            return None
        stored_job, stored_record = stored
        lines = identity.differences(stored_job, stored_record.content, job, record.content)
        if lines:
            listed = "".join(f"\n  {line}" for line in lines)
            raise JobError(
                f"name: {self.path} holds a different run:{listed}\n"
                f"Give this run another name, such as name={job.name}-2. To train that one longer once it has "
                "finished, also set model.init_from to its folder. To delete it and start afresh, pass --fresh."
            )
        return stored

    def delete_tensorboard_events(self) -> None:
        ownership.delete_from(self.tensorboard)

    def finish(self, metrics: dict[str, Any]) -> None:
        text = to_json({"format": FORMAT, **metrics}, indent=2) + "\n"
        self.result_file.write_bytes(text.encode())
        for name in ownership.STATE_FILES:
            output_files.record(self.path / name)

    def result(self) -> Result | None:
        """Returns None until the run has finished. Raises `JobError` if result.json is damaged."""
        with storage_errors(self.path):
            if not self.result_file.exists():
                return None
            metrics = self._final_metrics()
            if metrics is None:
                again = "exports from the last checkpoint" if self._has_checkpoints() else "trains from the first step"
                raise JobError(
                    f"{self.result_file}: this file is damaged; restore it from a backup, or delete it and run the "
                    f"train command again, which then {again}."
                )
            model = str(self.model) if self.model.is_dir() else None
            adapter = str(self.adapter) if self.adapter.is_dir() else None
        return Result(str(self.path), model, adapter, metrics)

    def missing_exports(self, job: Job) -> list[Location]:
        """Returns the exports that the finished job should have, but whose weights or settings are gone."""
        wanted = [self.path / name for name in exported_folders(job)]
        with storage_errors(self.path):
            return [export for export in wanted if not _holds_a_model(export)]

    def export_is_gone(self, export: Location) -> JobError:
        again = f"make it again from the run's checkpoint with: raytrain export {shlex.quote(str(self.path))}"
        if not self._has_exported_checkpoint():
            again = "train the run again with --fresh, since the checkpoint that it was made from is gone too."
        return JobError(
            f"{export}: the run has finished, but this export is gone or incomplete; restore it from a backup, "
            f"or {again}"
        )

    def _stored(self) -> tuple[Job, Record] | None:
        with storage_errors(self.path):
            content = read_content(self.job_file)
            try:
                return self._decoded(content)
            except Unreadable:
                if not self._has_progress():
                    return None
                spare = self._spare_for(content)
                if spare:
                    return self._decoded(spare)
                raise

    def _spare_for(self, content: bytes | None) -> bytes | None:
        """Returns the spare copy if job.yaml is missing, truncated or zeroed. Any other content may be the user's."""
        spare = read_content(self.home / SPARE_FILE)
        if not spare or spare == content:
            return None
        remains = (content or b"").rstrip(b"\0")
        return spare if spare.startswith(remains) else None

    def _job_is_lost(self, damage: Unreadable) -> JobError:
        is_there = self.job_file.exists()
        has_spare = is_there and (self.path / SPARE_FILE).exists()
        way_back = "move it elsewhere, and the run's spare copy is used" if has_spare else "restore it from a backup"
        first_step = "move job.yaml elsewhere and " if is_there else ""
        return JobError(
            f"{self.job_file}: can't read this run's job ({damage}); {way_back}. The run's other files are untouched. "
            f"To delete them and start again, {first_step}train with --fresh."
        )

    def _decoded(self, content: bytes | None) -> tuple[Job, Record]:
        if content is None:
            raise Unreadable("it is missing")
        job, record = job_record.decoded(content, self.job_file)
        if job_record.is_cut_short(content, record) and self._has_progress():
            raise Unreadable("it is cut short")
        return job, record

    def _holds_a_run(self) -> bool:
        """Returns whether there is a run here, even if its job.yaml is missing or empty."""
        try:
            return self._stored() is not None
        except Unreadable as damage:
            if read_content(self.job_file):
                raise self._job_is_lost(damage) from None
            return True

    def _final_metrics(self) -> dict[str, Any] | None:
        try:
            metrics = dict(json.loads(self.result_file.read_bytes()))
            job_record.refuse_later_format(metrics.pop("format"), self.result_file)
        except (FileNotFoundError, ValueError, TypeError, KeyError):
            return None
        return metrics

    def _has_checkpoints(self) -> bool:
        return self.checkpoints.is_dir() and any(map(ownership.CHECKPOINT.fullmatch, self.checkpoints.listing()))

    def _has_exported_checkpoint(self) -> bool:
        metrics = self._final_metrics() or {}
        step = metrics.get("exported_step", metrics.get("steps"))
        matches = filter(None, map(ownership.CHECKPOINT.fullmatch, self.checkpoints.listing()))
        return any(int(match[1]) == step for match in matches)

    def _has_progress(self) -> bool:
        return self._has_checkpoints() or (self.result_file.exists() and self.attempts.exist())

    def _was_run_here(self) -> bool:
        """Looks for signs of a run other than job.yaml, which users copy. A copied run may lack its hidden files."""
        return self.attempts.exist() or self._has_checkpoints() or self._final_metrics() is not None


def _holds_a_model(export: Location) -> bool:
    names = export.listing() if export.is_dir() else {}
    has_weights = any(name.endswith(".safetensors") for name in names)
    return has_weights and not {"config.json", "adapter_config.json"}.isdisjoint(names)


def finite(values: dict[str, Any]) -> dict[str, Any]:
    """Replaces NaN and infinity, which JSON lacks, with None."""
    return {
        name: None if isinstance(value, float) and not math.isfinite(value) else value for name, value in values.items()
    }


def to_json(values: dict[str, Any], indent: int | None = None) -> str:
    return json.dumps(finite(values), indent=indent, ensure_ascii=False)
