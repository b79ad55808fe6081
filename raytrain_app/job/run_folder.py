"""The folder that holds a run, and the rule that no other run may take it."""

import json
import math
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from raytrain_app.job import identity, yaml_text
from raytrain_app.job.errors import JobError
from raytrain_app.job.loading import RECORD_KEY, load_job, read_yaml
from raytrain_app.job.schema import Job

FORMAT = 1
_LOCK = ".lock"
_NEW_NAME = "Give this run another name, such as name={}-2"


@dataclass(frozen=True)
class Result:
    """A finished run. `model` is None for LoRA without merging, `adapter` without LoRA."""

    folder: str
    model: str | None
    adapter: str | None
    metrics: dict[str, Any]


@dataclass(frozen=True)
class Record:
    """What job.yaml holds beside the resolved job."""

    started: str  # ISO date
    content: dict[str, str]  # see identity.differences
    versions: dict[str, str]
    form: str | None = None  # of most training rows, which says how to lay out a prompt


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @classmethod
    def of(cls, job: Job) -> "RunFolder":
        if "://" in job.storage:
            raise JobError("storage: URIs are not supported; use a local folder, or one that all nodes mount.")
        return cls(Path(job.storage).expanduser().resolve() / job.name)

    @property
    def job_file(self) -> Path:
        return self.path / "job.yaml"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def generations(self) -> Path:
        return self.path / "generations.jsonl"

    @property
    def model(self) -> Path:
        return self.path / "model"

    @property
    def adapter(self) -> Path:
        return self.path / "adapter"

    @property
    def result_file(self) -> Path:
        return self.path / "result.json"

    @property
    def log(self) -> Path:
        return self.path / "ray.log"

    def stored(self) -> tuple[Job, Record] | None:
        """The run that lives here, if one does."""
        if not self.job_file.is_file():
            return None
        raw = read_yaml(self.job_file)
        record = raw.get(RECORD_KEY)
        if not isinstance(record, dict) or not isinstance(record.get("format"), int):
            return None
        if record["format"] > FORMAT:
            raise JobError(f"{self.job_file}: written by a newer raytrain; upgrade to open this run.")
        return load_job(raw), Record(record["started"], record["content"], record["versions"], record.get("form"))

    def store(self, job: Job, record: Record) -> None:
        text = yaml_text.dump({**job.model_dump(), RECORD_KEY: {"format": FORMAT, **asdict(record)}})
        write_atomically(self.job_file, text)

    @contextmanager
    def claim(self, job: Job, record: Record) -> Iterator[None]:
        """Holds the folder for this run, or refuses without changing it."""
        self._refuse_another_run(job, record)
        if self.result_file.exists():
            yield
            return
        lock = FileLock(self.path / _LOCK, timeout=0)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except Timeout:
            raise JobError(
                f"name: the run in {self.path} is being trained by another process. "
                f"{_NEW_NAME.format(job.name)}, or wait for it."
            ) from None
        except OSError as error:
            raise JobError(f"storage: can't write {self.path} ({error.strerror}); choose another.") from None
        is_new = False
        try:
            self._refuse_another_run(job, record)  # one may have come and gone before the lock was ours
            is_new = not self.job_file.exists()
            if is_new:
                self.store(job, record)
            yield
        except JobError:
            if is_new and not self.metrics.exists():  # it never began, so the mended job may have the name
                shutil.rmtree(self.path, ignore_errors=True)
            raise
        finally:
            lock.release()

    def _refuse_another_run(self, job: Job, record: Record) -> None:
        advice = _NEW_NAME.format(job.name)
        if stored := self.stored():
            if lines := identity.differences(stored[0], stored[1].content, job, record.content):
                listed = "".join(f"\n  {line}" for line in lines)
                raise JobError(f"name: {self.path} holds a different run:{listed}\n{advice}.")
        elif self.path.is_dir() and {p.name for p in self.path.iterdir()} - {_LOCK, "job.yaml.partial"}:
            raise JobError(f"name: {self.path} holds files that are not a raytrain run. {advice}.")

    def finish(self, metrics: dict[str, Any]) -> None:
        write_atomically(self.result_file, to_json({"format": FORMAT, **metrics}, indent=2) + "\n")

    def result(self) -> Result | None:
        """None until the run has finished."""
        if not self.result_file.exists():
            return None
        metrics = json.loads(self.result_file.read_text(encoding="utf-8"))
        del metrics["format"]
        model, adapter = (str(path) if path.is_dir() else None for path in (self.model, self.adapter))
        return Result(str(self.path), model, adapter, metrics)


def to_json(values: dict[str, Any], indent: int | None = None) -> str:
    """JSON has no NaN or infinity, so those become null."""
    finite = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in values.items()}
    return json.dumps(finite, indent=indent, ensure_ascii=False)


def write_atomically(path: Path, text: str) -> None:
    partial = path.with_name(path.name + ".partial")
    partial.write_text(text, encoding="utf-8")
    partial.replace(path)
