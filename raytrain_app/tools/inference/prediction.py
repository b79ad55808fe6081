"""The driver's part of `raytrain predict`: rows become prompts, and the workers' replies are joined back to them."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import astuple, dataclass, replace
from pathlib import PurePath
from typing import Any

from raytrain_app.config.schema.data import RowReading, Sources, SourceSection, listed
from raytrain_app.config.schema.job import Job
from raytrain_app.data.formats.forms import Forms
from raytrain_app.data.images.references import with_images_of
from raytrain_app.data.preparation import Map, Prepared, Preparer
from raytrain_app.data.readers import Data, Wanted, open_sources
from raytrain_app.data.readers.finding.paths import files_named_by
from raytrain_app.data.rows import Row
from raytrain_app.errors import JobError, RunError, counted, either
from raytrain_app.generation.limits import sampling_limit
from raytrain_app.model.loss.distribution import Decoding
from raytrain_app.objectives.base import objective_for
from raytrain_app.prepare.data import Inputs, chunk_encoder, progress_reporter
from raytrain_app.prepare.files.inputs import data_inputs
from raytrain_app.prepare.files.output import check_output_file
from raytrain_app.prepare.online.agent import open_agent
from raytrain_app.prepare.online.server import check_server
from raytrain_app.prepare.pipeline import check_backend, make_spec, open_model
from raytrain_app.prepare.used_model.finished import UsedModel
from raytrain_app.reporting.events import Notice, Report
from raytrain_app.reporting.preview import data_warnings
from raytrain_app.rewards.loading import TaskSummary
from raytrain_app.rewards.stored_tasks import task_from_json
from raytrain_app.rewards.tasks import TaskReader
from raytrain_app.run import ownership
from raytrain_app.run.folder import Record
from raytrain_app.run.leases import holder_of
from raytrain_app.storage.location import Location, cause_of, storage_errors
from raytrain_app.storage.output_files import NotOursError, write_output
from raytrain_app.tools.inference.output import WRITERS
from raytrain_app.tools.inference.output.workbook import TooLargeForExcel
from raytrain_app.tools.inference.results import PredictionRewards, Results, results_of, sampling_columns
from raytrain_app.tools.inference.task import Parts
from raytrain_app.training.rewards import OnlineRewards
from raytrain_app.training.spec import RunSpec, library_versions

FOLDER = ".raytrain-predictions"
_KEY = "INPUT"


@dataclass(frozen=True)
class PredictionInput:
    """The rows to predict, and how they are read."""

    sources: Sources
    forms: list[Forms]  # for each source
    more: Wanted = ()  # the sets of columns that the objective reads, besides those of the forms

    def open(self, *_: object, keeps_cells: bool = False) -> tuple[Data, list[Forms]]:
        wanted = ([*each.wanted_columns(), *self.more] for each in self.forms)
        return open_sources(_KEY, self.sources, *wanted, keeps_blank_rows=True, keeps_cells=keeps_cells), self.forms


@dataclass(frozen=True)
class PreparedPrediction:
    spec: RunSpec
    parts: Parts
    input: PredictionInput
    content: str  # the fingerprint of the input's files
    scoring: PredictionRewards | None = None

    @property
    def working_files(self) -> list[Location]:
        assert self.spec.eval
        return [self.parts.folder, self.spec.eval.file]


def check_output(output: Location, sources: Sources, run: UsedModel) -> None:
    """Raises `JobError` unless the predictions can be saved there, and saving them loses nothing."""
    if PurePath(output.name.lower()).suffix not in WRITERS:
        raise JobError(f"--output: the name {output.name} tells no format; end it in {either(WRITERS)}.")
    inputs = [*((_KEY, file) for file in files_named_by(_KEY, sources)), *data_inputs(run.job)]
    check_output_file(output, run.folder.path, inputs)


def _refuse_unused_options(source: SourceSection) -> None:
    """Raises `JobError` for an option of a source that only training and evaluation use."""
    given = source.model_dump(exclude_defaults=True)
    if "repeat" in given:
        raise JobError(f"{_KEY}.repeat: each row is predicted once; remove it, and use limit to take fewer rows.")
    if "name" in given:
        raise JobError(f"{_KEY}.name: it names a source's metrics, and predict has none; remove it.")
    for key in RowReading.model_fields:
        if key in given and key not in ("image", "image_root"):
            raise JobError(f"{_KEY}.{key}: predict reads all sources alike; give it as an override, data.{key}=...")


def prepare_prediction(
    run: UsedModel, job: Job, sources: Sources, report: Report, parallel_map: Map
) -> PreparedPrediction:
    """Tokenises the rows' prompts, and finds the parts that an earlier command has predicted."""
    for section in listed(sources):
        _refuse_unused_options(section)
    check_backend(job)
    objective = objective_for(job)
    forms = objective.input_forms(run.form)
    given = PredictionInput(
        sources,
        [with_images_of(forms, each) for each in listed(sources)],
        job.objective_settings.wanted_columns(job.data),
    )
    data, _ = given.open(keeps_cells=True)
    added = [*objective.prediction_columns, *sampling_columns(job)]
    for row in data.rows():
        taken = [name for name in added if name in row.as_in_file]
        if taken:
            raise JobError(f"{row.place}: there is a column {taken[0]} already, which would be lost; rename it.")

    def input_rows(key: str) -> Iterator[tuple[Row, Forms]]:
        if key == "data.train":
            yield from ((row, given.forms[0]) for row in data.rows())

    model = open_model(job, input_rows, recorded=run.recorded, needs_frozen_model=False)
    job = model.job
    source = model.source
    if model.tokenizer is None and source.kind.reads_tokens:
        raise JobError("model.path: predicting needs a tokenizer, and the model has none; add its files.")

    storage = run.folder.path.parent
    check_server(job.derived(storage=str(storage)), source, training=False)
    chunks = chunk_encoder(job, source.config(), model.vocabulary, run.started)
    chunks = replace(chunks, encode_row=objective.encode_input, accounting=None)
    chunks = replace(chunks, long_texts="end" if objective.settings.generates else "overlong")
    preparer = Preparer(chunks, storage, parallel_map, progress_reporter(report), given.open)
    prepared = preparer.prepare(_KEY, sources)
    rows = sum(prepared.examples.rows_by_source())
    report(Notice(f"Predicting {counted(rows, 'row')}"))
    for line in data_warnings(prepared.stats):
        report(Notice(f"  {line}"))

    learned = None
    if objective.settings.generates:
        learned = run.learned_stop_ids()
    stop_ids = tuple(source.stop_ids(learned))
    reply_format = chunks.encoder.reply_format
    inputs = Inputs(job, {"eval": prepared}, {"eval": prepared.examples}, stop_ids, reply_format, is_for_training=False)
    record = Record(run.started.isoformat(), {}, library_versions(), longest_reply=run.record.longest_reply)
    spec = make_spec(model, inputs, run.folder, record, lambda _: None)
    spec = replace(spec, agent=open_agent(job, source.config(), chunks.encoder, [prepared.examples]))
    if spec.agent:  # an environment gets None for a column that only other rows have
        summary = TaskSummary.of(map(task_from_json, prepared.examples.tasks()))
        spec = replace(spec, online_rewards=OnlineRewards((), (), summary))
    scoring = PredictionRewards.open(spec, data, (TaskReader(chunks.encoder.reading(each)) for each in given.forms))
    parts = Parts.of(job, storage / FOLDER / _identity(spec, prepared), rows)
    with storage_errors(storage):
        done = parts.prompts - sum(map(len, parts.missing()))
        if done:
            report(Notice(f"Continuing after the {counted(done, 'row')} that an earlier command predicted"))
    return PreparedPrediction(spec, parts, replace(given, sources=prepared.sources), data.fingerprint, scoring)


