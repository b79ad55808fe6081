"""What an audit is given: a job before it trains, or a finished run."""

import os
from dataclasses import dataclass

from raytrain_app.config.loading import JobSource, Overrides, as_list, load_job
from raytrain_app.config.schema.evaluation import EvalSection
from raytrain_app.config.schema.job import Job
from raytrain_app.errors import JobError
from raytrain_app.prepare.used_model.finished import FinishedRun
from raytrain_app.run.folder import Result, RunFolder
from raytrain_app.storage.location import Location
from raytrain_app.tools.inference.overrides import overridden_keys, with_threads

# A run's model is already trained, so only these keys change its audit.
_USED_OF_A_RUN = ("model", "data", "objective", "parallel", "train.precision", "train.micro_tokens")
_ONLY_IN_TRAINING = ("model.freeze", "model.batch_norm", "data.shuffle", "data.augment")


@dataclass(frozen=True)
class Subject:
    job: Job  # which loads the model that judges the rows
    folder: RunFolder
    run: FinishedRun | None = None

    @classmethod
    def open(cls, given: JobSource | Result, overrides: Overrides) -> "Subject":
        overrides = as_list(overrides)
        name = _name_of_a_run(given)
        if name is None:
            assert not isinstance(given, Result)
            job = load_job(given, overrides)
            return cls(with_threads(_without_evaluation(job), overrides, None), RunFolder.of(job))
        run = FinishedRun.open(name)
        for key in overridden_keys(overrides):
            is_used = key in _USED_OF_A_RUN or key.partition(".")[0] in _USED_OF_A_RUN
            if not is_used or key in _ONLY_IN_TRAINING:
                raise JobError(f"{key}: the audit of a run does not use it; remove it.")
        job = run.job_of_export(overrides).derived(storage=str(run.folder.path.parent))
        return cls(with_threads(_without_evaluation(job), overrides, run.record.threads), run.folder, run)


def _name_of_a_run(given: JobSource | Result) -> str | None:
    if isinstance(given, Result):
        return given.folder
    if not isinstance(given, str | os.PathLike):
        return None
    name = os.fspath(given)
    if "://" not in name and Location.of(name).info().is_file:
        return None
    if RunFolder.search(name) is None:
        raise JobError(f"{name}: there is no job file or run here; give a YAML job file, or a run's folder.")
    return name


def _without_evaluation(job: Job) -> Job:
    return job.derived(eval=EvalSection(), export={"checkpoint": "auto"})
