"""Starts a stage with the settings that the stage in `model.init_from` was trained with, unless its job has others."""

import json
from collections.abc import Mapping
from typing import Any

from raytrain_app.config.schema.data import listed
from raytrain_app.config.schema.job import Job
from raytrain_app.data.chat.choice import read_template
from raytrain_app.data.chat.serving import default_system
from raytrain_app.model.load.stage import Stage, stage_of
from raytrain_app.model.load.starting_files import earlier_export
from raytrain_app.reporting.events import Notice, Report
from raytrain_app.storage.location import Location

_LONGEST_VALUE = 60  # characters, in a notice


def with_earlier_stage(job: Job, report: Report) -> Job:
    """Returns the job with the settings that it inherits, and reports what is kept and what is changed."""
    export = earlier_export(job.model)
    stage = stage_of(Location.of(export.location)) if export else None
    if export is None or stage is None:
        return job
    # A classifier reads a text as it is, so no chat setting passes between it and a language model.
    is_same_kind = stage.is_classifier == (job.objective_settings.head == "classes")
    data = _inherited_chat_settings(job, stage) if is_same_kind else {}
    model = _inherited_model_settings(job, stage) if export.is_adapter else {}  # a model has them in its own files
    continued = job.derived(data=data, model=model)

    before = _settings(job)
    now = _settings(continued)
    kept = [key for key in now if now[key] != before[key]]
    if kept:
        report(Notice(f"Keeping the earlier stage's {', '.join(kept)}"))
    if is_same_kind:
        for key, was, value in _changes(continued, stage, export.is_adapter):
            report(Notice(f"This stage changes {key}: it was {_shown(was)}, and is now {_shown(value)}."))
    return continued


def _inherited_chat_settings(job: Job, stage: Stage) -> dict[str, Any]:
    data = job.data
    settings: dict[str, Any] = {"system": stage.system if data.system is None else data.system}
    if data.chat_template is None or read_template(data.chat_template) == stage.chat_template:
        settings["chat_template"] = data.chat_template or stage.chat_template
        settings["chat_template_args"] = stage.chat_template_args | data.chat_template_args
    return settings


def _inherited_model_settings(job: Job, stage: Stage) -> dict[str, Any]:
    return {
        "add_tokens": list(dict.fromkeys([*stage.add_tokens, *job.model.add_tokens])),  # earlier ids must not move
        "config": _merged(stage.config, job.model.config),
        "processor": stage.processor | job.model.processor,
    }


def _merged(earlier: Mapping[str, Any], later: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(earlier)
    for name, value in later.items():
        are_mappings = isinstance(value, Mapping) and isinstance(earlier.get(name), Mapping)
        merged[name] = _merged(earlier[name], value) if are_mappings else value
    return merged


def _settings(job: Job) -> dict[str, Any]:
    data = {f"data.{name}": getattr(job.data, name) for name in ("system", "chat_template", "chat_template_args")}
    return data | {f"model.{name}": getattr(job.model, name) for name in ("add_tokens", "config", "processor")}


def _changes(job: Job, stage: Stage, continues_adapter: bool) -> list[tuple[str, object, object]]:
    """Returns each key whose value differs from the earlier stage's, with both values."""
    data = job.data
    model = job.model
    systems = {source.system for source in listed(data.train)}
    system = default_system(data) or (None if len(systems) == 1 else "each source's own")
    template = data.chat_template and read_template(data.chat_template)
    values = [
        ("data.system", stage.system or None, system),
        ("data.chat_template", stage.chat_template, template),
        ("data.chat_template_args", stage.chat_template_args, data.chat_template_args),
        ("model.add_tokens", stage.add_tokens, list(dict.fromkeys([*stage.add_tokens, *model.add_tokens]))),
        ("model.config", stage.config, _merged(stage.config, model.config)),
        ("model.processor", stage.processor, stage.processor | model.processor),
    ]
    if continues_adapter:
        values.append(("model.quantize", stage.quantize, model.quantize))
    return [(key, was, value) for key, was, value in values if was != value]


def _shown(value: object) -> str:
    text = json.dumps(value, ensure_ascii=False) if value else "unset"
    return text if len(text) <= _LONGEST_VALUE else text[:_LONGEST_VALUE] + "..."
