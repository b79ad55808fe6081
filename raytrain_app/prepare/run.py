"""Prepares a run for training or evaluation, with every check that needs no worker."""

import secrets
from collections.abc import Sequence
from dataclasses import replace
from datetime import date
from typing import Any

from raytrain_app.backends import backend_for
from raytrain_app.config.schema.data import listed
from raytrain_app.config.schema.job import Job, profiled_steps
from raytrain_app.data.dataset import Examples
from raytrain_app.data.preparation import Map, Preparer, open_data
from raytrain_app.errors import JobError, counted
from raytrain_app.generation.limits import longest_reply
from raytrain_app.model.load.starting_files import Recorded
from raytrain_app.model.transforms.quantization.requantizing import refuse_changed_4bit_base
from raytrain_app.model.transforms.tuning import tuning_method_for
from raytrain_app.model.transforms.tuning.lora_config import refuse_bypassed_targets
from raytrain_app.planning.choices import tokens_for_one_pass
from raytrain_app.prepare.data import Inputs, prepare_inputs, refuse_endless_replies
from raytrain_app.prepare.files.inputs import refuse_inputs_among_outputs
from raytrain_app.prepare.frozen_model import check_lengths
from raytrain_app.prepare.images.settings import refuse_settings_for_images
from raytrain_app.prepare.leaks import trained_rows
from raytrain_app.prepare.model import method_notes
from raytrain_app.prepare.online import with_online_parts
from raytrain_app.prepare.online.server import check_server
from raytrain_app.prepare.online.trial import try_rewards
from raytrain_app.prepare.pinning import with_pinned_reward_models, with_stored_choices
from raytrain_app.prepare.pipeline import (
    OpenedModel,
    check_backend,
    make_spec,
    open_model,
    open_without_weights,
    rows_of,
)
from raytrain_app.prepare.rewards import eval_rewards
from raytrain_app.prepare.stages import with_earlier_stage
from raytrain_app.reporting.events import Notice, Report
from raytrain_app.reporting.trackers import require_trackers
from raytrain_app.rewards.text_metrics import require_libraries
from raytrain_app.run.folder import Record, RunFolder
from raytrain_app.run.migrations.rules import inherits_from_the_earlier_stage
from raytrain_app.run.migrations.tokens import preparing_for
from raytrain_app.run.record import FORMAT, ID_BYTES, TOKENISATION
from raytrain_app.training.evaluation.own_metrics import Metric, OwnMetrics, imported, pickled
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
    recorded: Recorded | None = None,
) -> RunSpec:
    """Returns the spec that trains the job, or without `training` one that only evaluates its model.

    `recorded` says which model an evaluation must find, if that is not the run's export.
    """
    check_backend(job)
    metrics = _checked_metrics(job, metrics, training)

    job = with_pinned_reward_models(job.derived(storage=str(folder.path.parent)))
    stored = None if fresh else folder.stored()
    record = _new_record(stored[1] if stored else None)
    if training:
        model = _open_to_train(job, record, stored, report)
        check_server(model.job, model.source, training=True)
        refuse_inputs_among_outputs(model.job, model.source, folder, fresh)
        if not stored:
            refuse_changed_4bit_base(model.source, tuning_method_for(model.job, model.source))
            refuse_bypassed_targets(model.job.model.lora, model.source)
    else:
        model = open_model(job, rows_of(job), recorded=recorded or Recorded(record.tokenisation), finished=stored)
    is_new = training and not stored
    _check_opened(job, model, metrics, report, is_new)

    prepare = preparing_for(folder, stored[1], report) if stored and training else Preparer.prepare
    started = date.fromisoformat(record.started)
    config = model.source.config()
    trained = trained_rows(folder, report) if stored and job.data.eval and not training else None
    inputs = prepare_inputs(
        model.job, config, model.vocabulary, started, report, parallel_map, training, prepare, trained
    )
    _check_against_data(model, inputs, is_new)

    record = replace(record, content=_content(model, inputs), form=inputs.stats.form)
    record = replace(record, threads=None if job.parallel.threads == "auto" else job.parallel.threads)
    if job.objective_settings.generates and not job.online:
        longest = max(longest_reply(inputs.examples.values()), record.longest_reply or 0)
        record = replace(record, longest_reply=longest)
    earlier = stored[0] if stored and training else None
    spec = make_spec(model, inputs, folder, record, report, earlier, _own_metrics(metrics, inputs))
    spec = with_online_parts(spec, model, inputs, started)
    if is_new:
        try_rewards(spec)
    return replace(spec, rewards=eval_rewards(model, inputs, started))


def prepare_preview(job: Job, report: Report, parallel_map: Map = map) -> tuple[OpenedModel, Inputs, RunSpec]:
    """Tokenises the data of a new run, with each check of `prepare_run` that needs neither weights nor devices."""
    backend_for(job.parallel.device).check(job)
    metrics = _checked_metrics(job, (), training=True)
    folder = RunFolder.of(job)
    model = open_without_weights(with_earlier_stage(job, report))
    check_server(model.job, model.source, training=True)
    refuse_inputs_among_outputs(model.job, model.source, folder, fresh=False)
    _check_opened(job, model, metrics, report, is_new=True)
    inputs = prepare_inputs(model.job, model.source.config(), model.vocabulary, date.today(), report, parallel_map)
    _check_against_data(model, inputs, is_new=True)
    spec = make_spec(model, inputs, folder, _new_record(None), report, own_metrics=_own_metrics(metrics, inputs))
    eval_rewards(model, inputs, date.today())
    return model, inputs, with_online_parts(spec, model, inputs, date.today())


