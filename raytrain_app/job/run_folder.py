"""The folder that holds a run, and the rule that no other run may take it."""

import json
import math
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from typing import Any

from raytrain_app.job import attempts, identity, yaml_text
from raytrain_app.job.errors import JobError
from raytrain_app.job.loading import MAX_JOB_BYTES, RECORD_KEY, load_job, parse_yaml
from raytrain_app.job.location import Location, storage_errors
from raytrain_app.job.schema import Job
from raytrain_app.job.secrets import refuse_secrets

FORMAT = 1
# result.json goes first, so that a folder which is half emptied never passes for finished.
_OUTPUTS = (
    *("result.json", "checkpoints", "model", "adapter", "exports", "metrics.jsonl", "generations.jsonl"),
    *("starts.jsonl", "report.html", "profiles", "tensorboard", ".wandb-step"),
)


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
    id: str = ""  # tells this run's checkpoints from those of one that had its name before


@dataclass(frozen=True)
class RunFolder:
    path: Location
    token: str = field(default_factory=lambda: secrets.token_hex(3))  # of the command that opened it

    @classmethod
    def of(cls, job: Job) -> "RunFolder":
        return cls(Location.of(job.storage) / job.name)

    @classmethod
    def find(cls, run: str) -> tuple["RunFolder", Job, Record]:
        """`run` is a run's folder or URI, or its name in the default storage."""
        refuse_secrets("RUN", run)
        places = [Location.of(run)]
        if places[0].is_local:
            places.append(Location.of(Job.model_fields["storage"].default) / run)
        for folder in map(cls, places):
            if stored := folder.stored():
                return folder, *stored
        raise JobError(f"{run}: there is no run here; give the folder that holds job.yaml.")

    @property
    def job_file(self) -> Location:
        return self.path / "job.yaml"

    @property
    def metrics(self) -> Location:
        return self.path / "metrics.jsonl"

    @property
    def generations(self) -> Location:
        return self.path / "generations.jsonl"

    @property
    def starts(self) -> Location:
        return self.path / "starts.jsonl"

    @property
    def report(self) -> Location:
        return self.path / "report.html"

    @property
    def profiles(self) -> Location:
        return self.path / "profiles"

    @property
    def tensorboard(self) -> Location:
        return self.path / "tensorboard"

    @property
    def offline_step(self) -> Location:
        return self.path / ".wandb-step"

    @property
    def checkpoints(self) -> Location:
        return self.path / "checkpoints"

    @property
    def model(self) -> Location:
        return self.path / "model"

    @property
    def adapter(self) -> Location:
        return self.path / "adapter"

    @property
    def result_file(self) -> Location:
        return self.path / "result.json"

    @property
    def attempts(self) -> attempts.Attempts:
        return attempts.Attempts(self.path, self.token)

    def stored(self) -> tuple[Job, Record] | None:
        """The run that lives here, if one does."""
        with storage_errors(self.path):
            if not self.job_file.info().is_file:
                return None
            raw = parse_yaml(self.job_file.read_with(lambda file: file.read(MAX_JOB_BYTES + 1)), self.job_file)
        record = raw.get(RECORD_KEY)
        if not isinstance(record, dict) or not isinstance(record.get("format"), int):
            return None
        if record.pop("format") > FORMAT:
            raise JobError(f"{self.job_file}: written by a newer raytrain; upgrade to open this run.")
        return load_job(raw), Record(**{key: record[key] for key in Record.__annotations__ if key in record})

    def store(self, job: Job, record: Record) -> None:
        text = yaml_text.dump({**job.model_dump(), RECORD_KEY: {"format": FORMAT, **asdict(record)}})
        self.job_file.write_bytes(text.encode())

    @contextmanager
    def claim(self, job: Job, record: Record, fresh: bool = False) -> Iterator[None]:
        """Takes the folder for this command, or refuses without changing it. `fresh` deletes the run in it."""
        with storage_errors(self.path):
            stored = self.stored() if fresh else self.same_run(job, record)
            if not stored and any(not name.startswith(".") for name in self.path.listing()):
                raise JobError(f"name: {self.path} holds files that are not a raytrain run; use name={job.name}-2.")
            if fresh or not self.result_file.exists():
                self.attempts.begin_command()
            if fresh or not stored:
                for name in _OUTPUTS:
                    (self.path / name).delete()
                self.store(job, record)
        try:
            yield
        except JobError:
            with suppress(OSError):  # if it never began, the mended job may have the name
                if not stored and not self.metrics.exists() and self.attempts.is_newest():
                    for name in ("job.yaml", "ray.log", attempts.FOLDER):
                        (self.path / name).delete()
                    if not self.path.listing():
                        self.path.delete()
            raise

    def same_run(self, job: Job, record: Record) -> tuple[Job, Record] | None:
        """The stored run, which has to be this one."""
        stored = self.stored()
        if stored and (lines := identity.differences(stored[0], stored[1].content, job, record.content)):
            listed = "".join(f"\n  {line}" for line in lines)
            raise JobError(
                f"name: {self.path} holds a different run:{listed}\n"
                f"Give this run another name, such as name={job.name}-2. To train that one longer once it has "
                "finished, also set model.init_from to its folder. To delete it and start afresh, pass --fresh."
            )
        return stored

    def finish(self, metrics: dict[str, Any]) -> None:
        self.result_file.write_bytes((to_json({"format": FORMAT, **metrics}, indent=2) + "\n").encode())

    def result(self) -> Result | None:
        """None until the run has finished."""
        with storage_errors(self.path):
            if not self.result_file.exists():
                return None
            metrics = json.loads(self.result_file.read_bytes())
            model, adapter = (str(path) if path.is_dir() else None for path in (self.model, self.adapter))
        del metrics["format"]
        return Result(str(self.path), model, adapter, metrics)


def finite(values: dict[str, Any]) -> dict[str, Any]:
    """JSON has no NaN or infinity, so those become null."""
    return {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in values.items()}


def to_json(values: dict[str, Any], indent: int | None = None) -> str:
    return json.dumps(finite(values), indent=indent, ensure_ascii=False)
