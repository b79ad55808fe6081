"""A finished run, opened again."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Any

from raytrain_app.data.forms import PAIR
from raytrain_app.job.errors import JobError
from raytrain_app.job.loading import load_job
from raytrain_app.job.run_folder import RunFolder
from raytrain_app.job.schema import Job, updated
from raytrain_app.model.files import ADAPTER
from raytrain_app.model.files.folder import parse_json


@dataclass(frozen=True)
class FinishedRun:
    folder: RunFolder
    job: Job
    started: date
    form: str

    @classmethod
    def open(cls, run: str) -> "FinishedRun":
        """`run` is a run's folder, or its name in the default storage."""
        places = (Path(run).expanduser(), Path(Job.model_fields["storage"].default).expanduser() / run)
        for folder in (RunFolder(place.resolve()) for place in places):
            if stored := folder.stored():
                if folder.result() is None:
                    raise JobError(f"{folder.path}: this run has not finished; run its train command again.")
                return cls(folder, stored[0], date.fromisoformat(stored[1].started), stored[1].form or PAIR)
        raise JobError(f"{run}: there is no run here; give the folder that holds job.yaml.")

    def exported(self, name: str) -> dict[str, Any]:
        """A JSON file of the run's model, or of its adapter where it has no model."""
        path = (self.folder.model if self.folder.model.is_dir() else self.folder.adapter) / name
        if not path.is_file():
            raise JobError(f"{self.folder.path}: its export is gone; put model/ or adapter/ back.")
        return parse_json(path.read_bytes(), path)

    def job_of_export(self, overrides: Iterable[str] = ()) -> Job:
        """The run's job, starting from what it exported, and laid out for wherever it runs now."""
        if self.folder.model.is_dir():
            model = {"path": str(self.folder.model), "trust_remote_code": self.job.model.trust_remote_code}
        else:
            adapter = self.exported(ADAPTER.config)
            base = {"path": adapter["base_model_name_or_path"], "revision": adapter["revision"]}
            model = self.job.model.model_dump() | base | {"init_from": str(self.folder.adapter)}
        job = updated(self.job, train={"precision": "auto", "micro_tokens": "auto"}, eval={"every": None})
        overrides = list(overrides)
        if any(override.startswith(("data.eval=", "data.eval.")) for override in overrides):
            job = updated(job, data={"eval_fraction": None})
        return load_job({**job.model_dump(exclude={"parallel"}), "model": model}, overrides)
