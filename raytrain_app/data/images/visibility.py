"""Redraws an image that would reach the model black or blank, such as a 12-bit scan or white ink on nothing.

The driver does it once, and the token cache holds the redrawn file. A worker decodes that file like any other.
"""

import io
import warnings
from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from raytrain_app.data.examples import Example
from raytrain_app.data.images.decoding import checked
from raytrain_app.data.rows import BadRow

if TYPE_CHECKING:
    from PIL.Image import Image as PillowImage

_FULL_SCALES = {"I": (1 << 8, 1 << 16), "F": (1, 1 << 8, 1 << 16)}  # the value of white, by Pillow's mode
_LEAST_SHARE_OF_SCALE = 0.25  # a picture that spans no more, as 14 bits do of 16, is stretched
_FAINT = 16  # of 255
_NEARLY_WHITE = 224
_MOST_WHITE_INK = 0.9  # of what is opaque

_RESCALED = "an image of more than 8 bits, scaled to 8 so that it can be seen; do the same when you serve the model"
_ON_BLACK = "an image that is white on transparent, put on black so that it can be seen; do the same when you serve"


class RedrawnFile(bytes):
    """A PNG file that stands in for one of a row's images. A server's processor would not make this change."""

    warning: str


def made_visible(content: bytes, name: str) -> tuple[bytes, "PillowImage"]:
    """Returns the file to train on, and its picture. Raises `BadRow` if there is nothing to see."""
    from PIL import Image, ImageOps

    picture = checked(content, name)
    with warnings.catch_warnings(action="ignore"):
        original = Image.open(io.BytesIO(content))  # whose format `checked` has accepted
        if original.mode[0] in _FULL_SCALES:
            return _rescaled(ImageOps.exif_transpose(original), name)
        if any(";16B" in str(tile.args) or ";16L" in str(tile.args) for tile in original.tile):
            _refuse_dark_colour(picture, name)
        if original.has_transparency_data:
            on_black = _on_black_if_white(ImageOps.exif_transpose(original).convert("RGBA"), name)
            if on_black:
                return _redrawn(on_black, _ON_BLACK)
    return content, picture


def warnings_of(examples: Iterable[Example]) -> set[str]:
    """Returns what was done to the images of these examples."""
    return {image.warning for example in examples for image in example.images if isinstance(image, RedrawnFile)}


def _rescaled(image: "PillowImage", name: str) -> tuple[bytes, "PillowImage"]:
    """Maps grey values of any range to 8 bits. A value that is not a number is black."""
    from PIL import Image

    values = np.array(image, np.float32)
    is_number = np.isfinite(values)
    if not is_number.any():
        raise BadRow(f"{name} has no pixel that is a number; save it again, as an 8-bit PNG.")
    black, white = _black_and_white(values[is_number], _FULL_SCALES[image.mode[0]])
    values[~is_number] = black
    greys = ((values - black) * (256 / (white - black))).clip(0, 255).astype(np.uint8)
    is_as_served = np.array_equal(greys, np.asarray(image.convert("L")))
    return _redrawn(Image.fromarray(greys), "" if is_as_served else _RESCALED)


def _black_and_white(values: NDArray[np.float32], full_scales: tuple[int, ...]) -> tuple[float, float]:
    """Returns the ends of the smallest usual scale that holds the values, or their own if they use little of it."""
    least = float(values.min())
    most = float(values.max())
    white = next((scale for scale in full_scales if least >= 0 and most <= scale), None)
    if least == most:
        return 0, white or full_scales[-1]
    if white and most - least > white * _LEAST_SHARE_OF_SCALE:
        return 0, white
    return least, most


def _refuse_dark_colour(picture: "PillowImage", name: str) -> None:
    """Pillow keeps only the upper 8 bits of a 16-bit colour, so what the lower ones hold can't be brought back."""
    if np.asarray(picture).max() < _FAINT:
        raise BadRow(
            f"{name} has 16-bit colours that use 12 bits at most, so it would be read as black; "
            "stretch its levels, and save it with 8 bits."
        )


def _on_black_if_white(image: "PillowImage", name: str) -> "PillowImage | None":
    """Returns the RGBA image on black if nearly all of it would vanish on white."""
    from PIL import Image

    pixels = np.asarray(image)
    opacity = pixels[..., 3]
    if opacity.max() < _FAINT:
        raise BadRow(f"{name} is transparent all over, so it would be blank; save it without its alpha channel.")
    if opacity.min() > _NEARLY_WHITE:
        return None
    is_white = (pixels[..., :3] >= _NEARLY_WHITE).all(axis=-1)
    if opacity[is_white].sum() < _MOST_WHITE_INK * opacity.sum():
        return None
    return Image.alpha_composite(Image.new("RGBA", image.size, "black"), image).convert("RGB")


def _redrawn(picture: "PillowImage", warning: str) -> tuple[bytes, "PillowImage"]:
    file = io.BytesIO()
    picture.save(file, "PNG", compress_level=1)
    if not warning:
        return file.getvalue(), picture.convert("RGB")
    redrawn = RedrawnFile(file.getvalue())
    redrawn.warning = warning
    return redrawn, picture.convert("RGB")
