"""A job's `model` section, resolved into files, a config and a tokenizer that any node can load."""

import copy
import json
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from transformers import AutoConfig, GenerationConfig, PretrainedConfig, PreTrainedTokenizerBase

from raytrain_app.config.schema.job import ModelSection
from raytrain_app.config.schema.objective import REGRESSION
from raytrain_app.data.tokenize.vocabulary import Vocabulary
from raytrain_app.errors import JobError, first_line, suggest
from raytrain_app.model.images.processor import Processor
from raytrain_app.model.kinds import kind_of
from raytrain_app.model.load.files import ADAPTER, MODEL, MODEL_CONFIG, Files, find_files
from raytrain_app.model.load.files.folder import LABELS, TOKENIZER_FILES, matching
from raytrain_app.model.load.starting_files import NEW_RUN, Recorded, starting_files
from raytrain_app.model.load.tokenizer import load_tokenizer
from raytrain_app.model.transforms.quantization.published import refuse_unknown_format, without_quantization
from raytrain_app.run.migrations.rules import keeps_the_adapters_stop_tokens
from raytrain_app.run.record import TOKENISATION

if TYPE_CHECKING:
    from raytrain_app.model.kinds.base import ModelKind


@dataclass(frozen=True)
class ModelSource:
    files: Files
    settings: dict[str, Any]  # the base's config.json as it is written, with the job's changes
    trust_remote_code: bool = False
    added_tokens: tuple[str, ...] = ()
    added_ids: tuple[int, ...] = ()
    adapter: Files | None = None  # LoRA weights to start from
    quantization: dict[str, Any] | None = None  # the base's quantization_config, which `settings` leaves out
    seed: int = 0  # of a head that the base lacks
    has_new_classes: bool = False  # so that any last layer in the checkpoint is of no use
    processor: Processor | None = None  # if the model is shown images
    trains_tower: bool = False
    leaves_out_images: bool = False  # with `model.vision: none`
    tokenisation: int = TOKENISATION  # the rules that the run began under
    chosen_ids: tuple[int, ...] = ()  # those of `model.lora.train_tokens`

    def config(self) -> PretrainedConfig:
        """Returns the config, loaded from `settings` as their export will be, so that the two can't differ."""
        folder = self.files.folder()
        config = copy.deepcopy(_loaded_config(folder, json.dumps(self.settings), self.trust_remote_code))
        config.name_or_path = str(folder)
        if hasattr(config.get_text_config(), "output_router_logits"):
            config.get_text_config().output_router_logits = False
        if self.processor:
            self.processor.mark(config)
        return config

    @property
    def kind(self) -> "ModelKind":
        return kind_of(self.config())

    @property
    def adapter_ids(self) -> list[int]:
        """The tokens whose embeddings the starting adapter holds."""
        if not self.adapter:
            return []
        indices = self.adapter.read_json(ADAPTER.config).get("trainable_token_indices")
        if isinstance(indices, dict):
            return [token for ids in indices.values() for token in ids]
        return list(indices or ())

    @property
    def trained_ids(self) -> list[int]:
        """The tokens whose embeddings LoRA trains."""
        return sorted({*self.added_ids, *self.chosen_ids, *self.adapter_ids})

    def with_chosen_tokens(self, tokens: Sequence[str]) -> "ModelSource":
        tokenizer = self.tokenizer() if tokens else None
        ids = tokenizer.get_vocab() if tokenizer else {}
        for token in tokens:
            if token not in ids:
                raise JobError(f"model.lora.train_tokens: the model has no token {token!r}; use model.add_tokens.")
        return replace(self, chosen_ids=tuple(ids[token] for token in tokens))

    @property
    def has_a_scoring_adapter(self) -> bool:
        """Tells whether the job starts from an adapter that holds a head for this model's score or classes."""
        gives_classes = self.kind.head == "classes"
        if self.adapter and (LABELS in self.adapter.small or gives_classes):
            return LABELS in self.adapter.small and gives_classes and not self.has_new_classes
        return self.adapter is not None and self.adapter.read_json(ADAPTER.config).get("task_type") == "SEQ_CLS"

    @property
    def known_classes(self) -> list[str]:
        """The classes of the head that the job starts from, in order."""
        if self.adapter and LABELS in self.adapter.small:
            return list(self.adapter.read_json(LABELS)["id2label"].values())
        return self.kind.class_names(self.config())

    @property
    def known_problem_type(self) -> str | None:
        """What the head that the job starts from was trained for, if that is recorded. One output is a score."""
        if self.adapter and LABELS in self.adapter.small:
            return self.adapter.read_json(LABELS).get("problem_type")
        return REGRESSION if self.kind.head == "score" else self.settings.get("problem_type")

    def base_config(self) -> PretrainedConfig:
        """Returns the config that the checkpoint was saved with, without the job's changes."""
        settings, _ = without_quantization(self.files.read_json(MODEL.config))
        return replace(self, settings=settings).config()

    def tokenizer(self) -> PreTrainedTokenizerBase | None:
        if not matching(self.files.small, TOKENIZER_FILES):
            return None
        tokenizer = load_tokenizer(self.files.folder(), self.added_tokens, self.trust_remote_code, self.tokenisation)
        if self.processor and self.processor.token_id >= 0:  # a server renders a chat with images by this template
            tokenizer.chat_template = self.processor.loaded.chat_template or tokenizer.chat_template
        return tokenizer

    def generation_settings(self) -> dict[str, Any]:
        adapter = self.adapter if keeps_the_adapters_stop_tokens(self.tokenisation) else None
        for files in (adapter, self.files):
            if files and "generation_config.json" in files.small:
                return files.read_json("generation_config.json")
        return GenerationConfig.from_model_config(self.config()).to_diff_dict()

    def stop_ids(self, learned: int | Iterable[int] | None) -> list[int]:
        """Returns the model's own stop tokens, and those that it has learned."""
        found: list[int] = []
        for ids in (self.generation_settings().get("eos_token_id"), learned):
            if isinstance(ids, int):
                found.append(ids)
            elif ids:
                found.extend(ids)
        return list(dict.fromkeys(found))

    def vocabulary(self, tokenizer: PreTrainedTokenizerBase | None) -> Vocabulary:
        config = self.config()
        labels = tuple(self.kind.class_names(config))
        text = config.get_text_config()
        if not self.kind.reads_tokens:
            return Vocabulary(None, 0, labels=labels, images=self.processor, tokenisation=self.tokenisation)
        pad_id = getattr(text, "pad_token_id", None)
        vocabulary = Vocabulary(
            tokenizer, text.vocab_size, tuple(self.stop_ids(None)), pad_id, labels, self.processor, self.tokenisation
        )
        return replace(vocabulary, leaves_out_images=self.leaves_out_images, token_types=self.kind.token_types(config))


