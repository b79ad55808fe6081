"""Tells what a base model is, whatever head it has or will be given."""

from transformers import (
    MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING,
    MODEL_FOR_MASKED_LM_MAPPING,
    MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    PretrainedConfig,
)

from raytrain_app.config.support import DECODER, ENCODER, ENCODER_DECODER, IMAGE_MODEL, VISION_LANGUAGE


def backbone_of(config: PretrainedConfig) -> str:
    """Returns the model as the table in `config/support.py` names it."""
    reads_text = type(config) in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
    if is_built_for(config, "ImageClassification"):
        return IMAGE_MODEL
    if type(config) in MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING and not reads_text:
        return IMAGE_MODEL
    if config.is_encoder_decoder:
        return ENCODER_DECODER
    if has_vision_tower(config):
        return VISION_LANGUAGE
    is_causal = getattr(config, "causal", False)  # XLM may be an encoder or a decoder
    return ENCODER if is_an_encoder(config) and not is_causal else DECODER


def is_built_for(config: PretrainedConfig, task: str) -> bool:
    return any(f"For{task}" in name for name in config.architectures or ())


def is_an_encoder(config: PretrainedConfig) -> bool:
    return type(config) in MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)


def has_vision_tower(config: PretrainedConfig) -> bool:
    """Tells whether this is a language model that can also be shown images."""
    has_parts = {"text_config", "vision_config"} <= set(config.sub_configs) and not config.is_encoder_decoder
    return has_parts and getattr(config, "image_token_id", None) is not None
