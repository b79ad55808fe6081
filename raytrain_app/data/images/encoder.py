"""The base of the encoders whose rows have images."""

from collections.abc import Iterator, Sequence

from raytrain_app.data.formats.forms import Forms
from raytrain_app.data.images import fetching
from raytrain_app.data.images.processor import ImageProcessor
from raytrain_app.data.readers import Data
from raytrain_app.data.rows import Row
from raytrain_app.data.tokenize.encoder import RowEncoder


class ImageRows(RowEncoder):
    """Reads the image files that rows name. A subclass sets `image_columns`."""

    @property
    def processor(self) -> ImageProcessor:
        assert self.vocabulary.images
        return self.vocabulary.images

    def with_named_files(self, data: Data, rows: Iterator[Row], forms: Forms) -> Iterator[Row]:
        return fetching.with_images(data, rows, forms, self.image_columns)

    def stamps_of_named_files(self, data: Data, forms: Sequence[Forms]) -> list[str]:
        return [fetching.stamp_of(data, forms, self.image_columns)]
