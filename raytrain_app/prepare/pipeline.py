"""The one way from a `Job` to a checked `RunSpec`. Training, evaluating and predicting take all of its stages.

1. `stages.with_earlier_stage` fills in what the job inherits.
2. `open_model` fills in what follows from the rows, decides the model's kind, and checks the job against it.
3. `data.prepare_inputs` tokenises the data. `raytrain plan` samples it instead.
4. `make_spec` resolves the rest.

`raytrain data` takes every stage too, for its checks, on a model that may lack its weights.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain

from transformers import PreTrainedTokenizerBase

from raytrain_app.backends import backend_for
from raytrain_app.config.resolved import ResolvedJob
from raytrain_app.config.schema.fields import Interval, steps_in
from raytrain_app.config.schema.job import Job
from raytrain_app.data.formats.forms import Forms
from raytrain_app.data.preparation import open_data
from raytrain_app.data.rows import Row
from raytrain_app.data.tokenize.vocabulary import Vocabulary
from raytrain_app.model.kinds.choice import as_kind_of_job, choose_vision, source_of
from raytrain_app.model.load.files import ADAPTER, find_files
from raytrain_app.model.load.frozen import FrozenModel
from raytrain_app.model.load.source import ModelSource, starting_source
from raytrain_app.model.load.starting_files import NEW_RUN, Recorded
from raytrain_app.model.transforms.tuning import tuning_method_for
from raytrain_app.objectives.base import objective_for
from raytrain_app.planning.choices import choose_balancing_loss, choose_learning_rate, refuse_overflowing_precision
from raytrain_app.prepare.best import direction_of_best, exported_checkpoint, right_replies
from raytrain_app.prepare.data import Inputs
from raytrain_app.prepare.data_summary import data_summaries
from raytrain_app.prepare.frozen_model import frozen_model
from raytrain_app.prepare.model import can_pack_with, check_against_model
from raytrain_app.prepare.pinning import pinned_frozen_model, pinned_model
from raytrain_app.reporting.best_score import best_metric
from raytrain_app.reporting.events import Notice, Report
from raytrain_app.run.folder import RunFolder
from raytrain_app.run.record import Record
from raytrain_app.training.evaluation.own_metrics import OwnMetrics
from raytrain_app.training.optim import optimizer_for
from raytrain_app.training.spec import RunSpec

RowsOf = Callable[[str], Iterable[tuple[Row, Forms]]]  # reads the rows of `data.train` or `data.eval` afresh


@dataclass(frozen=True)
class OpenedModel:
    """A job's models, found and configured, with no weights loaded."""

    job: Job  # with the values that follow from the model and the rows
    source: ModelSource
    tokenizer: PreTrainedTokenizerBase | None
    frozen: FrozenModel | None = None

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return self.source.vocabulary(self.tokenizer)


def rows_of(job: Job) -> RowsOf:
    def read(key: str) -> Iterator[tuple[Row, Forms]]:
        sources = getattr(job.data, key.removeprefix("data."))
        if not sources:
            return
        data, forms = open_data(job.data, key, sources, job.objective_settings.wanted_columns(job.data))
        for rows, source_forms in zip(data.rows_by_source(), forms, strict=True):
            for row in rows:
                yield replace(row, columns=source_forms.to_read(row.columns)), source_forms

    return read


def with_settings_from_rows(job: Job, rows: RowsOf | None) -> Job:
    """Fills in the objective's open settings and `model.vision`. Rows are read only if one of them depends on them."""
    training_rows = rows("data.train") if rows else None
    settings = objective_for(job).settings_from_data(training_rows, lambda: starting_source(job.model)[0])
    if settings:
        job = job.derived(objective=settings)
    if rows is None:
        return job
    all_rows = chain(rows("data.train"), rows("data.eval"))
    return job.derived(model={"vision": choose_vision(job, all_rows)})


