"""Everything that can be checked and worked out before a worker starts."""

import secrets
from collections.abc import Sequence
from dataclasses import replace
from datetime import date
from pathlib import Path
from typing import Any

from raytrain_app.backends import backend_for
from raytrain_app.config.schema.job import Job, listed, profiled_steps, traits_of, updated
from raytrain_app.config.schema.objective import objective_settings
from raytrain_app.data.examples import Examples
from raytrain_app.data.preparation import Map, Preparer, open_data
from raytrain_app.errors import JobError, counted
from raytrain_app.model.images import has_vision_tower
from raytrain_app.model.load.frozen import FrozenModel
from raytrain_app.model.load.source import ModelSource, source_of, starting_source
from raytrain_app.model.load.starting_files import Recorded
from raytrain_app.model.transforms.quantization.requantizing import refuse_changed_4bit_base
from raytrain_app.model.transforms.tuning import tuning_method_for
from raytrain_app.objectives import objective_for
from raytrain_app.planning.choices import (
    choose_balancing_loss,
    choose_learning_rate,
    refuse_overflowing_precision,
    tokens_for_one_pass,
)
from raytrain_app.prepare.best import direction_of_best, with_best_checkpoint
from raytrain_app.prepare.data import prepare_inputs, refuse_endless_replies
from raytrain_app.prepare.files.inputs import refuse_inputs_among_outputs
from raytrain_app.prepare.from_data import with_settings_from_data
from raytrain_app.prepare.frozen_model import check_lengths, frozen_model
from raytrain_app.prepare.model import can_pack_with, check_against_model, method_notes, with_batch_norm
from raytrain_app.prepare.stages import with_earlier_stage
from raytrain_app.reporting.events import Notice, Report
from raytrain_app.reporting.trackers import require_trackers
from raytrain_app.runs.folder import Record, RunFolder
from raytrain_app.runs.migrations.job_file import with_defaults_of_format_1
from raytrain_app.runs.migrations.tokens import StoredTokens
from raytrain_app.runs.record import FORMAT, ID_BYTES, TOKENISATION
from raytrain_app.training.evaluation.own_metrics import Metric, OwnMetrics, imported, pickled
from raytrain_app.training.evaluation.scores import require_libraries
from raytrain_app.training.optim import optimizer_for
from raytrain_app.training.preflight import with_choices_of_workers
from raytrain_app.training.spec import RunSpec, library_versions


def prepare_run(
    job: Job,
    folder: RunFolder,
    report: Report,
    parallel_map: Map = map,
    *,
    training: bool = True,
    fresh: bool = False,
    metrics: Sequence[Metric] = (),
) -> RunSpec:
    backend = backend_for(job.parallel.device)
    backend.check(job)
    backend.check_libraries()
    if training and job.export.checkpoint == "best" and not job.eval.every:
        raise JobError("export.checkpoint: best needs evaluations on the way; set eval.every.")
    metrics = [*imported(job.eval.metrics), *metrics]
    if job.eval.metrics or job.eval.every or metrics:
        if not (job.data.eval or job.data.eval_fraction):
            raise JobError("data.eval: missing, but the eval section needs it; give a file, or set data.eval_fraction.")
        require_libraries(job.eval.metrics)
    if training:
        require_trackers(job.report.trackers)
    job = job.model_copy(update={"storage": str(folder.path.parent)})
    started = date.today()
    stored = None if fresh else folder.stored()
    first_format, tokenisation = FORMAT, TOKENISATION
    if stored:
        job = _with_earlier_choices(job, *stored) if training else job
        started = date.fromisoformat(stored[1].started)
        first_format, tokenisation = stored[1].first_format, stored[1].tokenisation
    if training and first_format > 1:  # in format 1, a stage inherited nothing
        job = with_earlier_stage(job, report)

    job = with_settings_from_data(with_best_checkpoint(job))
    recorded = Recorded(tokenisation)
    if stored and training and first_format == 1 and "model.init_from" in stored[1].content:
        recorded = Recorded.start_of(stored[1], stored[0].model)  # its base may not be the one that its adapter had
    source, tokenizer = source_of(job, recorded=recorded)
    frozen = frozen_model(job, source, tokenizer, None if training else stored)
    if training:
        refuse_inputs_among_outputs(job, source, folder, fresh)
    config = source.config()
    refuse_overflowing_precision(job.train.precision, config)
    check_against_model(job, source)
    job = with_batch_norm(job, source)
    if training and not stored:
        refuse_changed_4bit_base(source, tuning_method_for(job, source))
    for note in method_notes(job, source):
        report(Notice(note))
    if metrics and traits_of(job).head != "tokens":
        raise JobError(f"metrics: {traits_of(job).model_name} generates nothing for them to score; leave them out.")
    if (job.eval.metrics or metrics) and tokenizer is None:
        raise JobError("eval.metrics: generating needs a tokenizer, and the model has none; add its files.")
    is_older = training and tokenisation == 1
    prepare = StoredTokens(folder, stored[1], report).prepare if stored and is_older else Preparer.prepare
    vocabulary = source.vocabulary(tokenizer)
    inputs = prepare_inputs(job, config, vocabulary, started, report, parallel_map, training, prepare)
    if training and not stored:
        refuse_endless_replies(inputs.prepared["train"].stats, vocabulary)
    rate = choose_learning_rate(job, config, tuning_method_for(job, source).default_learning_rate)
    chosen = {"learning_rate": rate, "balancing_loss": choose_balancing_loss(job.train, config)}
    job = updated(inputs.job, model=_pinned_model(job, source), train=chosen)
    train = inputs.examples["train"] if training else None
    if train:
        steps = inputs.steps
        by_epoch = [name for name in ("eval", "checkpoint") if getattr(job, name).every == "epoch"]
        job = updated(job, train={"steps": steps}, **{name: {"every": inputs.steps_per_epoch} for name in by_epoch})
        if job.model.batch_norm == "batch" and isinstance(job.parallel.workers, int) and job.parallel.device != "xla":
            tokens_for_one_pass(job, job.parallel.workers, int(train.lengths()[0]))
        if max(profiled_steps(job), default=0) > steps:
            raise JobError(f"profile: the run has only {counted(steps, 'step')}; name one of those.")

    if "tool_calls" in job.eval.metrics and not inputs.examples["eval"].has_calls():
        raise JobError("eval.metrics: tool_calls needs eval chats in which the assistant calls a tool; add some.")

    content = {"model.path": source.files.fingerprint}
    if source.adapter:
        content["model.init_from"] = source.adapter.fingerprint
    if frozen:
        check_lengths(frozen, inputs.examples.values())
    if frozen and training:
        content[frozen.key] = frozen.source.files.fingerprint
        job = updated(job, objective=_pinned_frozen_model(frozen))
    content |= {f"data.{name}": part.fingerprint for name, part in inputs.prepared.items()}
    if train and any(each.repeat != 1 for each in listed(job.data.train)):
        repeats = zip(train.rows_by_source(), listed(job.data.train), strict=False)
        content["data.train.repeat"] = ", ".join(f"{rows} rows x {each.repeat!r}" for rows, each in repeats)
    stats = next(iter(inputs.prepared.values())).stats
    run_id = secrets.token_hex(ID_BYTES)
    record = Record(started.isoformat(), content, library_versions(), stats.form, tokenisation, first_format, run_id)
    spec = RunSpec(
        job=job,
        record=record,
        folder=folder,
        source=source,
        objective=objective_for(job),
        optimizer=optimizer_for(job.train.optimizer),
        packed=can_pack_with(job.parallel, source, frozen, lambda text: report(Notice(text))),
        train=train,
        eval=inputs.examples.get("eval"),
        stop_ids=inputs.stop_ids,
        added_ids=tuple(stats.added_ids),
        earlier=stored[0] if stored and training else None,
        reply_format=inputs.reply_format,
        own_metrics=OwnMetrics(pickled(metrics), _eval_rows(job, inputs.examples["eval"])) if metrics else None,
        frozen=frozen,
    )
    return replace(spec, job=updated(job, eval={"direction": direction_of_best(spec, report)}))


