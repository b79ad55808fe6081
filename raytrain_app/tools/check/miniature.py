"""The job that a check trains: the user's layout and settings, on a narrow random model and made-up rows."""

import json
import math
import re
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer, models
from transformers import LlamaConfig, PretrainedConfig, PreTrainedModel, PreTrainedTokenizerFast

from raytrain_app.config.loading import load_job
from raytrain_app.config.schema.job import Job, ModelSection
from raytrain_app.config.schema.objective import MULTI_LABEL, REGRESSION, SINGLE_LABEL, RowKind
from raytrain_app.config.schema.online import USERS_CODE_KEYS
from raytrain_app.data.examples import Example
from raytrain_app.errors import JobError
from raytrain_app.model.images.processor import Processor
from raytrain_app.model.images.trial import noise_png
from raytrain_app.model.kinds import kind_of
from raytrain_app.model.kinds.choice import source_of
from raytrain_app.model.kinds.towers import patterns_of_towers
from raytrain_app.model.load.files.folder import matching
from raytrain_app.model.load.source import ModelSource, resolve_source
from raytrain_app.model.verify import packing
from raytrain_app.model.verify.narrowing import VOCABULARY, shallow
from raytrain_app.storage.location import Location

# (prompt tokens, targets). Equal lengths would hide a wrong normalisation.
_LENGTHS = ((14, 30), (20, 3), (12, 9), (33, 17), (2, 2), (25, 21), (11, 5), (6, 40))
_PREFIX = 10  # tokens that the longer prompts have in common
_PACK_TOKENS = 128  # so that a step has several micro-batches
_ROWS_FOR_EACH_WORKER = 2
_CLASSES = ["a", "b", "c"]
_LABELS: dict[str, list[Any]] = {  # of a classifier's rows, in turn
    SINGLE_LABEL: _CLASSES,
    MULTI_LABEL: [["a", "c"], ["b"], []],
    REGRESSION: [2.5, -0.5, 1.25],
}
_GROUP_SIZE = 4
_NEW_TOKENS = 16
_STOP_TOKENS = range(VOCABULARY // 2, VOCABULARY, 6)  # no prompt has one; so many that replies differ in length
_RANDOMNESS = re.compile(r"dropout|pdrop|jitter|drop_path|drop_connect")

DISTINCT_ROWS = len(_LENGTHS)
STEPS = 4
SAVED_STEP = 2


def default_config() -> LlamaConfig:
    """Returns the config of a small Llama, with a real one's head size and grouped-query attention."""
    sizes = {"hidden_size": 256, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    return LlamaConfig(**sizes, num_hidden_layers=2, vocab_size=VOCABULARY)


def narrow_config(job: Job) -> PretrainedConfig:
    """Returns the model's config with narrow layers and no dropout, and fewer layers if those stand for the rest."""
    config = _source(job).config()
    first_layers = shallow(config)
    trusted = job.model.trust_remote_code
    if first_layers and not _names_a_layer(job) and not packing.why_not_packable(first_layers, trusted):
        config = first_layers
    try:
        with packing.seeded_on_one_thread():
            return _without_randomness(packing.small_config(config, trusted, job.parallel.experts))
    except packing.NoSmallCopyError as error:
        raise JobError(
            f"model.path: this model can't be checked, since {error}; to check the hardware on a Llama, "
            "leave the job file out and give its parallel keys as overrides."
        ) from None


def _names_a_layer(job: Job) -> bool:
    """Tells whether a pattern picks layers by their number, and so might match none in a shallower model."""
    method = job.model.model_dump_json(include={"freeze": True, "lora": {"targets", "also_train"}})
    return bool(re.search(r"\.[\d?\[]", method))


def _without_randomness(config: PretrainedConfig) -> PretrainedConfig:
    for name, value in list(vars(config).items()):
        if name in config.sub_configs and value is not None:
            _without_randomness(value)
        elif isinstance(value, float) and _RANDOMNESS.search(name):
            setattr(config, name, 0.0)
    return config


def write_miniature(job: Job, config: PretrainedConfig, scratch: Location, workers: int) -> Job:
    """Puts the model and the rows in `scratch`, which is on the job's storage, and returns their job."""
    base = _random_model(config, job.model.trust_remote_code, seed=0)
    objective = job.objective_settings.model_dump(exclude={"reference", "revision", *USERS_CODE_KEYS})
    sampling = {}
    if job.online:
        objective |= {"rewards": ["length"], "group_size": _GROUP_SIZE}
        sampling = {"max_new_tokens": _NEW_TOKENS, "temperature": job.sampling.temperature}
        base.generation_config.eos_token_id = list(_STOP_TOKENS)
        _save(_tokenizer(), scratch / "base")
    _save(base, scratch / "base")
    if objective.get("teacher"):
        teacher = ModelSection(
            path=objective["teacher"],
            revision=job.objective_settings.other_revision,
            trust_remote_code=job.model.trust_remote_code,
        )
        teacher_config = narrow_config(job.derived(model=teacher))
        _save(_random_model(teacher_config, job.model.trust_remote_code, seed=1), scratch / "teacher")
        objective["teacher"] = str(scratch / "teacher")
    # Repeating the rows gives every worker some, and leaves the mean loss that of the distinct ones.
    repeats = math.ceil(_ROWS_FOR_EACH_WORKER * workers / DISTINCT_ROWS / objective.get("group_size", 1))
    rows = _rows(kind_of(config).rows.example_class, job.objective_settings.rows) * repeats
    if job.objective_settings.head == "classes":
        objective |= _classifier_settings(job)
        rows = _classified(rows, _LABELS[objective["problem_type"]], kind_of(config).token_types(config))
    if not kind_of(config).reads_tokens:
        rows = _with_images(rows, Processor.of(config), scratch)
    data = scratch / "rows.jsonl"
    data.write_bytes("".join(json.dumps(row) + "\n" for row in rows).encode())

    model = _model_settings(job, scratch / "base")
    train = _train_settings(job, len(rows))
    if not kind_of(config).reads_tokens:  # its losses fall far more quickly, and its rows are all one size
        train["learning_rate"] = 1e-4
        train["micro_tokens"] = "auto" if model["batch_norm"] == "batch" else 1
    return load_job(
        {
            "name": "check",
            "storage": str(scratch),
            "objective": objective,
            "model": model,
            "data": {"train": str(data), "eval": str(data), "shuffle": False},
            "train": train,
            "sampling": sampling,
            "parallel": job.parallel.model_dump() | {"retries": 0},
            "checkpoint": {"every": SAVED_STEP, "minutes": None},
            "export": {"dtype": "fp32"},
        }
    )


def _model_settings(job: Job, base: Location) -> dict[str, Any]:
    """Returns the job's `model` section, changed to train the random model in `base`."""
    about_files = {"revision", "config", "add_tokens", "init_from", "weights", "processor", "vision"}
    model = _without_dropout(job.model.model_dump(exclude=about_files))
    model["path"] = str(base)
    model["batch_norm"] = _batch_norm(job)
    if model["lora"]:
        model["lora"]["train_tokens"] = []  # the miniature lacks the model's tokenizer
        also_train = model["lora"]["also_train"]
        of_towers = patterns_of_towers(_source(job), also_train)  # which its rows of text would never reach
        model["lora"]["also_train"] = [pattern for pattern in also_train if pattern not in of_towers]
    return model


def _train_settings(job: Job, rows: int) -> dict[str, Any]:
    """Returns a `train` section that makes a few steps on all the rows, in the job's own way."""
    kept = {"optimizer", "precision", "share_prefixes", "compile", "weight_decay", "balancing_loss"}
    return job.train.model_dump(include=kept) | {
        "batch_size": rows,
        "steps": SAVED_STEP + 1 if job.online else STEPS,
        "learning_rate": 2e-3,
        "schedule": "constant",
        "warmup": 0,
        "micro_tokens": math.ceil(_PACK_TOKENS / job.parallel.context),
        "recompute": 2 if job.train.recompute == "auto" else job.train.recompute,  # recompute only some blocks
    }


def _batch_norm(job: Job) -> str:
    """Returns what the real run would use. The miniature has weights, so `auto` would mean something else to it."""
    if job.model.batch_norm != "auto" or job.model.weights != "random":
        return job.model.batch_norm
    source = _source(job)
    return source.kind.default_batch_norm(job, source)


def _source(job: Job) -> ModelSource:
    """Returns the job's model, with a head for the miniature's labels if the job has classes."""
    if job.objective_settings.head == "classes":
        return source_of(job.derived(objective=_classifier_settings(job)), weights=False)[0]
    return resolve_source(job.model, weights=False)[0]


def _classifier_settings(job: Job) -> dict[str, Any]:
    problem_type = job.objective_settings.head_problem_type
    return {"problem_type": problem_type, "labels": ["score"] if problem_type == REGRESSION else _CLASSES}


def _classified(rows: list[dict[str, Any]], labels: list[Any], token_types: int) -> list[dict[str, Any]]:
    """Gives each row a label, and makes it a pair if the model has token types."""
    classified = []
    for number, row in enumerate(rows):
        added = {"label": labels[number % DISTINCT_ROWS % len(labels)]}
        if token_types > 1:
            length = len(row["input_ids"])
            added["token_type_ids"] = [int(position >= length // 2) for position in range(length)]
        classified.append(row | added)
    return classified


def _with_images(rows: list[dict[str, Any]], processor: Processor, scratch: Location) -> list[dict[str, Any]]:
    """Writes an image for each distinct row and the model's processor, and returns rows that name the images."""
    for name in matching(processor.files.small, ["*processor_config.json"]):
        (scratch / "base" / name).upload(processor.files.folder() / name)
    for name, settings in processor.changed_files().items():
        (scratch / "base" / name).write_bytes(json.dumps(settings).encode())
    for number, (width, height) in enumerate(_LENGTHS):
        (scratch / f"{number}.png").write_bytes(noise_png(width + 2, height + 2, number))
    return [{"image": f"{number % DISTINCT_ROWS}.png", "label": row["label"]} for number, row in enumerate(rows)]


def _without_dropout(settings: dict[str, Any]) -> dict[str, Any]:
    result = dict(settings)
    for key, value in settings.items():
        if isinstance(value, dict):
            result[key] = _without_dropout(value)
        elif key == "dropout":
            result[key] = 0.0
    return result


def _tokenizer() -> PreTrainedTokenizerFast:
    """Returns a tokenizer with a character for each token, since a reward is given each reply as text."""
    characters = {chr(ord("!") + token): token for token in range(VOCABULARY)}
    return PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE(characters, [])))


def _save(model: PreTrainedModel | PreTrainedTokenizerFast, target: Location) -> None:
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        for file in Path(folder).iterdir():
            (target / file.name).upload(file)


def _random_model(config: PretrainedConfig, trust_remote_code: bool, seed: int) -> PreTrainedModel:
    with packing.seeded_on_one_thread(seed):
        return packing.perturbed_model(config, trust_remote_code)


def _rows(example_class: type[Example], kind: RowKind) -> list[dict[str, Any]]:
    generator = np.random.default_rng(0)
    prefix = generator.integers(2, VOCABULARY // 2, _PREFIX).tolist()
    rows: list[dict[str, Any]] = []
    for number, lengths in enumerate(_LENGTHS):
        prompt, reply = (generator.integers(2, VOCABULARY // 2, length).astype(np.int32) for length in lengths)
        if len(prompt) > _PREFIX:
            prompt[:_PREFIX] = prefix
        example = example_class.from_reply(prompt, reply)
        asked = {"prompt_ids": prompt.tolist()}
        worse = [*reply[: number % 3].tolist(), *prefix[number:]]
        by_kind: dict[str, dict[str, Any]] = {
            "replies": {"input_ids": example.input_ids.tolist(), "labels": example.labels.tolist()},
            "pairs": asked | {"chosen_ids": reply.tolist(), "rejected_ids": worse},
            "unpaired_preferences": asked | {"completion_ids": reply.tolist(), "label": number % 3 > 0},
            "prompts": {"input_ids": prompt.tolist()},
            "classes": {"input_ids": [*prompt.tolist(), *reply.tolist()]},
        }
        rows.append(by_kind[kind])
    return rows
