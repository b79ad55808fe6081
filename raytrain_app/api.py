"""The public functions. Training and evaluation prepare the run once on the driver, then compute on the workers.

Heavy libraries are imported late, so that a mistake in the job is reported at once, and so that the local Ray starts
while they load.
"""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from raytrain_app.config.loading import JobSource, Overrides, as_list, key_of, load_job
from raytrain_app.config.schema.data import Sources
from raytrain_app.config.schema.job import Job
from raytrain_app.config.secrets import refuse_secrets
from raytrain_app.config.working_folder import refuse_what_ends_with_the_job
from raytrain_app.data import in_memory
from raytrain_app.data.formats.forms import forms_by_source
from raytrain_app.data.in_memory import Rows
from raytrain_app.data.readers import check_first_rows
from raytrain_app.errors import JobError
from raytrain_app.launch.commands.context import command_context
from raytrain_app.launch.commands.sweep import train_and_rank
from raytrain_app.launch.interrupts import StopRequest
from raytrain_app.planning.plan import Plan
from raytrain_app.reporting.callbacks import Callback, Callbacks
from raytrain_app.run.folder import Result, RunFolder
from raytrain_app.storage.location import Location
from raytrain_app.tools.inference.overrides import job_for_command
from raytrain_app.tools.sweep.results import SweepResult
from raytrain_app.tools.sweep.trials import Sweep, axes_of, make_sweep
from raytrain_app.training.evaluation.own_metrics import Metric

if TYPE_CHECKING:
    from raytrain_app.prepare.used_model.finished import UsedModel
    from raytrain_app.tools.audit.summary import Audit
    from raytrain_app.tools.comparing.changes import Comparison


def train(
    job: JobSource,
    overrides: Overrides = (),
    *,
    fresh: bool = False,
    data: Rows | None = None,
    eval_data: Rows | None = None,
    callbacks: Iterable[Callback] = (),
    metrics: Sequence[Metric] = (),
) -> Result:
    """Trains a job (a `Job`, a path or a dict), showing progress on stderr.

    `data` and `eval_data` are a `datasets.Dataset` or a list of rows, and take the place of the job's `data.train` and
    `data.eval`. `metrics` are computed at each evaluation, beside the job's own.

    An unfinished run continues, and a finished one is returned, unless `fresh` replaces it. A run that `raytrain stop`
    or a callback stops is returned with the state `stopped`. Raises `JobError` if the job or its data is wrong, and
    `RunError` if the run fails.
    """
    job = _with_rows(job, overrides, {"data.train": data, "data.eval": eval_data})
    refuse_what_ends_with_the_job(job)
    _check_sources(job)
    stop = StopRequest()
    all_callbacks = Callbacks(callbacks, stop.make)
    folder = RunFolder.of(job)
    with command_context("train", job, folder.path.parent, stop) as context:
        from raytrain_app.launch.commands.train import TrainCommand

        result = TrainCommand(context, job, folder, fresh, all_callbacks, metrics).run()
    all_callbacks.raise_any_error()
    return result


def _with_rows(job: JobSource, overrides: Overrides, given: Mapping[str, Rows | None]) -> Job:
    """Loads the job, with each key of `given` naming a file of those rows."""
    rows = {key: value for key, value in given.items() if value is not None}
    loaded = load_job(job, [*as_list(overrides), *as_list(dict.fromkeys(rows, "rows"))])
    files = {key: in_memory.saved(key, value, Location.of(loaded.storage)) for key, value in rows.items()}
    return load_job(loaded, files) if files else loaded


