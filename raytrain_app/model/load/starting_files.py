"""The weights and the adapter that a job starts from, given `model.path` and `model.init_from`."""

from dataclasses import dataclass, replace
from pathlib import Path

from raytrain_app.config.schema.job import ModelSection
from raytrain_app.errors import JobError
from raytrain_app.model.load.files import ADAPTER, MODEL, MODEL_CONFIG, Expected, Files, find_files
from raytrain_app.model.load.files.folder import FileKind, names_in
from raytrain_app.model.load.stage import stage_of
from raytrain_app.run.record import TOKENISATION, Record
from raytrain_app.storage.location import Location

RANDOM_WEIGHTS = "random weights for "  # begins the fingerprint of weights that are drawn from a config
_KEY = "model.init_from"


@dataclass(frozen=True)
class Recorded:
    """What a stored run requires of a model that is opened for it."""

    tokenisation: int = TOKENISATION
    weights: Expected | None = None
    adapter: Expected | None = None

    @classmethod
    def start_of(cls, record: Record, model: ModelSection) -> "Recorded":
        """Returns the requirements for the model that the run started from. `model` is the run's own section."""
        fingerprint = record.content["model.path"].removeprefix(RANDOM_WEIGHTS)
        weights = Expected(fingerprint, "the model that this run started from", model.path)
        if _KEY in record.content:
            adapter = Expected(record.content[_KEY], "the adapter that this run started from", model.init_from)
            return cls(record.tokenisation, weights, adapter)
        return cls(record.tokenisation, replace(weights, location=model.init_from or model.path))


NEW_RUN = Recorded()


@dataclass(frozen=True)
class EarlierExport:
    location: str
    is_adapter: bool


def earlier_export(model: ModelSection) -> EarlierExport | None:
    """Returns the export that `model.init_from` names. Of a run's two exports, a LoRA job continues the adapter."""
    earlier = model.init_from
    if earlier is None:
        return None
    names = names_in(_KEY, earlier)
    if "job.yaml" in names:
        if "result.json" not in names:
            raise JobError(
                f"{_KEY}: the run in {earlier} has not finished; finish it, or give a raytrain export of it."
            )
        export = "adapter" if "adapter" in names and (model.lora or "model" not in names) else "model"
        earlier = str(Location.of(earlier) / export)
        names = names_in(_KEY, earlier)
    is_adapter = ADAPTER.config in names
    if is_adapter and model.lora is None:
        raise JobError(f"{_KEY}: {earlier} is an adapter; set model.lora to train it on, or give a merged model.")
    if not is_adapter and MODEL.config not in names:
        raise JobError(f"{_KEY}: there is no run, model or adapter in {earlier}; give an earlier run's folder.")
    return EarlierExport(earlier, is_adapter)


def starting_files(model: ModelSection, kind: FileKind, recorded: Recorded = NEW_RUN) -> tuple[Files, Files | None]:
    """Returns the weights and the adapter to start from. Fingerprints are checked if `kind` includes the weights."""
    earlier = earlier_export(model)
    if earlier is None:
        return find_files("model.path", model.path, kind, model.revision, recorded.weights), None
    if earlier.is_adapter:
        adapter_kind = replace(ADAPTER, needs_weights=kind.needs_weights)
        adapter = find_files(_KEY, earlier.location, adapter_kind, expected=recorded.adapter)
        return _base_of(adapter, model, kind, recorded.weights), adapter
    files = find_files(_KEY, earlier.location, kind, expected=recorded.weights)
    _check_same_family(files, find_files("model.path", model.path, MODEL_CONFIG, model.revision))
    return files, None


def _base_of(adapter: Files, model: ModelSection, kind: FileKind, expected: Expected | None) -> Files:
    """Opens `model.path`, and raises `JobError` unless it is the model that the adapter was trained on."""
    settings = adapter.read_json(ADAPTER.config)
    trained_on = settings.get("base_model_name_or_path")
    commit = settings.get("revision")
    revision = model.revision or (commit if trained_on == model.path else None)
    if not kind.needs_weights:
        return find_files("model.path", model.path, kind, revision)
    stage = None if expected else stage_of(Location.of(adapter.location))
    if stage:
        expected = Expected(stage.base, "the model that the adapter was trained on", trained_on)
    base = find_files("model.path", model.path, kind, revision, expected)
    if expected is None:
        _check_named_base(base, trained_on or base.location, commit)
    return base


def _check_named_base(base: Files, trained_on: str, commit: str | None) -> None:
    """Checks the base of another trainer's adapter, which records a name and no fingerprint."""
    has_moved = Path(trained_on).is_absolute() and not Path(trained_on).exists()
    if trained_on != base.location and not has_moved and Path(trained_on).resolve() != Path(base.location):
        raise JobError(f"{_KEY}: that adapter was trained on {trained_on}; set model.path to it.")
    if base.revision and commit not in (None, base.revision):
        raise JobError(f"{_KEY}: that adapter was trained on another commit; set model.revision: {commit}")


def _check_same_family(earlier: Files, base: Files) -> None:
    base_settings = base.read_json(MODEL.config)
    settings = earlier.read_json(MODEL.config)
    for name in ("model_type", "hidden_size", "d_model", "n_embd"):
        if name in base_settings and name in settings and base_settings[name] != settings[name]:
            raise JobError(
                f"{_KEY}: {earlier.location} has {name} {settings[name]}, but model.path has {base_settings[name]}; "
                "set model.path to the model that run started from."
            )
