"""Models that read images. `ModelSource` marks their configs, so that whatever builds or feeds one can tell."""

from typing import Any

READING = "raytrain_image_reading"  # the attribute of a config that says how its images are prepared


def sees_images(config: Any) -> bool:
    return hasattr(config, READING)


def has_vision_tower(config: Any) -> bool:
    """Tells whether this is a language model that can also be shown images."""
    has_parts = {"text_config", "vision_config"} <= set(config.sub_configs) and not config.is_encoder_decoder
    return has_parts and getattr(config, "image_token_id", None) is not None
