"""The driver's part of an audit before the workers start: it tokenises the data, and plans the pass for the losses."""

import hashlib
import json
from dataclasses import dataclass, replace
from datetime import date

from raytrain_app.config.schema.job import Job
from raytrain_app.data.dataset import Examples
from raytrain_app.data.preparation import Map
from raytrain_app.model.transforms.tuning import with_train_tokens
from raytrain_app.prepare.data import Inputs, prepare_inputs
from raytrain_app.prepare.model import has_an_untrained_head
from raytrain_app.prepare.pipeline import OpenedModel, make_spec, open_model, open_without_weights, rows_of
from raytrain_app.prepare.stages import with_earlier_stage
from raytrain_app.reporting.events import Notice, Report
from raytrain_app.run.record import Record
from raytrain_app.storage.layout import AUDITS_FOLDER
from raytrain_app.storage.location import Location
from raytrain_app.tools.audit.subject import Subject
from raytrain_app.tools.inference.task import Parts
from raytrain_app.training.spec import RunSpec, library_versions

_ROWS_IN_A_PART = 1024
_AFTER_TRAINING = "to find wrong labels, train the job, and audit its run"


@dataclass(frozen=True)
class LossPass:
    spec: RunSpec  # whose eval set is every row of data.train
    parts: Parts


@dataclass(frozen=True)
class PreparedAudit:
    model: OpenedModel
    inputs: Inputs
    loss_pass: LossPass | None

    @property
    def rows(self) -> Examples:
        """All of data.train, including any rows that data.eval_fraction holds out."""
        return self.inputs.prepared["train"].examples

    @property
    def working_files(self) -> list[Location]:
        tokens = [each.examples.file for each in self.inputs.prepared.values()]
        return [*tokens, self.loss_pass.parts.folder] if self.loss_pass else tokens


def prepare_audit(subject: Subject, with_losses: bool, report: Report, parallel_map: Map) -> PreparedAudit:
    run = subject.run
    job = subject.job if run else _without_a_new_adapter(with_earlier_stage(subject.job, report))
    needs_reference = with_losses and job.objective_settings.uses_reference
    if run:
        finished = (run.job, run.record)
        model = open_model(
            job, rows_of(job), recorded=run.recorded, finished=finished, needs_frozen_model=needs_reference
        )
    elif with_losses:
        model = open_model(job, rows_of(job), needs_frozen_model=needs_reference)
    else:
        model = open_without_weights(job)
    started = run.started if run else date.today()
    config = model.source.config()
    inputs = prepare_inputs(model.job, config, model.vocabulary, started, report, parallel_map, counts_overlaps=False)
    if not with_losses:
        return PreparedAudit(model, inputs, None)
    obstacle = _why_losses_say_nothing(model)
    if obstacle:
        report(Notice(f"The rows get no loss, since {obstacle}."))
        return PreparedAudit(model, inputs, None)

    prepared = inputs.prepared["train"]
    without_eval = inputs.job.derived(data={"eval": None})  # so that these examples' sources are those of data.train
    as_eval = replace(inputs, job=without_eval, examples={"eval": prepared.examples}, is_for_training=False)
    record = Record(started.isoformat(), {}, library_versions())
    spec = make_spec(model, as_eval, subject.folder, record, lambda _: None)
    folder = subject.folder.path.parent / AUDITS_FOLDER / _identity(spec, prepared.fingerprint)
    parts = Parts(folder, len(prepared.examples.row_starts()), _ROWS_IN_A_PART)
    return PreparedAudit(model, inputs, LossPass(spec, parts))


def _without_a_new_adapter(job: Job) -> Job:
    """A new adapter changes nothing, but a 4-bit base needs one."""
    lora = job.model.lora
    if lora is None or not (job.model.quantize or job.model.init_from):
        return job.derived(model={"lora": None})
    return with_train_tokens(job, []) if lora.train_tokens == "auto" else job


def _why_losses_say_nothing(model: OpenedModel) -> str | None:
    job = model.job
    if job.online:
        return "they have no replies; raytrain predict with sampling.rewards scores each prompt"
    if has_an_untrained_head(model.source):
        return f"the model's head is still random; {_AFTER_TRAINING}"
    if job.objective_settings.uses_reference and model.frozen is None:
        return f"the model still equals its reference, so all would be the same; {_AFTER_TRAINING}"
    return None


def _identity(spec: RunSpec, tokens: str) -> str:
    """Hashes all that the losses depend on, so that parts are only reused for the same losses."""
    sources = [spec.source, spec.frozen.source] if spec.frozen else [spec.source]
    models = [[each.files.fingerprint, each.adapter and each.adapter.fingerprint, each.settings] for each in sources]
    job = spec.job
    assert spec.eval
    settings = [job.model.model_dump(), job.objective_settings.model_dump(), job.train.precision, job.seed]
    everything = [models, settings, tokens, spec.eval.file.name]
    return hashlib.sha256(json.dumps(everything, default=str).encode()).hexdigest()[:32]
