"""The model card of an export. It may be published, so it names no folder or bucket, and quotes no data."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from raytrain_app.config import yaml_text
from raytrain_app.config.schema.job import Job, exported_folders
from raytrain_app.config.schema.model import describe_method
from raytrain_app.errors import counted
from raytrain_app.reporting.amounts import figure
from raytrain_app.reporting.export_scores import ExportScores
from raytrain_app.reporting.stored_run import Line


@dataclass(frozen=True)
class Subject:
    """What a card describes, besides the job."""

    is_adapter: bool
    task: str  # as in AutoModelFor{task}
    pipeline_tag: str | None
    optimizer: str
    trains_tokens: bool = False  # whether the adapter holds rows of the embeddings


def model_card(
    job: Job, subject: Subject, initial: Line, lines: Sequence[Line], export: ExportScores | None = None
) -> str:
    """Returns the card's Markdown. `lines` are the run's metrics up to the exported step."""
    train, objective, is_adapter = job.train, job.objective_settings, subject.is_adapter
    is_on_hub = job.model.revision and re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", job.model.path)
    base = job.model.path if is_on_hub else None
    header: dict[str, Any] = {"library_name": "peft" if is_adapter else "transformers", "tags": ["raytrain"]}
    header |= {"base_model": base} if base else {}
    header |= {"pipeline_tag": subject.pipeline_tag} if subject.pipeline_tag else {}
    is_merged = not is_adapter and "adapter" in exported_folders(job)
    method = describe_method(job.model) + (", merged" if is_merged else "")
    training = {
        "Base model": f"{base} at {job.model.revision}" if base else "A local model",
        "Objective": objective.describe(),
        "Method": method + ", starting from an earlier run" * bool(job.model.init_from),
        "Steps": f"{len(lines):,} of {train.steps:,}, with {counted(train.batch_size, objective.row_name)} each",
        "Tokens": f"{sum(line['tokens'] for line in lines):,}",
        "Optimizer": f"{subject.optimizer} with weight decay {train.weight_decay:g}",
        "Learning rate": f"{train.learning_rate:g}, {train.schedule}",
        "Precision": train.precision,
        "Seed": job.seed,
        "Last loss": figure(lines[-1]["loss"]),
    }
    scores = {
        name.removeprefix("eval_"): [figure(each[name]) if name in each else "" for each in (initial, lines[-1])]
        for name in lines[-1]
        if name.startswith("eval_")
    }
    loader = f"Auto{'Peft' * is_adapter}Model{'For' * bool(subject.task)}{subject.task}"
    outputs = len(job.objective_settings.class_names) or 1
    options = f", num_labels={outputs}" if is_adapter and not job.objective_settings.generates else ""
    options += ", ignore_mismatched_sizes=True" * (is_adapter and outputs > 1)
    options += ', dtype="float32"' * bool(export and export.widened_from)
    parts = [
        f"---\n{yaml_text.dump(header)}---",
        f"# {_escaped(job.name)}",
        "Fine-tuned with raytrain. The licence and limits of the base model and of the data still apply.",
        f"```python\nfrom {header['library_name']} import {loader}",
        f'model = {loader}.from_pretrained("THIS_FOLDER"{options})\n```',
        *(_adapter_limits(job, subject) if is_adapter else []),
        "## Training",
        _table(["", ""], {name: [value] for name, value in training.items()}),
        *(["## Evaluation", _table(["", "Before", "After"], scores)] if scores else []),
        *(_export_scores(export) if export and export.scored == ("adapter" if is_adapter else "model") else []),
    ]
    return "\n\n".join(parts) + "\n"


def _adapter_limits(job: Job, subject: Subject) -> list[str]:
    lora = job.model.lora
    assert lora
    features = {
        "modules that were trained whole": bool(lora.also_train) or not job.objective_settings.generates,
        "trained token embeddings": subject.trains_tokens,
        "DoRA magnitudes": lora.dora,
    }
    extras = " and ".join(name for name, is_there in features.items() if is_there)
    merged = "the merged `model/` of the same run"
    limits = []
    if extras:
        limits.append(f"This adapter has {extras}. peft loads them, but vLLM and SGLang need {merged}.")
    if job.model.quantize:
        limits.append(f"This adapter was trained on a 4-bit NF4 base. Load the base in NF4, or use {merged}.")
    return limits


def _export_scores(export: ExportScores) -> list[str]:
    text = f"These are the scores of the exported {export.dtype} weights and of the trained model, on {export.sample}."
    if export.widened_from:
        text += (
            f" In {export.widened_from} the weights lost too much of what was learned, so load and serve them in fp32."
        )
    rows = {name: [figure(value), figure(export.exported[name])] for name, value in export.trained.items()}
    return ["## Export", text, _table(["", "Trained", "Exported"], rows)]


def _table(heading: list[str], rows: Mapping[str, Sequence[object]]) -> str:
    body = [[_escaped(cell) for cell in (name, *row)] for name, row in rows.items()]
    cells = [heading, ["---"] * len(heading), *body]
    return "\n".join(f"| {' | '.join(row)} |" for row in cells)


def _escaped(text: object) -> str:
    return re.sub(r"[\\`*_\[\]<>|#&~$@]", r"\\\g<0>", " ".join(str(text).split()))
