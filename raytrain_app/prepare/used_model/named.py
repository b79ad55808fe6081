"""Opens what `predict` and `evaluate` are given: a run, the model that it started from, or any model or adapter."""

from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from typing import Any

from safetensors import SafetensorError, safe_open

from raytrain_app.config.loading import Overrides, as_list, key_of, load_job
from raytrain_app.config.schema.job import Job, ModelSection, model_locations
from raytrain_app.config.schema.objective import MODEL_NAMES, REGRESSION, SINGLE_LABEL
from raytrain_app.config.secrets import refuse_secrets
from raytrain_app.errors import JobError, first_line
from raytrain_app.model.load.files import ADAPTER, MODEL, find_files
from raytrain_app.model.load.files.folder import LABELS, FileKind, Files, names_in
from raytrain_app.model.load.stage import STAGE_FILE, Stage, stage_of
from raytrain_app.prepare.used_model.finished import FinishedRun, RunStart, UsedModel
from raytrain_app.run.folder import RunFolder
from raytrain_app.run.leases import Lease
from raytrain_app.run.record import FORMAT, TOKENISATION, Record
from raytrain_app.storage.location import Location

_KEY = "MODEL"
_FOLDER = ".raytrain-workers"  # takes the place of a run's folder, for Ray's log
_NO_DATA = "(no training data)"
_TEMPLATE = "chat_template.jinja"
_PEFT_HEADS = ("score", "classifier", "pre_classifier")  # which peft lists whether or not the model has them
_LAST_LAYERS = (".score.weight", ".classifier.weight", ".out_proj.weight")
# The settings of peft that raytrain's adapters can't express, each with its usual value.
_PLAIN_LORA = {"peft_type": "LORA", "bias": "none", "lora_bias": False, "layers_to_transform": None}


class _WithStage(FileKind):
    @property
    def small_files(self) -> tuple[str, ...]:
        return (*super().small_files, STAGE_FILE)


def open_used_model(name: str, base: bool = False, overrides: Overrides = ()) -> UsedModel:
    """Returns the run that `name` names, or with `base` the model that it started from, or else the model of that name.

    A model's folder comes before a run of the same name in the default storage, and the hub comes last.
    """
    refuse_secrets(_KEY, name)
    names = names_in(_KEY, name)
    is_a_model = "job.yaml" not in names and not names.isdisjoint((MODEL.config, ADAPTER.config))
    if not is_a_model and RunFolder.search(name):
        return (RunStart if base else FinishedRun).open(name)
    if base:
        raise JobError(f"--base: there is no run in {name}; give a run's folder, or name the base model itself.")
    if not is_a_model and (names or "://" in name):
        raise JobError(
            f"{name}: there is no run or model here; give the folder that holds job.yaml, {MODEL.config} or "
            f"{ADAPTER.config}."
        )
    return NamedModel.open(name, overrides)


@dataclass(frozen=True)
class NamedModel(UsedModel):
    """A model that comes without a run. Its job is made from its own files."""

    @classmethod
    def open(cls, name: str, overrides: Overrides = ()) -> "NamedModel":
        on_files = [each for each in as_list(overrides) if key_of(each).partition(".")[0] in ("model", "storage")]
        revisions = [each for each in on_files if key_of(each) == "model.revision"]
        plain = {"model": {"path": name}, "data": {"train": _NO_DATA}}
        files = _description(name, load_job(plain, revisions).model.revision)
        folder = Location.of(files.folder() if files.revision else files.location)
        stage = stage_of(folder)
        model: dict[str, Any] = {"path": name, "revision": files.revision}
        data: dict[str, Any] = {"train": _NO_DATA}
        if ADAPTER.config in files.small:
            if files.revision:  # model.init_from takes a folder, so a hub adapter is read from the hub's cache
                find_files(_KEY, name, ADAPTER, files.revision).weight_paths()
            model = _on_its_base(files, folder, stage)
            if _TEMPLATE in files.small and not stage:
                data["chat_template"] = str(files.folder() / _TEMPLATE)
        if stage and not stage.is_classifier:
            data |= {key: getattr(stage, key) for key in ("system", "chat_template", "chat_template_args")}
        job = load_job({"model": model, "data": data}, on_files)
        job = load_job(job, {"objective": _objective_of(job.model)})
        record = Record(date.today().isoformat(), {}, {}, tokenisation=TOKENISATION, first_format=FORMAT)
        return cls(RunFolder(Location.of(job.storage) / _FOLDER), job, record)

    def hold(self, lease: Lease, *more: Location) -> None:
        lease.hold([*map(Location.of, model_locations(self.job).values()), *more])

    def learned_stop_ids(self) -> int | list[int] | None:
        return None

    def model_section(self) -> dict[str, Any]:
        return self.job.model.model_dump()

    def job_of_export(self, overrides: Overrides = ()) -> Job:
        job = super().job_of_export(overrides)
        own = self.job.objective_settings
        asked = job.objective_settings
        if (asked.head, asked.class_names) != (own.head, own.class_names):
            name = job.model.init_from or job.model.path
            raise JobError(
                f"objective: {name} is {MODEL_NAMES[own.head]}, and this would give it another head, which is not "
                "trained; leave the objective out, or train that head first."
            )
        if job.data.eval and job.data.train == _NO_DATA:
            return job.derived(data={"train": job.data.eval})  # a job has to name some, though none is trained on
        return job


