"""Checks the job's model and rows as far as this machine can read them, since a pod finds a mistake on paid GPUs.

Nothing is kept, and none of the user's code runs. What can't be read here may be there in the pods, and is named.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import date
from itertools import groupby
from typing import TYPE_CHECKING

from raytrain_app.config.schema.data import FORM_KEYS
from raytrain_app.config.schema.job import Job, model_locations
from raytrain_app.data.formats.forms import Forms
from raytrain_app.data.formats.templates import MissingColumn, Template, field_of
from raytrain_app.data.readers.selection import Selection
from raytrain_app.data.rows import BadRow, Row
from raytrain_app.errors import JobError, RaytrainError, counted, first_line
from raytrain_app.launch.portable_job import template_file
from raytrain_app.reporting.events import Notice, Report

if TYPE_CHECKING:
    from raytrain_app.prepare.pipeline import OpenedModel
    from raytrain_app.prepare.remote_rows import FirstRows

Rows = list[tuple[Row, Forms]]

# Of each source. Tokenising this much takes a few seconds.
_MOST_ROWS = 20_000
_MOST_CHARACTERS = 4_000_000
_COPY = re.compile(r"\S*raytrain-plan-\w+/\d+/\d\d-")  # what precedes a file's name in the path of its copy


def check_inputs(jobs: Sequence[Job], report: Report) -> None:
    """Raises `JobError` for a mistake that the pods would find. Jobs that read the same inputs are read once."""
    try:
        from raytrain_app.prepare.run import check_evaluation_keys
    except ImportError as error:
        report(Notice(f"The model and the data were not checked, since {error.name} is not installed."))
        return
    for job in jobs:
        check_evaluation_keys(job, has_own_metrics=False)
    for job in {job.model_dump_json(include={"model", "data", "objective"}): job for job in jobs}.values():
        _check_job(job, report)


def _check_job(job: Job, report: Report) -> None:
    with _on_this_machine(job, "train", report) as (train, rows):
        _check_columns(rows)
        model = _opened_model(train.job) if rows else None
        if model and _has_only_selected_rows(train):
            _check_examples(model, "train", rows)
    if not job.data.eval:
        return
    with _on_this_machine(job, "eval", report) as (evaluated, rows):
        _check_columns(rows)
        if model and _has_only_selected_rows(evaluated):
            _check_examples(model, "eval", rows)


@contextmanager
def _on_this_machine(job: Job, key: str, report: Report) -> Iterator[tuple["FirstRows", Rows]]:
    """Copies the start of remote sources. Yields the first rows of each source, or none if any is out of reach."""
    from raytrain_app.prepare.remote_rows import copying_first_rows

    with copying_first_rows(job.derived(data={"train": getattr(job.data, key)})) as start:
        try:
            yield start, _first_rows(start, f"data.{key}", report)
        except JobError as error:  # which must name the user's file, and not its copy
            raise JobError(_COPY.sub("", str(error))) from None


def _has_only_selected_rows(start: "FirstRows") -> bool:
    """Tells whether the job uses every row that was read. A slice or a limit is not applied to a partial copy."""
    return all(copy.selection == Selection() for copy in start.partial_copies.values())


def _first_rows(start: "FirstRows", key: str, report: Report) -> Rows:
    from raytrain_app.data.preparation import open_data

    job = start.job
    try:
        if start.problem:
            raise JobError(start.problem)
        data, forms = open_data(job.data, key, job.data.train, job.objective_settings.wanted_columns(job.data))
    except JobError as error:
        cause = first_line(error).removeprefix(f"{key}: ").partition(";")[0]
        report(Notice(f"{key} was not checked ({cause}). Run raytrain data where it can be read."))
        return []
    by_source = zip(data.rows_by_source(), forms, strict=True)
    return [(row, source_forms) for rows, source_forms in by_source for row in _start_of(rows)]


def _start_of(rows: Iterator[Row]) -> Iterator[Row]:
    characters = 0
    for number, row in enumerate(rows, 1):
        yield row
        characters += row.size
        if number == _MOST_ROWS or characters > _MOST_CHARACTERS:
            return


def _check_columns(rows: Rows) -> None:
    """Refuses a column that the job names and no row of its source has. This needs no model."""
    for forms, group in groupby(rows, key=lambda item: item[1]):
        readable = [row for row, _ in group if not row.problem]
        for name in (*FORM_KEYS, "chosen", "rejected", "label", "text_pair"):
            text = getattr(forms.data, name)
            if not text or not readable:
                continue
            key = forms.key_of(name)
            for column in [text] if name == "messages" else Template(key, text).fields:
                if all(_lack(key, row, column) for row in readable):
                    raise JobError(f"{readable[0].place}: {_lack(key, readable[0], column)}")


def _lack(key: str, row: Row, column: str) -> MissingColumn | None:
    try:
        field_of(key, row.columns, column)
    except BadRow as error:
        return error if isinstance(error, MissingColumn) else None
    return None


def _opened_model(job: Job) -> "OpenedModel | None":
    """Returns the model without its weights, or None if it depends on anything that can't be read here."""
    from raytrain_app.model.load.source import starting_source
    from raytrain_app.prepare.pipeline import open_model
    from raytrain_app.prepare.plan import with_settings_from_first_rows
    from raytrain_app.prepare.stages import with_earlier_stage

    if template_file(job) or job.objective_settings.head == "classes":  # whose classes come from all the rows
        return None
    try:
        job = with_earlier_stage(job, lambda _: None)
        starting_source(job.model)
    except RaytrainError:
        return None
    try:
        return open_model(with_settings_from_first_rows(job), None, weights=False)
    except JobError:
        if model_locations(job).keys() - {"model.path", "model.init_from"}:  # the other model may be out of reach
            return None
        raise


def _check_examples(model: "OpenedModel", key: str, rows: Rows) -> None:
    """Tokenises the rows as a run would. Rows with images are left out, since the images may be only in the pods."""
    from raytrain_app.data.chat.choice import read_template
    from raytrain_app.data.tokenize.chunks import Chunk
    from raytrain_app.data.tokenize.stats import DataStats
    from raytrain_app.prepare.data import chunk_encoder

    job = model.job
    if model.tokenizer is None or model.source.processor:
        return
    if job.data.chat_template:
        job = job.derived(data={"chat_template": read_template(job.data.chat_template)})
    chunks = chunk_encoder(job, model.source.config(), model.vocabulary, date.today())
    stats = DataStats()
    for forms, group in groupby(rows, key=lambda item: item[1]):
        for _ in chunks.examples_by_row(Chunk([row for row, _ in group], forms), stats):
            if stats.overlong and job.data.overlong == "error":
                raise JobError(
                    f"data.{key}: {stats.overlong[0]}. "
                    "Set data.overlong to drop or truncate, or raise the limit if the model allows."
                )
    if stats.bad and not stats.kept:
        raise JobError(f"data.{key}: each of the first {counted(len(rows), 'row')} is bad. {stats.bad[0]}")
