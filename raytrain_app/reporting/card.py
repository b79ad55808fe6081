"""The model card of an export. It may be published, so it names no folder or bucket, and quotes no data."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from raytrain_app.config import yaml_text
from raytrain_app.config.schema.job import Job, exported_folders
from raytrain_app.config.schema.model import describe_method
from raytrain_app.config.schema.objective import SINGLE_LABEL
from raytrain_app.errors import counted
from raytrain_app.reporting.amounts import figure
from raytrain_app.reporting.export_scores import ExportScores
from raytrain_app.reporting.online.learning import reward_trend
from raytrain_app.reporting.stored_run import Line
from raytrain_app.reporting.units import Meaning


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
    is_on_hub = job.model.revision and re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", job.model.path)
    base = job.model.path if is_on_hub else None
    library = "peft" if subject.is_adapter else "transformers"
    header: dict[str, Any] = {"library_name": library, "tags": ["raytrain"]}
    if base:
        header["base_model"] = base
    if subject.pipeline_tag:
        header["pipeline_tag"] = subject.pipeline_tag
    parts = [
        f"---\n{yaml_text.dump(header)}---",
        f"# {_escaped(job.name)}",
        "Fine-tuned with raytrain. The licence and limits of the base model and of the data still apply.",
        _loading_example(job, subject, library, export),
    ]
    if subject.is_adapter:
        parts += _adapter_limits(job, subject)
    parts += _training_section(job, subject, base, lines)
    parts += _evaluation_section(job, initial, lines[-1])
    if export and export.scored == ("adapter" if subject.is_adapter else "model"):
        parts += _export_section(job, export)
    return "\n\n".join(parts) + "\n"


def _loading_example(job: Job, subject: Subject, library: str, export: ExportScores | None) -> str:
    loader = "AutoPeftModel" if subject.is_adapter else "AutoModel"
    if subject.task:
        loader += f"For{subject.task}"
    objective = job.objective_settings
    outputs = len(objective.class_names) or 1
    arguments = ['"THIS_FOLDER"']
    if subject.is_adapter and not objective.generates:
        arguments.append(f"num_labels={outputs}")
    if subject.is_adapter and objective.head_problem_type != SINGLE_LABEL:
        arguments.append(f'problem_type="{objective.head_problem_type}"')
    if subject.is_adapter and objective.class_names:
        arguments.append("ignore_mismatched_sizes=True")
    if export and export.widened_from:
        arguments.append('dtype="float32"')
    call = f"{loader}.from_pretrained({', '.join(arguments)})"
    return f"```python\nfrom {library} import {loader}\n\nmodel = {call}\n```"


def _training_section(job: Job, subject: Subject, base: str | None, lines: Sequence[Line]) -> list[str]:
    train = job.train
    objective = job.objective_settings
    method = describe_method(job.model)
    if not subject.is_adapter and "adapter" in exported_folders(job):
        method += ", merged"
    if job.model.init_from:
        method += ", starting from an earlier run"
    training = {
        "Base model": f"{base} at {job.model.revision}" if base else "A local model",
        "Objective": objective.describe(),
        "Method": method,
        "Steps": f"{len(lines):,} of {train.steps:,}, with {counted(train.batch_size, objective.row_name)} each",
        "Tokens": f"{sum(line['tokens'] for line in lines):,}",
        "Optimizer": f"{subject.optimizer} with weight decay {train.weight_decay:g}",
        "Learning rate": f"{train.learning_rate:g}, {train.schedule}",
        "Precision": train.precision,
        "Seed": job.seed,
    }
    if job.online:
        training["Training reward"] = reward_trend(lines)
    else:
        training["Last loss"] = figure(lines[-1]["loss"])
    return ["## Training", _table(["", ""], {name: [value] for name, value in training.items()})]


def _evaluation_section(job: Job, initial: Line, last: Line) -> list[str]:
    scores = {}
    for name, value in last.items():
        if name.startswith("eval_"):
            meaning = Meaning.of(job, name)
            before = meaning.show(initial[name]) if name in initial else ""
            scores[_with_unit(name.removeprefix("eval_"), meaning)] = [before, meaning.show(value)]
    if not scores:
        return []
    return ["## Evaluation", _table(["", "Before", "After"], scores)]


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


def _export_section(job: Job, export: ExportScores) -> list[str]:
    text = f"These are the scores of the exported {export.dtype} weights and of the trained model, on {export.sample}."
    if export.widened_from:
        text += (
            f" In {export.widened_from} the weights lost too much of what was learned, so load and serve them in fp32."
        )
    columns = (export.trained, export.exported)
    rows = {}
    for name in export.trained:
        meaning = Meaning.of(job, name)
        rows[_with_unit(name, meaning)] = [meaning.show(column[name]) for column in columns]
    return ["## Export", text, _table(["", "Trained", "Exported"], rows)]


def _with_unit(name: str, meaning: Meaning) -> str:
    return f"{name} ({meaning.unit.name})" if meaning.unit.name else name


def _table(heading: list[str], rows: Mapping[str, Sequence[object]]) -> str:
    body = [[_escaped(cell) for cell in (name, *row)] for name, row in rows.items()]
    cells = [heading, ["---"] * len(heading), *body]
    return "\n".join(f"| {' | '.join(row)} |" for row in cells)


def _escaped(text: object) -> str:
    return re.sub(r"[\\`*_\[\]<>|#&~$@]", r"\\\g<0>", " ".join(str(text).split()))
