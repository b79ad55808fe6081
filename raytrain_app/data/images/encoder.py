"""The base of the encoders whose rows have images."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from raytrain_app.data.examples import Example
from raytrain_app.data.formats import meanings
from raytrain_app.data.formats.forms import Forms
from raytrain_app.data.images import fetching
from raytrain_app.data.images.decoding import checked
from raytrain_app.data.images.processor import ImageProcessor
from raytrain_app.data.images.visibility import made_visible, warnings_of
from raytrain_app.data.readers import Data
from raytrain_app.data.rows import Row, find_column, folded
from raytrain_app.data.tokenize.encoder import RowEncoder
from raytrain_app.run.migrations.rules import redraws_invisible_images

if TYPE_CHECKING:
    from PIL.Image import Image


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

    def columns_of_named_files(self, columns: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the row's column of images, also under the name that is read by default."""
        names = [self.forms.image_column] if self.forms.image_column else self.image_columns
        for name in filter(None, (find_column(columns, each) for each in names)):
            if columns[name] is not None:
                return {name if folded(name) in meanings.IMAGES else "images": columns[name], name: columns[name]}
        return {}

    def warnings_of_named_files(self, examples: Sequence[Example]) -> set[str]:
        return warnings_of(examples)


def file_and_picture(content: bytes, name: str, tokenisation: int) -> tuple[bytes, "Image"]:
    """Returns the file that an example holds for this image, and the picture that the model will see."""
    if redraws_invisible_images(tokenisation):
        return made_visible(content, name)
    return content, checked(content, name)