def sweep(
    job: JobSource,
    grid: Mapping[str, Iterable[object]],
    overrides: Overrides = (),
    *,
    stop_early: bool = False,
    concurrent: int | None = None,
    fresh: bool = False,
    data: Rows | None = None,
    eval_data: Rows | None = None,
) -> SweepResult:
    """Trains a run for each combination of the values in `grid`, and returns the runs ranked by `eval.best`.

    The options are those of `raytrain sweep`, and `data` and `eval_data` are as in `train`. Raises `JobError` if any
    trial is wrong, before one has started. A trial that fails is returned with the state `failed`.
    """
    axes = axes_of(grid)
    given = {"data.train": data, "data.eval": eval_data}
    rows = {key: value for key, value in given.items() if value is not None}
    settings = [*as_list(overrides), *axes]
    if rows:
        storage = make_sweep(job, [*settings, *as_list(dict.fromkeys(rows, "rows"))]).storage
        settings += [(key, in_memory.saved(key, value, storage)) for key, value in rows.items()]
    return run_sweep(make_sweep(job, settings, stop_early, concurrent), fresh)


def run_sweep(sweep: Sweep, fresh: bool) -> SweepResult:
    for job in sweep.jobs:
        refuse_what_ends_with_the_job(job)
    return train_and_rank(sweep, fresh)


def predict(
    run: str | os.PathLike[str] | Result,
    rows: str | os.PathLike[str] | Rows,
    output: str | os.PathLike[str],
    overrides: Overrides = (),
    *,
    base: bool = False,
) -> int:
    """Writes each row again with a model's `prediction`, in order, and returns the number of rows.

    `run` is a finished run, or the folder, URI or hub name of any model or adapter. With `base`, the model is the one
    that the run started from.

    `rows` is a file, folder, glob, URI or hub data set, a mapping of a source's options, a `datasets.Dataset` or a list
    of rows. The suffix of `output` chooses JSONL, CSV, Parquet or Excel. If cut short, the same call continues.
    """
    overrides = as_list(overrides)
    finished = _used_model(run, base, overrides)
    job = finished.job_for_questions(overrides)
    storage = finished.folder.path.parent
    job = job_for_command("predict", job, overrides, finished.record.threads, storage)
    sources = _sources_of(rows, storage)
    refuse_secrets("--output", os.fspath(output))
    target = Location.of(output)
    sets_resharding = any(key_of(each) in ("parallel", "parallel.reshard") for each in overrides)
    with command_context("predict", job, storage, trains=False) as context:
        from raytrain_app.launch.commands.predict import predict_rows

        return predict_rows(context, finished, job, sources, target, chooses_resharding=not sets_resharding)


def _used_model(run: str | os.PathLike[str] | Result, base: bool, overrides: Overrides) -> "UsedModel":
    from raytrain_app.prepare.used_model.named import open_used_model

    return open_used_model(run.folder if isinstance(run, Result) else os.fspath(run), base, overrides)


def _sources_of(rows: str | os.PathLike[str] | Rows, storage: Location) -> Sources:
    """Returns the sources that `rows` names. Rows that are in memory are first saved in `storage`."""
    is_source = isinstance(rows, Mapping) and "path" in rows
    if not (isinstance(rows, str | os.PathLike) or is_source):
        rows = in_memory.saved("rows", rows, storage)
    return load_job({"model": {"path": "-"}, "data": {"train": rows}}).data.train


def plan(
    job: JobSource,
    overrides: Overrides = (),
    *,
    device: str | None = None,
    rows: int | None = None,
    tokens: int | None = None,
) -> Plan:
    """Estimates what a job needs from its model's config. `device` is the GPU name or memory size to plan for.

    `rows` and `tokens` give the number and the length of the training rows, in place of what the first rows show.
    """
    job = load_job(job, overrides)

    from raytrain_app.prepare.plan import make_plan
    from raytrain_app.prepare.sampling import StatedSize

    return make_plan(job, device, StatedSize(rows, tokens), reads_remote=True)


def preview(job: JobSource, overrides: Overrides = ()) -> dict[str, Any]:
    """Describes the training data as the model will see it, with the eval data under `eval`. Fills the token cache."""
    job = load_job(job, overrides)
    refuse_what_ends_with_the_job(job)
    _check_sources(job)

    from raytrain_app.launch.commands.preview import preview_data

    return preview_data(job)