def open_model(
    job: Job,
    rows: RowsOf | None,
    *,
    weights: bool = True,
    recorded: Recorded = NEW_RUN,
    finished: tuple[Job, Record] | None = None,
    needs_frozen_model: bool = True,
) -> OpenedModel:
    """Opens the job's models, and raises `JobError` for all that is wrong with them, without loading any weights.

    Without `weights`, only the model's shape is needed. `finished` is the run whose export the job loads.
    """
    job = with_settings_from_rows(job, rows)
    source, tokenizer = source_of(job, weights, recorded)
    frozen = frozen_model(job, source, tokenizer, finished, weights) if needs_frozen_model else None
    return _checked(job, source, tokenizer, frozen)


def open_without_weights(job: Job) -> OpenedModel:
    """Returns `open_model` of the model that training starts with, `init_from` included, which may lack its weights."""
    job = with_settings_from_rows(job, rows_of(job))
    source, tokenizer = as_kind_of_job(job, *starting_source(job.model))
    if source.adapter:  # its tensors tell whether the job can continue it
        source = replace(source, adapter=find_files("model.init_from", source.adapter.location, ADAPTER))
    return _checked(job, source, tokenizer, frozen_model(job, source, tokenizer, weights=False))


def _checked(
    job: Job, source: ModelSource, tokenizer: PreTrainedTokenizerBase | None, frozen: FrozenModel | None
) -> OpenedModel:
    refuse_overflowing_precision(job.train.precision, source.config())
    check_against_model(job, source)
    if job.model.batch_norm == "auto":
        job = job.derived(model={"batch_norm": source.kind.default_batch_norm(job, source)})
    return OpenedModel(job, source, tokenizer, frozen)


def check_backend(job: Job) -> None:
    backend = backend_for(job.parallel.device)
    backend.check(job)
    backend.check_libraries()


def make_spec(
    model: OpenedModel,
    inputs: Inputs,
    folder: RunFolder,
    record: Record,
    report: Report,
    earlier: Job | None = None,
    own_metrics: OwnMetrics | None = None,
) -> RunSpec:
    """Resolves every setting that does not depend on the hardware. `earlier` is the job of the run that continues."""
    job = model.job
    source = model.source
    config = model.source.config()
    rate = choose_learning_rate(job, config, tuning_method_for(job, source).default_learning_rate)
    steps = inputs.steps if inputs.train else job.train.steps or 1
    packed = can_pack_with(job.parallel, source, model.frozen, lambda text: report(Notice(text)))

    def in_steps(every: Interval) -> int | None:
        if every == "epoch":
            return inputs.steps_per_epoch if inputs.train else 1
        return max(1, steps_in(every, steps)) if every else None

    replies = partial(right_replies, inputs, model.tokenizer)
    direction = direction_of_best(job, earlier, own_metrics, replies, report)
    balancing_loss = choose_balancing_loss(job.train, config)
    resolved = ResolvedJob.derived_from(
        job,
        storage=str(folder.path.parent),
        model=pinned_model(job, source),
        data=inputs.job.data,
        train={"learning_rate": rate, "steps": steps, "balancing_loss": balancing_loss},
        checkpoint={"every": in_steps(job.checkpoint.every)},
        eval={"every": in_steps(job.eval.every), "best": best_metric(job), "direction": direction},
        export={"checkpoint": exported_checkpoint(job)},
    )
    if job.online:
        resolved = resolved.derived(sampling={"max_new_tokens": job.online.reply_limit(job.sampling)})
    if model.frozen and inputs.train:
        resolved = resolved.derived(objective=pinned_frozen_model(model.frozen))
    return RunSpec(
        job=resolved,
        record=record,
        folder=folder,
        source=source,
        objective=objective_for(resolved),
        optimizer=optimizer_for(job.train.optimizer),
        packed=packed,
        train=inputs.train,
        eval=inputs.examples.get("eval"),
        stop_ids=inputs.stop_ids,
        added_ids=tuple(inputs.stats.added_ids),
        earlier=earlier,
        reply_format=inputs.reply_format,
        own_metrics=own_metrics,
        frozen=model.frozen,
        data=data_summaries(inputs),
    )
