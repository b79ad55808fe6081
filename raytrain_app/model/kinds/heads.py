"""Reward models and classifiers: `transformers`' own classes, whose head gives a score or classes instead of tokens."""

import re
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn
from transformers import MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING, MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING

from raytrain_app.errors import JobError

_CLASSIFIER_SCALE = 0.02  # of a new head's weights, as in BERT and ViT
_NAMES_A_PAD = re.compile(r"(?<![a-z])pad(?![a-z])", re.IGNORECASE)  # as in Llama 3's <|finetune_right_pad_id|>


def gives_scores(config: Any) -> bool:
    return _is_built_for(config, "SequenceClassification") and config.num_labels == 1


def classifies_images(config: Any) -> bool:
    return _is_built_for(config, "ImageClassification")


def gives_classes(config: Any) -> bool:
    return classifies_images(config) or (_is_built_for(config, "SequenceClassification") and config.num_labels > 1)


def class_names(config: Any) -> list[str]:
    return [str(config.id2label[index]) for index in sorted(config.id2label)] if gives_classes(config) else []


def _is_built_for(config: Any, task: str) -> bool:
    return any(f"For{task}" in name for name in config.architectures or ())


def pad_id_for_head(tokenizer: Any | None, tokenisation: int) -> int | None:
    """Returns the token that pads a reward model's or a classifier's batches.

    `transformers` scores the last token that is no pad. So a tokenizer that has none, such as GPT-2's, lends a token
    that texts don't end in, or else its end token. A run with a `tokenisation` below 3 began without that loan.
    """
    if tokenizer is None or tokenizer.pad_token_id is not None or tokenisation < 3:
        return getattr(tokenizer, "pad_token_id", None)
    added = sorted(tokenizer.added_tokens_decoder.items())
    reserved = [token_id for token_id, token in added if token.special and _NAMES_A_PAD.search(token.content)]
    candidates = (*reserved, tokenizer.unk_token_id, tokenizer.eos_token_id)
    return next((token_id for token_id in candidates if token_id is not None), None)


def as_reward_model(settings: Mapping[str, Any], config: Any, pad_id: int | None) -> dict[str, Any]:
    """Returns the config.json of a reward model on this language model."""
    return _as_sequence_classifier(settings, config, pad_id, "reward model") | _with_labels(["reward"])


def as_classifier(settings: Mapping[str, Any], config: Any, pad_id: int | None, names: Sequence[str]) -> dict[str, Any]:
    """Returns the config.json of a classifier on this model, of images if the model reads no text."""
    labels = _with_labels(names) | {"problem_type": "single_label_classification"}
    if config.is_encoder_decoder:
        raise JobError(
            "model.path: an encoder-decoder classifies by writing the label; use the objective sft, with the label as "
            "data.completion, or else an encoder or a decoder."
        )
    if type(config) in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING and not classifies_images(config):
        return _as_sequence_classifier(settings, config, pad_id, "classifier") | labels
    if type(config) not in MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING:
        raise JobError(
            f"model.path: transformers has no classifier for {config.model_type} models; use another family."
        )
    classes = MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING[type(config)]
    return _built_as(settings, classes[0] if isinstance(classes, tuple) else classes) | labels


def _as_sequence_classifier(settings: Mapping[str, Any], config: Any, pad_id: int | None, what: str) -> dict[str, Any]:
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
    kept = {key: value for key, value in settings.items() if key not in ("num_labels", "_num_labels")}
    return kept | {"architectures": [model_class.__name__]}


def _with_labels(names: Sequence[str]) -> dict[str, Any]:
    id2label = {str(index): name for index, name in enumerate(names)}
    return {"id2label": id2label, "label2id": {name: index for index, name in enumerate(names)}}


def score_heads(model: Any) -> dict[str, nn.Module]:
    """Returns the modules that turn hidden states into a score or classes, by name. A language model has none."""
    if not (gives_scores(model.config) or gives_classes(model.config)):
        return {}
    parts = {name: part for name, part in model.named_children() if part is not model.base_model}
    if pooler := text_pooler(model):  # a masked language model's checkpoint may lack it
        parts = {f"{model.base_model_prefix}.pooler": pooler} | parts
    return {name: part for name, part in parts.items() if [*part.parameters()]}


def text_pooler(model: Any) -> nn.Module | None:
    """Returns the layer that BERT's backbone applies to the first token for the classifier."""
    is_text_classifier = gives_classes(model.config) and not classifies_images(model.config)
    return getattr(model.base_model, "pooler", None) if is_text_classifier else None


def input_layer(model: Any) -> Any:
    """Returns the table of token embeddings, or None for an image classifier."""
    return None if classifies_images(model.config) else model.get_input_embeddings()


def output_layer(model: Any) -> Any:
    """Returns a language model's head, or the layer that gives the score or the classes."""
    layers = [layer for head in score_heads(model).values() for layer in head.modules() if hasattr(layer, "weight")]
    fitting = [layer for layer in layers if getattr(layer, "out_features", None) == model.config.num_labels]
    return (fitting or layers)[-1] if layers else model.get_output_embeddings()


def entry_module(model: Any) -> nn.Module:
    """Returns a module that every forward pass calls. A decoder's own head would pool over the whole pack."""
    return model.base_model if gives_scores(model.config) or gives_classes(model.config) else model


def new_head_weights(model: Any, seed: int) -> dict[str, torch.Tensor]:
    """Returns the head's parameters before training. They depend only on the seed."""
    weights = {}
    for prefix, head in score_heads(model).items():
        for name, parameter in head.named_parameters(prefix):
            generator = np.random.default_rng([seed, zlib.crc32(name.encode())])
            # A reward model's head learns much more slowly if it starts near zero.
            scale = parameter.shape[-1] ** -0.5 if gives_scores(model.config) else _CLASSIFIER_SCALE
            is_gain = parameter.ndim == 1 and name.endswith("weight")
            values = generator.normal(is_gain, scale if parameter.ndim > 1 else 0, parameter.shape)
            weights[name] = torch.from_numpy(values).float()
    return weights