def evaluate(
    run: str | os.PathLike[str] | Result,
    overrides: Overrides = (),
    output: str | os.PathLike[str] | None = None,
    *,
    base: bool = False,
    compare: bool = False,
    tasks: Sequence[str] = (),
    limit: int | None = None,
    shots: int | None = None,
    as_chat: bool = False,
    include_path: str | None = None,
) -> "Comparison":
    """Scores a model on eval data. `run` and `base` are as in `predict`. Generated replies are saved to `output`.

    With `compare`, a run's base is scored too, and the result's `changes` has each difference. `tasks` are those of
    lm-evaluation-harness, each with at most `limit` documents, `shots` examples in a prompt, and with `as_chat` the
    model's chat template. `include_path` is a folder of your own tasks.
    """
    from raytrain_app.prepare.used_model.finished import FinishedRun, RunStart

    overrides = as_list(overrides)
    finished = _used_model(run, base, overrides)
    job = finished.job_of_export(overrides)
    job = job_for_command("evaluate", job, overrides, finished.record.threads, runs_tasks=bool(tasks))
    of_tasks = {"--limit": limit, "--shots": shots, "--as-chat": as_chat or None, "--include-path": include_path}
    for option, value in of_tasks.items():
        if value is not None and not tasks:
            raise JobError(f"{option}: it only applies to the harness's tasks; add --tasks, or remove it.")
    if not (job.data.eval or job.data.eval_fraction) and (output or job.eval.metrics or not tasks):
        raise JobError("data.eval: there is no eval data; give some, such as data.eval=test.jsonl.")
    with command_context("evaluate", job, finished.folder.path.parent, trains=False) as context:
        from raytrain_app.launch.commands.evaluate import Contender, evaluate_export
        from raytrain_app.tools.comparing.harness import Harness

        start = None
        if compare and not base and isinstance(finished, FinishedRun):
            model = RunStart(finished.folder, finished.job, finished.record)
            start = Contender(model, job.derived(model=model.job_of_export().model))
        names = [tasks] if isinstance(tasks, str) else tasks
        harness = Harness(names, limit, shots, as_chat, include_path) if names else None
        return evaluate_export(context, Contender(finished, job), start, Path(output) if output else None, harness)


def audit(
    job_or_run: JobSource | Result,
    overrides: Overrides = (),
    *,
    output: str | os.PathLike[str] | None = None,
    cleaned: str | os.PathLike[str] | None = None,
    max_loss: float | None = None,
    max_ifd: float | None = None,
    losses: bool = True,
) -> "Audit":
    """Finds the bad rows of `data.train`: for a job with the model that it starts from, and for a run with its export.

    `output` gets every row with its findings. `cleaned` gets the rows that are no copies or leaks, and that are within
    `max_loss` and `max_ifd`. Without `losses`, no model is loaded.
    """
    from raytrain_app.tools.audit.subject import Subject

    subject = Subject.open(job_or_run, overrides)
    _check_sources(subject.job)
    for option, file in (("--output", output), ("--cleaned", cleaned)):
        refuse_secrets(option, os.fspath(file or ""))
    with command_context("audit", subject.job, subject.folder.path.parent, trains=False) as context:
        from raytrain_app.launch.commands.audit import audit_rows
        from raytrain_app.tools.audit.files import AuditFiles

        output_file, cleaned_file = (Location.of(file) if file else None for file in (output, cleaned))
        files = AuditFiles(output_file, cleaned_file, max_loss, max_ifd)
        return audit_rows(context, subject, files, losses)


def _check_sources(job: Job) -> None:
    """Reads the first rows of each source, so that a wrong path or column is reported before any library loads."""
    for key in ("train", "eval"):
        for source, forms in forms_by_source(job.data, f"data.{key}", getattr(job.data, key)):
            wanted = [*forms.wanted_columns(), *job.objective_settings.wanted_columns(job.data)]
            check_first_rows(f"data.{key}", source, wanted)
