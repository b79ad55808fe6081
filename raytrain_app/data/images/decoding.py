"""Decodes an image file as the upright RGB picture that a viewer shows."""

import io
import warnings
from importlib.util import find_spec
from typing import TYPE_CHECKING

import numpy as np

from raytrain_app.data.examples import ImageFile
from raytrain_app.data.rows import BadRow
from raytrain_app.errors import JobError, first_line

if TYPE_CHECKING:
    from PIL.Image import Image as PillowImage

MAX_PIXELS = 64_000_000
MAX_ASPECT_RATIO = 200  # resizing a thinner image by its shorter side would take gigabytes
SUFFIXES = (".png", ".jpg", ".jpeg", ".jfif", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif", ".ppm", ".pgm", ".pbm")

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")  # some of Pillow's others start programs
_TOO_LARGE = f"an image may have {MAX_PIXELS:,} pixels at most; scale it down."


def require_pillow() -> None:
    if not find_spec("PIL"):
        raise JobError("Reading images needs Pillow; run pip install '.[images]' from raytrain's source.")


def decode(content: ImageFile, name: str = "the image") -> "PillowImage":
    """Returns a Pillow image, with white behind whatever is transparent. Raises `BadRow` for a file that is unfit."""
    from PIL import Image, ImageOps

    try:
        image = Image.open(io.BytesIO(content), formats=_FORMATS)
        width, height = image.size
        if width * height > MAX_PIXELS:
            raise BadRow(f"{name} is {width:,} x {height:,}, and {_TOO_LARGE}")
        if max(width, height) > MAX_ASPECT_RATIO * min(width, height):
            raise BadRow(
                f"{name} is {width:,} x {height:,}; crop it to at most {MAX_ASPECT_RATIO} times as long as wide."
            )
        return _as_rgb(ImageOps.exif_transpose(image))
    except BadRow:
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise BadRow(f"{name} is too large, as {_TOO_LARGE}") from None
    except Image.UnidentifiedImageError:
        raise BadRow(f"{name} is not an image that can be read; save it as PNG, JPEG or WebP.") from None
    except Exception as error:  # each of Pillow's decoders has errors of its own
        raise BadRow(f"{name} is damaged ({first_line(error)}); copy or save it again.") from None


def checked(content: ImageFile, name: str) -> "PillowImage":
    """Decodes an image for the first time. Pillow's warnings are dropped, since they name no row."""
    with warnings.catch_warnings(action="ignore"):
        return decode(content, name)


def _as_rgb(image: "PillowImage") -> "PillowImage":
    from PIL import Image

    if image.mode.startswith("I"):  # Pillow would clip 16-bit grey at 255
        image = Image.fromarray((np.asarray(image).clip(0, 0xFFFF) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