def _description(name: str, revision: str | None) -> Files:
    """Returns the small files of the adapter or model."""
    with suppress(JobError):
        return find_files(_KEY, name, _WithStage(ADAPTER.config, ADAPTER.weights, needs_weights=False), revision)
    try:
        return find_files(_KEY, name, _WithStage(MODEL.config, MODEL.weights, needs_weights=False), revision)
    except JobError as error:
        raise JobError(f"{name}: there is no run here. As a model, {str(error).removeprefix(f'{_KEY}: ')}") from None


def _on_its_base(adapter: Files, folder: Location, stage: Stage | None) -> dict[str, Any]:
    """Returns the `model` section that loads an adapter on the base that it names."""
    settings = adapter.read_json(ADAPTER.config)
    targets = settings.get("target_modules") or []
    unusual = [key for key, usual in _PLAIN_LORA.items() if settings.get(key, usual) != usual]
    if unusual or isinstance(targets, str):
        key = next(iter(unusual), "target_modules")
        raise JobError(
            f"{adapter.location}: raytrain can't load an adapter whose {key} is {settings[key]!r}; "
            "merge it into its base with peft's merge_and_unload, and give that model."
        )
    has_a_head = settings.get("task_type") == "SEQ_CLS"
    whole = [name for name in settings.get("modules_to_save") or () if not (has_a_head and name in _PEFT_HEADS)]
    lora = {
        "rank": settings.get("r"),
        "alpha": settings.get("lora_alpha"),
        "dora": bool(settings.get("use_dora")),
        "rslora": bool(settings.get("use_rslora")),
        "experts": bool(settings.get("target_parameters")),
        "targets": list(map(_in_language_model, targets)) or "all-linear",
        "also_train": list(map(_in_language_model, whole)),
        "train_tokens": [],
    }
    model = {"revision": settings.get("revision"), "init_from": str(folder), "lora": lora}
    if settings.get("base_model_name_or_path"):  # otherwise the user is asked for model.path
        model["path"] = settings["base_model_name_or_path"]
    if stage:
        model |= {key: getattr(stage, key) for key in ("add_tokens", "config", "processor", "quantize")}
    return model


def _in_language_model(module: str) -> str:
    """Returns the end of a module's name that is the same whether or not the model is built with its tower."""
    _, has_a_tower, inside = module.partition("language_model.")
    return inside.removeprefix("model.") if has_a_tower else module


def _objective_of(model: ModelSection) -> str | dict[str, Any]:
    """Returns the objective that suits the model's own head."""
    from raytrain_app.model.load.source import starting_shape  # imports torch, which a run's job does not need

    source = starting_shape(model)
    name = model.init_from or model.path
    classes = source.known_classes
    if classes:
        usual = REGRESSION if len(classes) == 1 else SINGLE_LABEL
        return {"kind": "classify", "labels": classes, "problem_type": source.known_problem_type or usual}
    if source.has_a_scoring_adapter:
        outputs = _outputs_of_head(find_files(_KEY, name, ADAPTER))
        if outputs > 1:
            raise JobError(
                f"{name}: this adapter has {outputs} classes, and does not name them; "
                f'add a {LABELS} such as {{"id2label": {{"0": "no", "1": "yes"}}}} to its folder.'
            )
    return "reward" if source.kind.head == "score" or source.has_a_scoring_adapter else "sft"


def _outputs_of_head(adapter: Files) -> int:
    path = adapter.weight_paths()[0]
    try:
        with safe_open(path, "pt") as file:
            keys = [key for key in file.keys() if key.endswith(_LAST_LAYERS)]  # noqa: SIM118 (not a dict)
            return file.get_slice(keys[0]).get_shape()[0] if keys else 1
    except SafetensorError as error:
        raise JobError(f"{_KEY}: can't read {path} ({first_line(error)}); restore that file.") from None
