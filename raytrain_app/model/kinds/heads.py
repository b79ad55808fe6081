"""Turns a base model's config.json into that of a reward model or a classifier, as `transformers` builds them.

The weights then have the names that `transformers` and `peft` load, and an export needs no renaming.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from transformers import (
    MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING,
    MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    PretrainedConfig,
    PreTrainedTokenizerBase,
)

from raytrain_app.config.support import IMAGE_MODEL
from raytrain_app.errors import JobError
from raytrain_app.model.kinds.backbones import backbone_of
from raytrain_app.run.migrations.rules import lends_a_pad_token

_NAMES_A_PAD = re.compile(r"(?<![a-z])pad(?![a-z])", re.IGNORECASE)  # as in Llama 3's <|finetune_right_pad_id|>


def pad_id_for_head(tokenizer: PreTrainedTokenizerBase | None, tokenisation: int) -> int | None:
    """Returns the token that pads a reward model's or a classifier's batches.

    `transformers` scores the last token that is no pad. So a tokenizer that has none, such as GPT-2's, lends a token
    that texts don't end in, or else its end token.
    """
    if tokenizer is None or tokenizer.pad_token_id is not None or not lends_a_pad_token(tokenisation):
        return getattr(tokenizer, "pad_token_id", None)
    added = sorted(tokenizer.added_tokens_decoder.items())
    reserved = [token_id for token_id, token in added if token.special and _NAMES_A_PAD.search(token.content)]
    candidates = (*reserved, tokenizer.unk_token_id, tokenizer.eos_token_id)
    return next((token_id for token_id in candidates if token_id is not None), None)


def as_reward_model(settings: Mapping[str, Any], config: PretrainedConfig, pad_id: int | None) -> dict[str, Any]:
    """Returns the config.json of a reward model on this language model."""
    return _as_sequence_classifier(settings, config, pad_id, "reward model") | _with_labels(["reward"])


def as_classifier(
    settings: Mapping[str, Any], config: PretrainedConfig, pad_id: int | None, names: Sequence[str], problem_type: str
) -> dict[str, Any]:
    """Returns the config.json of a classifier on this model, of images if the model reads no text."""
    labels = _with_labels(names) | {"problem_type": problem_type}
    if backbone_of(config) != IMAGE_MODEL:
        return _as_sequence_classifier(settings, config, pad_id, "classifier") | labels
    if type(config) not in MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING:
        raise JobError(
            f"model.path: transformers has no classifier for {config.model_type} models; use another family."
        )
    classes = MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING[type(config)]
    return _built_as(settings, classes[0] if isinstance(classes, tuple) else classes) | labels


def _as_sequence_classifier(
    settings: Mapping[str, Any], config: PretrainedConfig, pad_id: int | None, what: str
) -> dict[str, Any]:
    """Also gives the model a pad token, without which `transformers` can't run a decoder's head on batches."""
    if type(config) not in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        raise JobError(
            f"model.path: transformers has no sequence classifier for {config.model_type} models, so nothing could "
            f"load the {what}; use another family, or another objective."
        )
    changed = _built_as(settings, MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING[type(config)])
    if getattr(config.get_text_config(), "pad_token_id", None) is None and pad_id is not None:
        changed["pad_token_id"] = pad_id
        if "text_config" in changed:
            changed["text_config"] = changed["text_config"] | {"pad_token_id": pad_id}
    return changed


def _built_as(settings: Mapping[str, Any], model_class: type) -> dict[str, Any]:
    kept = {key: value for key, value in settings.items() if key not in ("num_labels", "_num_labels", "problem_type")}
    return kept | {"architectures": [model_class.__name__]}


def _with_labels(names: Sequence[str]) -> dict[str, Any]:
    id2label = {str(index): name for index, name in enumerate(names)}
    return {"id2label": id2label, "label2id": {name: index for index, name in enumerate(names)}}
