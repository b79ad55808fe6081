"""A reward model is `transformers`' sequence classifier with one label. This is what sets it apart."""

import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import nn
from transformers import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING

from raytrain_app.job.errors import JobError


def gives_scores(config: Any) -> bool:
    is_classifier = any(name.endswith("ForSequenceClassification") for name in config.architectures or ())
    return is_classifier and config.num_labels == 1


def as_reward_model(settings: Mapping[str, Any], config: Any, pad_id: int | None) -> dict[str, Any]:
    """Returns the config.json of a reward model on this language model. Without a pad token it can't score batches."""
    if type(config) not in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        raise JobError(
            f"model.path: transformers has no sequence classifier for {config.model_type} models, so nothing could "
            "load the reward model; use another family, or another objective."
        )
    changed = {key: value for key, value in settings.items() if key != "num_labels"}
    changed["architectures"] = [MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING[type(config)].__name__]
    changed |= {"id2label": {"0": "reward"}, "label2id": {"reward": 0}}
    if getattr(config.get_text_config(), "pad_token_id", None) is None and pad_id is not None:
        changed["pad_token_id"] = pad_id
        if "text_config" in changed:
            changed["text_config"] = changed["text_config"] | {"pad_token_id": pad_id}
    return changed


def score_heads(model: Any) -> dict[str, nn.Module]:
    """Returns the module that turns a hidden state into a score, by its name. A language model has none."""
    if not gives_scores(model.config):
        return {}
    return {
        name: part for name, part in model.named_children() if part is not model.base_model and [*part.parameters()]
    }


def output_layer(model: Any) -> Any:
    """Returns a language model's head, or the last linear layer of a reward model's."""
    for head in score_heads(model).values():
        return [layer for layer in head.modules() if isinstance(layer, nn.Linear)][-1]
    return model.get_output_embeddings()


def entry_module(model: Any) -> nn.Module:
    """Returns the module that a forward pass calls. A reward model's own would pool over the whole pack."""
    return model.base_model if gives_scores(model.config) else model


def new_head_weights(model: Any, seed: int) -> dict[str, torch.Tensor]:
    """Returns the score head's parameters before training. They depend only on the seed."""
    weights = {}
    for prefix, head in score_heads(model).items():
        for name, parameter in head.named_parameters(prefix):
            generator = np.random.default_rng([seed, zlib.crc32(name.encode())])
            scale = parameter.shape[-1] ** -0.5  # a head that starts near zero learns much more slowly
            values = generator.normal(0, scale if parameter.ndim > 1 else 0, parameter.shape)
            weights[name] = torch.from_numpy(values).float()
    return weights
