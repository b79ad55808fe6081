"""A finished run's export, or the model that the run started from, opened for evaluation or inference."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from datetime import date
from typing import Any, Self

from raytrain_app.config.loading import Overrides, as_list, key_of, load_job
from raytrain_app.config.schema.data import FORM_KEYS, LABELLING_KEYS, listed
from raytrain_app.config.schema.job import Job, exported_folders
from raytrain_app.data.formats.forms import PROMPT_COMPLETION
from raytrain_app.errors import JobError
from raytrain_app.model.load.files import ADAPTER, Expected, find_files
from raytrain_app.model.load.files.folder import parse_json
from raytrain_app.model.load.starting_files import Recorded
from raytrain_app.run.folder import Record, RunFolder
from raytrain_app.run.leases import Lease
from raytrain_app.run.migrations.job_file import trained_vision
from raytrain_app.run.replacement import refuse_if_being_replaced
from raytrain_app.storage.location import Location, storage_errors


@dataclass(frozen=True)
class UsedModel(ABC):
    """The model that a command predicts with or evaluates, and the job that says how its rows are read."""

    folder: RunFolder
    job: Job
    record: Record

    @property
    def started(self) -> date:
        return date.fromisoformat(self.record.started)

    @property
    def form(self) -> str:
        return self.record.form or PROMPT_COMPLETION

    @property
    def recorded(self) -> Recorded:
        """What is required of the model's files."""
        return Recorded(self.record.tokenisation)

    @abstractmethod
    def hold(self, lease: Lease, *more: Location) -> None:
        """Keeps the model's files, and `more`, from being deleted while the lease lasts."""

    @abstractmethod
    def learned_stop_ids(self) -> int | list[int] | None:
        """Returns the tokens that ended the replies in training."""

    @abstractmethod
    def model_section(self) -> dict[str, Any]:
        """Returns the `model` section that loads the model."""

    def job_of_export(self, overrides: Overrides = ()) -> Job:
        """Returns the job, changed to load this model and to choose its layout anew."""
        model = self.model_section()
        evaluate_once = {"every": None, "patience": None, "best": "auto", "direction": "min"}
        job = self.job.derived(train={"precision": "auto", "micro_tokens": "auto"}, eval=evaluate_once)
        job = job.derived(sampling={"server": None})  # a server's weights are replaced only if the command names it
        overrides = as_list(overrides)
        if any(f"{key_of(override)}.".startswith("data.eval.") for override in overrides):
            job = job.derived(data={"eval_fraction": None})
        return load_job({**job.model_dump(exclude={"parallel"}), "model": model}, overrides)

    def job_for_questions(self, overrides: Overrides = ()) -> Job:
        """Returns `job_of_export`, without the training settings that would get in the way of new prompts."""
        overrides = as_list(overrides)
        data = self.job.data
        changes: dict[str, Any] = {"eval.metrics": [], "data.targets": "replies"}
        # New rows have their images beside them.
        changes["data.image_root"] = None
        if any(source.image_root for source in listed(data.train)):
            changes["data.train"] = [source.model_dump(exclude={"image_root"}) for source in listed(data.train)]
        if self.job.train.precision == "fp32":
            changes["train.precision"] = "fp32"
        # Only a limit on a source of its own, or on a text that is scored, says what the model was taught.
        if data.max_target_length == "auto" and self.job.objective_settings.generates:
            changes["data.max_length"] = "auto"
        if any(key_of(override).removeprefix("data.") in (*FORM_KEYS, *LABELLING_KEYS) for override in overrides):
            # A new template takes the place of all the run's own.
            changes |= {f"data.{key}": None for key in (*FORM_KEYS, *LABELLING_KEYS, "eval")}
            changes["data.train"] = listed(data.train)[0].model_dump(include={"path", "system"})
        return self.job_of_export([*as_list(changes), *overrides])


@dataclass(frozen=True)
class FinishedRun(UsedModel):
    """A run that has a result, and whose export is still there."""

    @classmethod
    def open(cls, run: str) -> Self:
        folder, job, record = RunFolder.find(run)
        if folder.result() is None:
            raise JobError(f"{folder.path}: this run has not finished; run its train command again.")
        has_only_adapter = not folder.model.is_dir() and "adapter" in exported_folders(job)
        export = folder.adapter if has_only_adapter else folder.model
        if export in folder.missing_exports(job):
            raise folder.export_is_gone(export)
        return cls(folder, job, record)

    def hold(self, lease: Lease, *more: Location) -> None:
        """Keeps the run's exports, and `more`, from being deleted while the lease lasts."""
        lease.hold([self.folder.model, self.folder.adapter, *more])
        with storage_errors(self.folder.path):
            refuse_if_being_replaced(self.folder.path)

    def exported(self, name: str) -> dict[str, Any]:
        """Returns a JSON file of the exported model, or of the adapter if the run exported no model."""
        export = self.folder.model if self.folder.model.is_dir() else self.folder.adapter
        return self._read(export / name)

    def _can_stay_quantized(self) -> bool:
        """Tells whether a QLoRA run's adapter and base are still as they were. The merged model may be too large."""
        if not (self.job.model.quantize and self.folder.adapter.is_dir()):
            return False
        adapter = self._read(self.folder.adapter / ADAPTER.config)
        if adapter["revision"]:  # a commit on the hub can't change
            return True
        base = adapter["base_model_name_or_path"]
        expected = Expected(self.record.content["model.path"], "the base", base)
        try:
            find_files("model.path", base, expected=expected)
        except JobError:
            return False
        return True

    def _read(self, file: Location) -> dict[str, Any]:
        if not file.exists():
            raise self.folder.export_is_gone(file)
        return parse_json(file.read_bytes(), file)

    def learned_stop_ids(self) -> int | list[int] | None:
        return self.exported("generation_config.json").get("eos_token_id")

    def model_section(self) -> dict[str, Any]:
        if self.folder.model.is_dir() and not self._can_stay_quantized():
            model = {
                "path": str(self.folder.model),
                "trust_remote_code": self.job.model.trust_remote_code,
            }
        else:
            adapter = self._read(self.folder.adapter / ADAPTER.config)
            base = {"path": adapter["base_model_name_or_path"], "revision": adapter["revision"]}
            model = self.job.model.model_dump() | base | {"init_from": str(self.folder.adapter)}
        return model | {"vision": trained_vision(self.job, self.record.tokenisation)}


@dataclass(frozen=True)
class RunStart(FinishedRun):
    """The model that a finished run started from, with the run's data settings."""

    @property
    def recorded(self) -> Recorded:
        return Recorded.start_of(self.record, self.job.model)

    def model_section(self) -> dict[str, Any]:
        model = self.job.model.model_dump() | {"vision": trained_vision(self.job, self.record.tokenisation)}
        if not (self.job.model.quantize or "model.init_from" in self.record.content):
            model["lora"] = None  # a new adapter changes nothing
        return model
