"""Everything that can be checked and worked out before a worker starts."""

import math
import platform
from collections.abc import Callable
from dataclasses import dataclass
from datetime import date
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from raytrain_app.data.encoding import RowEncoder, Vocabulary
from raytrain_app.data.examples import Examples
from raytrain_app.data.order import Order
from raytrain_app.data.preparation import Lengths, prepare
from raytrain_app.job.errors import JobError, first_line
from raytrain_app.job.run_folder import Record, RunFolder
from raytrain_app.job.schema import Job, updated
from raytrain_app.model import lora
from raytrain_app.model.limits import UNLIMITED, PositionLimit, position_limit
from raytrain_app.model.probe import packing_obstacle
from raytrain_app.model.skeleton import skeleton
from raytrain_app.model.source import ModelSource, resolve_source
from raytrain_app.model.units import fsdp_units
from raytrain_app.planning.choices import choose_learning_rate, refuse_overflowing_precision
from raytrain_app.reporting.events import Event, Notice
from raytrain_app.reporting.scores import require_libraries

Report = Callable[[Event], None]
_LIBRARIES = ("raytrain", "torch", "transformers", "tokenizers", "peft", "ray")


@dataclass(frozen=True)
class Work:
    """What every worker is handed. `job` is resolved, but for what depends on the workers' hardware."""

    job: Job
    record: Record
    folder: RunFolder
    source: ModelSource
    packed: bool
    train: Examples | None  # None when a finished run is only evaluated
    eval: Examples | None
    stop_ids: tuple[int, ...]  # the tokens that end the data's replies


def prepare_work(job: Job, folder: RunFolder, report: Report, training: bool = True) -> Work:
    if job.eval.metrics or job.eval.every:
        if job.data.eval is None:
            raise JobError("data.eval: missing, but the eval section needs it; give the path of a JSONL file.")
        require_libraries(job.eval.metrics)
    started = date.today()
    if stored := folder.stored():
        job = _keeping_choices(job, stored[0]) if training else job
        started = date.fromisoformat(stored[1].started)

    source, tokenizer = resolve_source(job.model)
    config = source.config()
    refuse_overflowing_precision(job.train.precision, config)
    _check_against_model(job, source)
    limit = position_limit(config)
    lengths = _lengths(job, config, limit)
    vocabulary = Vocabulary(tokenizer, config.get_text_config().vocab_size, config.is_encoder_decoder)
    encoder = RowEncoder(job.data, vocabulary, started)
    if job.eval.metrics and tokenizer is None:
        raise JobError("eval.metrics: generating needs a tokenizer, and the model has none; add its files.")

    content = {"model.path": source.files.fingerprint}
    if source.adapter:
        content["model.init_from"] = source.adapter.fingerprint
    paths = {"train": job.data.train if training else None, "eval": job.data.eval}
    paths = {name: _absolute(path) for name, path in paths.items() if path}
    examples = {}
    for name, path in paths.items():
        prepared = prepare(f"data.{name}", Path(str(path)), encoder, lengths)
        if limit.kind == "rescaled" and prepared.longest > limit.tokens:
            raise JobError(
                f"data.max_length: {path} has an example of {prepared.longest} tokens, but {limit.why}; "
                f"use {limit.tokens} or less, with data.overlong set to drop or truncate."
            )
        report(Notice(f"{name}: {prepared.summary()}"))
        examples[name], content[f"data.{name}"] = prepared.examples, prepared.examples.fingerprint()

    target_length = lengths.max_target_length if config.is_encoder_decoder else "auto"
    job = updated(
        job,
        model=_pinned(job, source),
        data={**paths, "max_length": lengths.max_length, "max_target_length": target_length},
        train={"learning_rate": choose_learning_rate(job, config)},
    )
    if training and job.train.steps is None:
        per_epoch = Order(len(examples["train"]), job.train.batch_size, job.data.shuffle, job.seed).steps_per_epoch
        job = updated(job, train={"steps": max(1, math.ceil(round(job.train.epochs * per_epoch, 6)))})
    stops = tokenizer.get_added_vocab() if tokenizer else {}
    return Work(
        job=job.model_copy(update={"storage": str(folder.path.parent)}),
        record=Record(started.isoformat(), content, _versions()),
        folder=folder,
        source=source,
        packed=_can_pack(job, source, report),
        train=examples.get("train"),
        eval=examples.get("eval"),
        stop_ids=tuple(sorted(stops[token] for token in encoder.stop_tokens if token in stops)),
    )


