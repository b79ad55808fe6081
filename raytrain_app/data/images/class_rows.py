"""Encodes rows for an image classifier: one image, and its label."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from raytrain_app.data.formats.forms import column_names
from raytrain_app.data.formats.templates import MissingColumn
from raytrain_app.data.images import references
from raytrain_app.data.images.encoder import ImageRows, file_and_picture
from raytrain_app.data.images.fetching import content_of
from raytrain_app.data.rows import BadRow, Cells
from raytrain_app.data.tokenize.class_rows import ClassExample, ClassRows
from raytrain_app.data.tokenize.encoder import Encoded
from raytrain_app.errors import counted


class ImageClassExample(ClassExample):
    """An image with its class. Its tokens are zeros, which only count its size."""

    def marked_tokens(self) -> list[tuple[int, bool]]:
        return []


class ImageClassRows(ImageRows, ClassRows):
    example_class = ImageClassExample
    length_keys: ClassVar[tuple[str, ...]] = ()
    image_columns = references.CLASSIFIER_COLUMNS

    def encode_input(self, columns: Mapping[str, Any]) -> Encoded:
        found = references.in_column(columns, self.forms.data.image, self.image_columns)
        if not found and Cells(columns).names.isdisjoint(self.image_columns) and not self.forms.data.image:
            raise MissingColumn(f"the columns ({column_names(Cells(columns))}) have no image; set data.image.")
        if len(found) != 1:
            raise BadRow(f"the row has {counted(len(found), 'image')}; give exactly one.")
        content, name = content_of(columns, found[0])
        content, _ = file_and_picture(content, name, self.vocabulary.tokenisation)
        tokens = np.zeros(self.processor.tokens_per_image(), np.int32)
        return Encoded([replace(ImageClassExample.of(tokens), images=(content,))], form="image")