def write_predictions(prepared: PreparedPrediction, output: Location, report: Report = lambda _: None) -> int:
    """Writes each input row with each of its predictions, or the rows that are kept. Returns the number written."""
    data, _ = prepared.input.open(keeps_cells=True)
    if data.fingerprint != prepared.content:
        raise JobError(f"{_KEY}: it changed while its rows were predicted; run the command again.")
    with results_of(prepared.spec, prepared.parts, prepared.scoring, data, report) as results:
        return _write_results(results, data, output, report)


def _write_results(results: Results, data: Data, output: Location, report: Report) -> int:
    count = 0

    def rows() -> Iterator[dict[str, Any]]:
        nonlocal count
        count = 0
        for row, added in zip(data.rows(), results.by_row(), strict=False):
            for columns in added:
                count += 1
                yield columns if results.stands_alone else row.as_in_file | columns

    write = WRITERS[PurePath(output.name.lower()).suffix]
    notes: list[str] = []
    try:
        write_output(output, lambda stream: notes.extend(write(rows, stream)))
    except (NotOursError, TooLargeForExcel) as error:
        raise JobError(f"{error} The predictions are kept, so the same command then only writes them.") from None
    except OSError as error:
        raise RunError(
            f"--output: can't write {output} ({cause_of(error)}). The predictions are kept, so the same command with "
            "another --output only writes them."
        ) from None
    for note in notes:
        report(Notice(note))
    return count


def delete_unneeded_files(prepared: PreparedPrediction) -> None:
    """Deletes the parts and the tokens once the output is written, unless another command is using them too."""
    storage = prepared.spec.folder.path.parent
    with storage_errors(storage):
        for location in prepared.working_files:
            if not holder_of(storage, location):
                location.delete()
        ownership.delete_if_empty(prepared.parts.folder.parent)


def _identity(spec: RunSpec, prepared: Prepared) -> str:
    """Hashes all that the predictions depend on, so that parts are only reused for the same predictions."""
    job = spec.job
    source = spec.source
    model = [source.files.fingerprint, source.adapter and source.adapter.fingerprint, source.settings, spec.stop_ids]
    limit = sampling_limit(job, spec.record.longest_reply)
    sampling = [job.sampling.n, astuple(Decoding.of(job.sampling)), limit]  # not the rewards, which come afterwards
    settings = [sampling, job.seed, job.eval.batch_size, job.train.precision]
    settings.append(job.objective_settings.model_dump())
    if spec.agent:
        settings.append(
            {name: hashlib.sha256(code).hexdigest() for name, (_, code) in sorted(spec.agent.code.sources.items())}
        )
    everything = [model, settings, prepared.fingerprint, prepared.examples.file.name]
    return hashlib.sha256(json.dumps(everything).encode()).hexdigest()[:32]
