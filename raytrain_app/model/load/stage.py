"""What a run was trained with besides its weights. Each export records it, so that the next stage starts the same."""

from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import Any

from pydantic import TypeAdapter

from raytrain_app.config.schema.job import Job
from raytrain_app.data.chat.serving import default_system
from raytrain_app.errors import JobError
from raytrain_app.model.load.files.folder import parse_json
from raytrain_app.run.folder import RunFolder
from raytrain_app.run.ownership import EXPORTS
from raytrain_app.run.record import FORMAT, refuse_later_format
from raytrain_app.storage.location import Location, storage_errors

STAGE_FILE = "raytrain.json"


@dataclass(frozen=True)
class Stage:
    """The content of an export's raytrain.json. An export may be published, so this names no folder or bucket."""

    base: str  # the fingerprint of the weights that the run started from, which its adapter needs
    is_classifier: bool = False
    system: str | None = None
    chat_template: str | None = None
    chat_template_args: dict[str, Any] = field(default_factory=dict)
    add_tokens: list[str] = field(default_factory=list)
    config: dict[str, Any] = field(default_factory=dict)
    processor: dict[str, Any] = field(default_factory=dict)
    quantize: str | None = None

    @classmethod
    def of(cls, job: Job, base: str) -> "Stage":
        data, model = job.data, job.model
        return cls(
            base=base,
            is_classifier=job.objective_settings.head == "classes",
            system=default_system(data) or ("" if data.system == "" else None),
            chat_template=data.chat_template,
            chat_template_args=data.chat_template_args,
            add_tokens=model.add_tokens,
            config=model.config,
            processor=model.processor,
            quantize=model.quantize,
        )

    def as_json(self) -> dict[str, Any]:
        return {"format": FORMAT, **asdict(self)}


def stage_of(export: Location) -> Stage | None:
    """Returns what an export was trained with, or None if raytrain did not make it."""
    file = export / STAGE_FILE
    with storage_errors(export):
        if not file.exists():
            return _stage_of_its_run(export)
        fields = parse_json(file.read_bytes(), file)
    try:
        refuse_later_format(fields["format"], file)
        return TypeAdapter(Stage).validate_python(fields)
    except (KeyError, TypeError, ValueError):
        raise JobError(f"{file}: this file is damaged; restore it, or export its run again.") from None


def _stage_of_its_run(export: Location) -> Stage | None:
    """Reads the job of the run that holds the export, since format 1 recorded nothing in the export itself."""
    if export.name not in EXPORTS:
        return None
    run = export.parent
    if run.parent.name == "exports":
        run = run.parent.parent
    with suppress(JobError):
        stored = RunFolder(run).stored()
        if stored:
            job, record = stored
            if record.first_format == 1:
                return Stage.of(job, record.content["model.path"])
    return None