@lru_cache
def _loaded_config(folder: Path, settings: str, trust_remote_code: bool) -> PretrainedConfig:
    config_class = type(AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code))
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, MODEL.config).write_text(settings)
        return config_class.from_pretrained(scratch)


def resolve_source(
    model: ModelSection, weights: bool = True, recorded: Recorded = NEW_RUN
) -> tuple[ModelSource, PreTrainedTokenizerBase | None]:
    """Returns the source and its tokenizer, if any. Without `weights`, the source gives only the model's shape.

    Every command opens a base, a reference or a teacher here. Raises `WrongModelError` unless it is the `recorded` one.
    """
    if not weights:
        return _resolved(model, find_files("model.path", model.path, MODEL_CONFIG, model.revision), None)
    kind = MODEL if model.weights == "pretrained" else MODEL_CONFIG
    return _resolved(model, *starting_files(model, kind, recorded), recorded.tokenisation)


def starting_source(model: ModelSection) -> tuple[ModelSource, PreTrainedTokenizerBase | None]:
    """Returns the model that training starts with, `init_from` included, without looking at its weights."""
    return _resolved(model, *starting_files(model, MODEL_CONFIG))


def starting_shape(model: ModelSection) -> ModelSource:
    """Returns the source of `starting_source`, and saves the time of loading a tokenizer where it can."""
    return _resolved(model, *starting_files(model, MODEL_CONFIG), needs_tokenizer=bool(model.add_tokens))[0]


