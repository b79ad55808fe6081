"""A run's job.yaml: the resolved job, and a record of what it was resolved from."""

import re
from dataclasses import asdict, dataclass
from datetime import date
from functools import lru_cache

from pydantic import TypeAdapter

from raytrain_app.config import yaml_text
from raytrain_app.config.loading import MAX_JOB_BYTES, RECORD_KEY, load_job, parse_yaml
from raytrain_app.config.schema.job import Job
from raytrain_app.config.secrets import without_cluster_secrets
from raytrain_app.errors import JobError, first_line
from raytrain_app.run.migrations.job_file import from_format_1, with_problem_type
from raytrain_app.storage.location import Location

FILE = "job.yaml"
SPARE_FILE = ".job.yaml"  # a second copy, so that a damaged job.yaml does not lose the run
FORMAT = 2
ID_BYTES = 8
# Since 2, replies are trained as they are served, and a chat is sampled as one row. Since 3, a text has the ids that
# the model's tokenizer.json gives it, and a stage that continues an adapter keeps that adapter's stop tokens. Since
# 4, every value of a row is used or accounted for. Since 5, an eval row that is also a training row is not scored.
# `migrations/rules.py` has each rule.
TOKENISATION = 5


@dataclass(frozen=True)
class Record:
    """What job.yaml holds beside the resolved job."""

    started: str  # ISO date
    content: dict[str, str]  # see identity.differences
    versions: dict[str, str]
    form: str | None = None  # the commonest form of training row, which decides how a prompt is formatted
    tokenisation: int = 1  # the rules that the run began under, and keeps
    first_format: int = 1  # the format that the run began in, whose defaults it keeps
    longest_reply: int | None = None  # the tokens of the data's, from which the limit on a generated reply follows
    threads: int | None = None  # `parallel.threads` if the user set it, since the job also has what `auto` chose
    # Tells this run's checkpoints from those of an earlier run with the same name. It stays last, for `is_cut_short`.
    id: str = ""


class Unreadable(Exception):
    """The file is not a run's job.yaml. The message says why."""


def read_content(file: Location) -> bytes | None:
    """Returns a job file's bytes, or None if it is missing. Reading stops just past the limit on a job's size."""
    if not file.info().is_file:
        return None
    return file.read_with(lambda opened: opened.read(MAX_JOB_BYTES + 1))


def encoded(job: Job, record: Record) -> bytes:
    fields = {"format": FORMAT, **asdict(record)}
    return yaml_text.dump({**job.model_dump(), RECORD_KEY: fields}).encode()


@lru_cache  # a command reads its run's job many times, and parsing YAML is slow
def decoded(content: bytes, place: Location) -> tuple[Job, Record]:
    """Parses job.yaml. Raises `Unreadable` if the file is damaged, and `JobError` if its format is newer."""
    try:
        raw = without_cluster_secrets(parse_yaml(content, place))
    except JobError:
        raise Unreadable("it is not a YAML mapping") from None
    fields = raw.get(RECORD_KEY)
    if not isinstance(fields, dict) or not isinstance(fields.get("format"), int):
        raise Unreadable(f"it has no {RECORD_KEY}")
    refuse_later_format(fields["format"], place)
    try:
        record = TypeAdapter(Record).validate_python(fields)
        date.fromisoformat(record.started)
        if fields["format"] == 1:
            raw = from_format_1(raw)
        return load_job(with_problem_type(raw)), record
    except AttributeError:
        raise Unreadable("a section is not a mapping") from None
    except ValueError:
        raise Unreadable(f"its {RECORD_KEY} is incomplete") from None
    except JobError as error:
        raise Unreadable(first_line(error)) from None


def is_cut_short(content: bytes, record: Record) -> bool:
    """Returns whether a file that parses lacks part of its last line, which holds the run's id."""
    if len(record.id) >= 2 * ID_BYTES:
        return False
    record_text = content.rpartition(b"record:")[2]
    return not re.search(rb"\sid: .*\n", record_text)


def refuse_later_format(written: int, place: Location) -> None:
    if written > FORMAT:
        raise JobError(f"{place}: written by a newer raytrain; upgrade to open this run.")