def _keeping_choices(job: Job, earlier: Job) -> Job:
    """The same command is the same run, though the hub's main branch or the hardware has changed since."""
    if job.model.revision is None and job.model.path == earlier.model.path:
        job = updated(job, model={"revision": earlier.model.revision})
    if job.train.precision == "auto":
        job = updated(job, train={"precision": earlier.train.precision})
    return job


def _absolute(location: str) -> str:
    return location if "://" in location else str(Path(location).expanduser().resolve())


def _pinned(job: Job, source: ModelSource) -> dict[str, Any]:
    model = job.model
    return {
        "path": _absolute(model.path) if Path(model.path).expanduser().is_dir() else model.path,
        "revision": source.files.revision or model.revision,
        "init_from": model.init_from and _absolute(model.init_from),
    }


def _check_against_model(job: Job, source: ModelSource) -> None:
    try:
        model = skeleton(source.config(), source.trust_remote_code)
    except Exception as error:  # whatever the model's constructor raises
        raise JobError(
            f"model.path: can't build {source.files.location} as a language model ({first_line(error)}); "
            "use a decoder or an encoder-decoder, and check model.config."
        ) from None
    for name, value in model.config.to_dict().items():
        if name.endswith("layerdrop") and value:
            raise JobError(
                f"model.config.{name}: at {value}, workers would skip different layers, which they share; set it to 0."
            )
    fsdp_units(model, job.parallel.wrap)
    if job.model.lora:
        if source.adapter:
            lora.check_continues(source, model, job.model.lora)
        lora.add_adapters(model, job.model.lora, source, torch.float32)


def _lengths(job: Job, config: Any, limit: PositionLimit) -> Lengths:
    asked = {"max_length": job.data.max_length, "max_target_length": job.data.max_target_length}
    if not config.is_encoder_decoder and asked["max_target_length"] != "auto":
        raise JobError("data.max_target_length: only encoder-decoders have one; use data.max_length.")
    resolved = {key: limit.tokens if value == "auto" else int(value) for key, value in asked.items()}
    for key, value in resolved.items():
        if value > (limit.tokens if limit.kind == "learned" else max(UNLIMITED, limit.tokens)):
            most, why = (limit.tokens, limit.why) if limit.kind == "learned" else (UNLIMITED, "that is the limit")
            raise JobError(f"data.{key}: {value} is too long; use {most} or less, as {why}.")
    if not config.is_encoder_decoder:
        resolved["max_target_length"] = resolved["max_length"]
    why = f" ({limit.why})" if resolved["max_length"] == limit.tokens else ""
    return Lengths(**resolved, overlong=job.data.overlong, why=why)


def _can_pack(job: Job, source: ModelSource, report: Report) -> bool:
    config = source.config()
    obstacle = packing_obstacle(config, source.trust_remote_code)
    if obstacle and job.parallel.context > 1:
        raise JobError(f"parallel.context: this model's examples can't be split exactly ({obstacle}); use 1.")
    if obstacle and isinstance(job.parallel.wrap, int):
        raise JobError("parallel.wrap: this model may use a layer's weights outside the layer; use block or classes.")
    if obstacle:
        report(Notice(f"Training unpacked, through the model's own forward pass ({obstacle})."))
    if any("experts" in name and value for name, value in config.get_text_config().to_dict().items()):
        report(Notice("A mixture of experts trains with no balancing loss, which would depend on the layout."))
    return obstacle is None


def _versions() -> dict[str, str]:
    installed = {name: found.version for name in _LIBRARIES for found in metadata.distributions(name=name)}
    return {"python": platform.python_version(), **installed}