def _checked_metrics(job: Job, given: Sequence[Metric], training: bool) -> list[Metric]:
    """Checks what the run is to measure and report. Returns the job's own metrics, and the `given` ones."""
    metrics = [*imported(job.eval.metrics), *given]
    _check_evaluation(job, metrics, training)
    if training:
        require_trackers(job.report.trackers)
    return metrics


def _check_opened(job: Job, model: OpenedModel, metrics: Sequence[Metric], report: Report, is_new: bool) -> None:
    """Checks the job as it was written against its model, and reports how that model is trained."""
    if is_new and not model.source.processor:
        refuse_settings_for_images(job, model.source)
    for note in method_notes(model.job, model.source):
        report(Notice(note))
    if (job.eval.metrics or metrics) and model.tokenizer is None:
        raise JobError("eval.metrics: generating needs a tokenizer, and the model has none; add its files.")


def _own_metrics(metrics: Sequence[Metric], inputs: Inputs) -> OwnMetrics | None:
    if not metrics:
        return None
    return OwnMetrics(pickled(metrics), _eval_rows(inputs.job, inputs.examples["eval"]))


def check_evaluation_keys(job: Job, has_own_metrics: bool, training: bool = True) -> None:
    if training and job.export.checkpoint == "best" and not job.eval.every:
        raise JobError("export.checkpoint: best needs evaluations on the way; set eval.every.")
    if (job.eval.metrics or job.eval.every or has_own_metrics) and not (job.data.eval or job.data.eval_fraction):
        raise JobError("data.eval: missing, but the eval section needs it; give a file, or set data.eval_fraction.")


def _check_evaluation(job: Job, metrics: Sequence[Metric], training: bool) -> None:
    check_evaluation_keys(job, bool(metrics), training)
    require_libraries(job.eval.metrics)
    objective = job.objective_settings
    if metrics and not objective.generates:
        raise JobError(f"metrics: {objective.model_name} generates nothing for them to score; leave them out.")


def _new_record(stored: Record | None) -> Record:
    """Returns this command's record, which still lacks its content. A stored run keeps its date and its rules."""
    record = stored or Record(date.today().isoformat(), {}, {}, tokenisation=TOKENISATION, first_format=FORMAT)
    return replace(record, content={}, versions=library_versions(), id=secrets.token_hex(ID_BYTES))


def _open_to_train(job: Job, record: Record, stored: tuple[Job, Record] | None, report: Report) -> OpenedModel:
    recorded = Recorded(record.tokenisation)
    if stored:
        job = with_stored_choices(job, *stored)
    if inherits_from_the_earlier_stage(record.first_format):
        job = with_earlier_stage(job, report)
    elif stored and "model.init_from" in stored[1].content:
        recorded = Recorded.start_of(stored[1], stored[0].model)  # its base may not be the one that its adapter had
    return open_model(job, rows_of(job), recorded=recorded)


def _check_against_data(model: OpenedModel, inputs: Inputs, is_new: bool) -> None:
    if is_new:
        refuse_endless_replies(inputs.stats, model.vocabulary)
    job = model.job
    workers = model.job.parallel.workers
    if inputs.train:
        knows_devices = backend_for(job.parallel.device).WORKER_IS_ONE_DEVICE
        if job.model.batch_norm == "batch" and isinstance(workers, int) and knows_devices:
            length = int(inputs.train.lengths()[0])
            tokens_for_one_pass(job.train.batch_size, job.train.micro_tokens, workers, length)
        if max(profiled_steps(job), default=0) > inputs.steps:
            raise JobError(f"profile: the run has only {counted(inputs.steps, 'step')}; name one of those.")
    if "tool_calls" in job.eval.metrics and not inputs.examples["eval"].has_calls():
        raise JobError("eval.metrics: tool_calls needs eval chats in which the assistant calls a tool; add some.")
    if model.frozen:
        check_lengths(model.frozen, inputs.examples.values())


def _content(model: OpenedModel, inputs: Inputs) -> dict[str, str]:
    """Returns a fingerprint of the files that each key names, by which the run is known again."""
    content = {"model.path": model.source.files.fingerprint}
    if model.source.adapter:
        content["model.init_from"] = model.source.adapter.fingerprint
    if model.frozen and inputs.train:
        content[model.frozen.key] = model.frozen.source.files.fingerprint
    content |= {f"data.{name}": part.fingerprint for name, part in inputs.prepared.items()}
    sources = listed(inputs.job.data.train)
    if inputs.train and any(source.repeat != 1 for source in sources):
        repeats = zip(inputs.train.rows_by_source(), sources, strict=False)
        content["data.train.repeat"] = ", ".join(f"{rows} rows x {source.repeat!r}" for rows, source in repeats)
    return content


def _eval_rows(job: Job, examples: Examples) -> dict[int, dict[str, Any]]:
    """Returns the columns of the eval examples' rows, by row number."""
    key = "data.eval" if job.data.eval else "data.train"
    data, _ = open_data(job.data, key, job.data.eval or job.data.train)
    wanted = set(examples.row_numbers().tolist())
    return {number: row.columns for number, row in enumerate(data.rows()) if number in wanted}
