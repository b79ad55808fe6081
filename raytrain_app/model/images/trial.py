"""Made-up images, for trying a model before any data is read."""

import io
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from raytrain_app.data.examples import IGNORED, Example
from raytrain_app.data.images.decoding import decode
from raytrain_app.errors import JobError, first_line
from raytrain_app.model.images.processor import Processor
from raytrain_app.model.kinds.towers import tower_parameters
from raytrain_app.model.kinds.vision_language import own_image_inputs
from raytrain_app.model.verify.narrowing import VOCABULARY


def noise_png(width: int, height: int, seed: int = 0) -> bytes:
    from PIL import Image

    file = io.BytesIO()
    Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)).save(file, "PNG")
    return file.getvalue()


def with_an_image(config: Any, example: Example, content: bytes) -> Example:
    """Puts an image after the example's first token. Whatever the processor adds around it becomes that token too."""
    processor, tokens = Processor.of(config), example.input_ids
    is_image = np.array(processor.expansion(decode(content))) == processor.token_id
    tokens = np.insert(tokens, 1, np.where(is_image, config.image_token_id, tokens[0]))
    return replace(
        example, input_ids=tokens, labels=np.insert(example.labels, 1, [IGNORED] * len(is_image)), images=(content,)
    )


def with_trial_images(narrow_model: Any, config: Any, examples: list[Example]) -> list[Example]:
    """Readies the probe's narrow copy of a vision-language model for images, and gives its later examples one each."""
    narrow = narrow_model.config
    narrow.image_token_id = VOCABULARY - 1
    for parameter in tower_parameters(narrow_model):
        parameter.requires_grad = False
    first, *later = examples
    later = [with_an_image(narrow, example, noise_png(224, 56 + 28 * at, at)) for at, example in enumerate(later)]
    tokens = torch.tensor(later[0].input_ids).long()[None]
    try:
        with torch.no_grad():
            narrow_model(input_ids=tokens, **own_image_inputs(narrow, later[0].images, tokens), use_cache=False)
    except ValueError as error:
        if Processor.of(config).changes == "{}":
            raise
        raise JobError(
            f"model.processor: the model refuses what the processor then makes ({first_line(error)}); "
            "change the image's size and its number of tokens together."
        ) from None
    return [first, *later]
