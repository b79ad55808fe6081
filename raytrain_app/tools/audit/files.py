"""The files that an audit writes: all rows with their findings, and the rows that are worth keeping."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

import numpy as np

from raytrain_app.config.schema.data import RowReading, listed
from raytrain_app.data.cache.checksummed import release_pages
from raytrain_app.data.preparation import open_data
from raytrain_app.data.readers import Data
from raytrain_app.data.rows import Row
from raytrain_app.errors import JobError, RunError, either
from raytrain_app.prepare.files.inputs import data_inputs
from raytrain_app.prepare.files.output import check_output_file
from raytrain_app.reporting.events import Notice, Report
from raytrain_app.storage.location import Location, cause_of
from raytrain_app.storage.output_files import write_output
from raytrain_app.tools.audit.findings import COLUMNS, Findings
from raytrain_app.tools.audit.preparing import PreparedAudit
from raytrain_app.tools.audit.subject import Subject
from raytrain_app.tools.inference.output import WRITERS
from raytrain_app.tools.inference.output.rows import Rows

# A CSV file has to escape the cells that look like formulas, and a workbook's hold no lists.
_EXACT_FORMATS = (".jsonl", ".parquet")
_ROWS_BETWEEN_RELEASES = 1000


@dataclass(frozen=True)
class AuditFiles:
    output: Location | None
    cleaned: Location | None
    max_loss: float | None
    max_ifd: float | None

    def check(self, subject: Subject) -> None:
        """Raises `JobError` unless the files can be written, and writing them loses nothing."""
        for option, limit in (("--max-loss", self.max_loss), ("--max-ifd", self.max_ifd)):
            if limit is not None and not self.cleaned:
                raise JobError(f"{option}: it only chooses the rows of --cleaned; add --cleaned FILE, or remove it.")
        if self.output and self.output == self.cleaned:
            raise JobError("--cleaned: --output names the same file; give each its own.")
        for option, file, formats in (("--output", self.output, WRITERS), ("--cleaned", self.cleaned, _EXACT_FORMATS)):
            if not file:
                continue
            if _suffix(file) not in formats:
                raise JobError(f"{option}: can't write {file.name}; end its name in {either(formats)}.")
            inputs = [*data_inputs(subject.job), *(data_inputs(subject.run.job) if subject.run else ())]
            with _naming(option):
                check_output_file(file, subject.folder.path, inputs)
        readings = [
            each.model_dump(include={*RowReading.model_fields, "repeat"}) for each in listed(subject.job.data.train)
        ]
        if self.cleaned and any(reading != readings[0] for reading in readings):
            raise JobError(
                "--cleaned: the sources of data.train are read or repeated differently, which one file can't keep; "
                "clean one at a time, by giving it as data.train."
            )

    def check_against(self, audit: PreparedAudit) -> None:
        """Raises `JobError` if a column would be lost, or the rows have no loss to be chosen by."""
        if self.max_loss is not None and audit.loss_pass is None:
            raise JobError("--max-loss: these rows get no loss; remove it.")
        if not self.output:
            return
        for row in _source(audit).rows():
            taken = [name for name in COLUMNS if name in row.as_in_file]
            if taken and len(taken) < len(COLUMNS):  # with all of them, it is the output of an earlier audit
                raise JobError(f"{row.place}: there is a column {taken[0]} already, which would be lost; rename it.")

    def write(self, audit: PreparedAudit, findings: Findings, report: Report) -> int | None:
        """Writes the files that were asked for. Returns the number of cleaned rows, if those were."""
        data = _source(audit)
        if (self.output or self.cleaned) and data.fingerprint != audit.inputs.prepared["train"].content:
            raise JobError("data.train: it changed while it was audited; run the command again.")

        def with_findings() -> Iterator[dict[str, Any]]:
            for row, index in _numbered(data, findings):
                found = {} if index is None else findings.columns(index)
                yield row.as_in_file | dict.fromkeys(COLUMNS) | {"source_row": row.place} | found

        if self.output:
            _write("--output", self.output, with_findings, report)
        if not self.cleaned:
            return None
        if self.max_ifd is not None and np.isnan(findings.ifds).all():
            raise JobError("--max-ifd: these rows get no ifd, which needs a model, a prompt and one reply; remove it.")
        is_dropped = findings.to_drop(self.max_loss, self.max_ifd)
        if is_dropped.all():
            raise JobError("--cleaned: no row would be left; raise the limits, or give data.eval other rows.")

        def worth_keeping() -> Iterator[dict[str, Any]]:
            rows = _numbered(data, findings)
            return (row.as_in_file for row, index in rows if index is not None and not is_dropped[index])

        _write("--cleaned", self.cleaned, worth_keeping, report)
        return int(np.count_nonzero(~is_dropped))


def _source(audit: PreparedAudit) -> Data:
    job = audit.inputs.job
    more = job.objective_settings.wanted_columns(job.data)
    tokenisation = audit.model.vocabulary.tokenisation
    return open_data(job.data, "data.train", job.data.train, more, tokenisation, keeps_cells=True)[0]


def _numbered(data: Data, findings: Findings) -> Iterator[tuple[Row, int | None]]:
    """Yields each row of the files, with its index in the findings if it gave an example."""
    numbers = findings.numbers
    index = 0
    for number, row in enumerate(data.rows()):
        if index < len(numbers) and numbers[index] == number:
            yield row, index
            index += 1
        else:
            yield row, None
        if number % _ROWS_BETWEEN_RELEASES == 0:
            release_pages()


def _suffix(file: Location) -> str:
    return PurePath(file.name.lower()).suffix


def _write(option: str, file: Location, rows: Rows, report: Report) -> None:
    notes: list[str] = []
    try:
        with _naming(option):
            write_output(file, lambda stream: notes.extend(WRITERS[_suffix(file)](rows, stream)))
    except OSError as error:
        raise RunError(f"{option}: can't write {file} ({cause_of(error)}); choose another place.") from None
    for note in notes:
        report(Notice(note))


@contextmanager
def _naming(option: str) -> Iterator[None]:
    """Makes the errors of an output file name this option."""
    try:
        yield
    except JobError as error:
        raise JobError(str(error).replace("--output:", f"{option}:", 1)) from None
