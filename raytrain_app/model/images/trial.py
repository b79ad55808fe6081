"""Made-up images, for trying a model before any data is read."""

import io
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
from transformers import PretrainedConfig

from raytrain_app.data.examples import IGNORED, Example
from raytrain_app.data.images.decoding import decode
from raytrain_app.model.images.processor import Processor

if TYPE_CHECKING:
    from PIL.Image import Image as PillowImage


def noise_image(width: int, height: int, seed: int = 0) -> "PillowImage":
    from PIL import Image

    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def noise_png(width: int, height: int, seed: int = 0) -> bytes:
    file = io.BytesIO()
    noise_image(width, height, seed).save(file, "PNG")
    return file.getvalue()


def with_an_image(config: PretrainedConfig, example: Example, content: bytes) -> Example:
    """Puts an image after the example's first token. Whatever the processor adds around it becomes that token too."""
    processor = Processor.of(config)
    tokens = example.input_ids
    is_image = np.array(processor.expansion(decode(content))) == processor.token_id
    tokens = np.insert(tokens, 1, np.where(is_image, config.image_token_id, tokens[0]))
    labels = np.insert(example.labels, 1, [IGNORED] * len(is_image))
    return replace(example, input_ids=tokens, labels=labels, images=(content,), reply_start=1 + len(is_image))