def _eval_rows(job: Job, examples: Examples) -> dict[int, dict[str, Any]]:
    key, sources = ("data.eval", job.data.eval) if job.data.eval else ("data.train", job.data.train)
    wanted, rows = set(examples.row_numbers().tolist()), open_data(job.data, key, sources)[0].rows()
    return {number: row.columns for number, row in enumerate(rows) if number in wanted}


def _with_earlier_choices(job: Job, earlier: Job, record: Record) -> Job:
    """Keeps earlier revisions and precision, so that a command is the same run though the hub or hardware changed."""
    if job.model.revision is None and job.model.path == earlier.model.path:
        job = updated(job, model={"revision": earlier.model.revision})
    objective, earlier_objective = objective_settings(job.objective), objective_settings(earlier.objective)
    if objective.other_model and objective.other_model == earlier_objective.other_model:
        job = updated(job, objective={"revision": objective.revision or earlier_objective.revision})
    began_on_text = job.model.vision == "auto" and earlier.model.vision in ("auto", "none")
    if began_on_text and has_vision_tower(starting_source(job.model)[0].config()):
        job = updated(job, model={"vision": "none"})
    job = with_choices_of_workers(job, earlier)
    if record.first_format == 1:
        job = with_defaults_of_format_1(job)
    for key in ("train", "eval"):
        sources = list(listed(getattr(job.data, key)))
        # Sources are matched by position, since a job may read one data set at several revisions.
        for position, (source, pinned) in enumerate(zip(sources, listed(getattr(earlier.data, key)), strict=False)):
            if source.path == pinned.path and pinned.revision and not source.revision:
                sources[position] = source.model_copy(update={"revision": pinned.revision})
        if sources != listed(getattr(job.data, key)):
            job = updated(job, data={key: sources})
    return job


def _absolute(location: str) -> str:
    return location if "://" in location else str(Path(location).expanduser().resolve())


def _pinned_model(job: Job, source: ModelSource) -> dict[str, Any]:
    model = job.model
    return {
        "path": _pinned_path(model.path),
        "revision": source.files.revision or model.revision,
        "init_from": model.init_from and _absolute(model.init_from),
    }


def _pinned_frozen_model(frozen: FrozenModel) -> dict[str, Any]:
    revision = frozen.source.files.revision or frozen.model.revision
    return {frozen.key.removeprefix("objective."): _pinned_path(frozen.model.path), "revision": revision}


def _pinned_path(path: str) -> str:
    return _absolute(path) if Path(path).expanduser().is_dir() else path
