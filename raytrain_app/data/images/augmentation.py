"""Augmentation, as a pure function of the seed, the epoch and the row, so that no layout can change it."""

import math
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from PIL.Image import Image

LEAST_AREA = 0.35  # of the image, in a crop
MOST_STRETCH = 4 / 3  # of a crop's aspect ratio, relative to the image's


def augmented(image: "Image", kinds: Collection[str], draw: Sequence[int]) -> "Image":
    """Returns a Pillow image's random crop or mirror image. Without a `draw`, as in evaluation, it is unchanged."""
    from PIL import ImageOps

    if not (kinds and draw):
        return image
    # NumPy keeps a bit generator's raw stream the same across releases.
    area, stretch, across, down, mirror = np.random.PCG64([*draw, 3]).random_raw(5) / 2.0**64
    if "crop" in kinds:
        area = LEAST_AREA + (1 - LEAST_AREA) * area
        stretch = MOST_STRETCH ** (2 * stretch - 1)
        width = min(image.width, math.ceil(image.width * math.sqrt(area * stretch)))
        height = min(image.height, math.ceil(image.height * math.sqrt(area / stretch)))
        left = round(across * (image.width - width))
        top = round(down * (image.height - height))
        image = image.crop((left, top, left + width, top + height))
    return ImageOps.mirror(image) if "flip" in kinds and mirror < 0.5 else image