def _resolved(
    model: ModelSection,
    files: Files,
    adapter: Files | None,
    tokenisation: int = TOKENISATION,
    needs_tokenizer: bool = True,
) -> tuple[ModelSource, PreTrainedTokenizerBase | None]:
    settings, quantization = without_quantization(files.read_json(MODEL.config))
    if quantization:
        refuse_unknown_format(quantization, files.location)
    source = ModelSource(
        files,
        settings,
        model.trust_remote_code,
        added_tokens=tuple(model.add_tokens),
        adapter=adapter,
        quantization=quantization,
        tokenisation=tokenisation,
    )
    try:
        config = source.config()
        tokenizer = source.tokenizer() if needs_tokenizer else None
    except Exception as error:  # transformers has no one type for a model that it can't read
        if "trust_remote_code" in str(error):
            raise JobError(
                f"model.path: {files.location} needs code of its own to run; "
                "read that code, then set model.trust_remote_code: true."
            ) from None
        raise JobError(f"model.path: can't read {files.location} ({first_line(error)}); check its files.") from None

    _refuse_balancing_loss(model.config)
    source = replace(source, settings=_overridden(settings, model.config, config, "model.config"))
    try:
        config = source.config()
    except Exception as error:
        raise JobError(f"model.config: {' '.join(str(error).split())} Change that value.") from None
    if model.add_tokens:
        if tokenizer is None:
            raise JobError("model.add_tokens: the model has no tokenizer files; add them to its folder.")
        size = {"vocab_size": max(config.get_text_config().vocab_size, len(tokenizer))}
        if "decoder_vocab_size" in settings and getattr(config, "share_encoder_decoder_embeddings", False):  # Marian
            size["decoder_vocab_size"] = size["vocab_size"]
        overrides = {"text_config": size} if "text_config" in settings else size
        grown = _overridden(source.settings, overrides, config, "")
        ids = sorted(set(tokenizer.convert_tokens_to_ids(model.add_tokens)))
        source = replace(source, settings=grown, added_ids=tuple(ids))
    if model.lora and model.lora.train_tokens != "auto":
        source = source.with_chosen_tokens(model.lora.train_tokens)
    return source, tokenizer


def _refuse_balancing_loss(overrides: Mapping[str, Any]) -> None:
    for name, value in overrides.items():
        if isinstance(value, Mapping):
            _refuse_balancing_loss(value)
        elif value and (name == "output_router_logits" or "aux_loss" in name):
            raise JobError(
                f"model.config.{name}: the model's own balancing loss depends on which tokens share a micro-batch, "
                "so the layout would change the result; set train.balancing_loss instead."
            )


def _overridden(
    settings: dict[str, Any], overrides: Mapping[str, Any], config: PretrainedConfig, key: str
) -> dict[str, Any]:
    merged = dict(settings)
    for name, value in overrides.items():
        name = config.attribute_map.get(name, name)
        if name in ("rope_theta", "rope_scaling") and "rope_parameters" in settings:
            value = {name: value} if name == "rope_theta" else value or {}
            name = "rope_parameters"
        if name not in settings and not hasattr(config, name):
            raise JobError(f"{key}.{name}: this model's config has no such key; {suggest(name, config.to_dict())}")
        if isinstance(value, Mapping) and name in config.sub_configs:
            value = _overridden(merged.get(name, {}), value, getattr(config, name), f"{key}.{name}")
        elif isinstance(value, Mapping) and isinstance(merged.get(name), dict):
            value = merged[name] | dict(value)
        merged[name] = value
    return merged
