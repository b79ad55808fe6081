"""Builds a `transformers` model from its config alone, without loading weights."""

from typing import Any

import torch
from accelerate import init_empty_weights
from transformers import PretrainedConfig, PreTrainedModel

from raytrain_app.model.compat import keep_kernels_off_the_cpu
from raytrain_app.model.kinds import kind_of


def auto_class(config: PretrainedConfig) -> Any:
    """Returns the `AutoModelFor...` class that builds this config."""
    return kind_of(config).auto_class(config)


def random_model(
    config: PretrainedConfig, trust_remote_code: bool, attention: str | None = None, dtype: torch.dtype = torch.float32
) -> PreTrainedModel:
    model = auto_class(config).from_config(
        config, dtype=dtype, attn_implementation=attention, trust_remote_code=trust_remote_code
    )
    keep_kernels_off_the_cpu(model)
    return model


def meta_model(
    config: PretrainedConfig, trust_remote_code: bool, dtype: torch.dtype = torch.float32
) -> PreTrainedModel:
    """Builds the model and its buffers on the meta device, so no parameter is allocated even for a moment."""
    with torch.device("meta"):
        return random_model(config, trust_remote_code, dtype=dtype)


def empty_model(config: PretrainedConfig, trust_remote_code: bool) -> PreTrainedModel:
    """Builds the model with meta parameters and real buffers, since checkpoints leave computed buffers out."""
    with init_empty_weights(include_buffers=False):
        model = random_model(config, trust_remote_code)
    model.tie_weights()  # moving a parameter to the meta device made a new one for each of its names
    return model
