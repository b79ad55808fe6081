"""Model kinds: all that differs between kinds of model. `base.py` has their protocol, and `choice.py` applies a job."""

from functools import cache
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from torch import nn
from transformers import PretrainedConfig, PreTrainedModel

if TYPE_CHECKING:
    from raytrain_app.model.kinds.base import ModelKind

# A config is of the first kind that matches it. These are import paths, since the kinds use most of this package.
KINDS = [
    "raytrain_app.model.kinds.classifiers.images:ImageClassifier",
    "raytrain_app.model.kinds.classifiers.text:EncoderClassifier",
    "raytrain_app.model.kinds.classifiers.text:DecoderClassifier",
    "raytrain_app.model.kinds.reward:VisionLanguageRewardModel",
    "raytrain_app.model.kinds.vision_language:VisionLanguage",
    "raytrain_app.model.kinds.reward:EncoderDecoderRewardModel",
    "raytrain_app.model.kinds.reward:DecoderRewardModel",
    "raytrain_app.model.kinds.encoder_decoder:EncoderDecoder",
    "raytrain_app.model.kinds.causal:Causal",
]


def kind_of(config: PretrainedConfig) -> "ModelKind":
    """Returns a config's kind. No other code inspects a config for its kind."""
    return next(kind for kind in map(_kind_at, KINDS) if kind.matches(config))


def input_layer(model: PreTrainedModel) -> Any:
    """Returns the table of token embeddings, or None if the model reads no tokens."""
    return model.get_input_embeddings() if kind_of(model.config).reads_tokens else None


def output_layer(model: PreTrainedModel) -> Any:
    """Returns a language model's head, or the layer that gives the score or the classes."""
    return kind_of(model.config).output_layer(model)


def pooling_heads(model: PreTrainedModel) -> dict[str, nn.Module]:
    """Returns the modules that turn hidden states into a score or classes, by name. A language model has none."""
    return kind_of(model.config).pooling_heads(model)


@cache
def _kind_at(path: str) -> "ModelKind":
    return resolve_name(path)()
