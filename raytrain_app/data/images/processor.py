"""What the data pipeline needs of a model's image processor."""

from collections.abc import Hashable
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from PIL.Image import Image


class ImageProcessor(Hashable, Protocol):
    @property
    def placeholder(self) -> str:
        """What a vision-language model's chat template writes for an image."""

    @property
    def token_id(self) -> int:
        """The token whose embedding an image's features replace."""

    def expansion(self, image: "Image") -> list[int]:
        """Returns the tokens that take a placeholder's place."""

    def tokens_per_image(self) -> int:
        """Returns how many tokens an image counts as, for a model whose whole input is one image."""

    def description(self) -> object:
        """Returns a JSON value with every setting that affects the tokens."""
