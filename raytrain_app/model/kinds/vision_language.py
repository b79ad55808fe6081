"""Vision-language models: a decoder in which the features of images take the place of some tokens' embeddings."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, AutoModelForImageTextToText

from raytrain_app.data.batching.packing import Pack
from raytrain_app.data.examples import ImageFile
from raytrain_app.data.images.chats import ImageChatRows
from raytrain_app.data.images.decoding import decode
from raytrain_app.data.tokenize.encoder import RowEncoder
from raytrain_app.model.images.pixels import Pixels, Tensors
from raytrain_app.model.images.processor import TYPE_IDS, Processor
from raytrain_app.model.kinds.causal import Decoder, DecoderCollator
from raytrain_app.model.packed.attention.spans import Span
from raytrain_app.model.packed.micro_batch import Collator, MicroBatch
from raytrain_app.model.packed.unpacked import UnpackedCollator
from raytrain_app.model.parts import parameters_of_function


def own_image_inputs(config: Any, images: Sequence[ImageFile], input_ids: torch.Tensor) -> Tensors:
    """Returns what the model's own forward pass takes beside these tokens, as its processor would give it."""
    processor = Processor.of(config)
    return processor.chat_inputs(list(map(decode, images))) | processor.type_ids(input_ids, config.image_token_id)


class ImageChatCollator(DecoderCollator):
    def _collate(self, pack: Pack) -> MicroBatch:
        batch = super()._collate(pack)
        if not any(example.images for example in pack):
            return batch
        model_class = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING.get(type(self.config), None)
        if model_class and "token_type_ids" in parameters_of_function(model_class.forward):  # as in Gemma 3
            batch.inputs["spans"].add_full_attention(list(self._image_spans(pack)), self.device)
        return replace(batch, pixels=Pixels.from_one_task(partial(self._image_inputs, pack, self._number_positions)))

    def _image_spans(self, pack: Pack) -> Iterator[Span]:
        """Yields a span for each run of image tokens, all of which see each other."""
        first = 0
        for example in pack:
            is_image = example.input_ids == self.config.image_token_id
            for start, stop in np.flatnonzero(np.diff(is_image, prepend=False, append=False)).reshape(-1, 2).tolist():
                yield Span(range(start, stop), (range(first, first + stop),))
            first += len(is_image)

    def _image_inputs(self, pack: Pack, number_positions: Any) -> Tensors:
        tokens = torch.from_numpy(np.concatenate([example.input_ids for example in pack])).long()[None]
        own = own_image_inputs(self.config, [image for example in pack for image in example.images], tokens)
        inputs = {name: value for name, value in own.items() if name not in TYPE_IDS}
        if number_positions:
            taken = parameters_of_function(number_positions)
            positions, _ = number_positions(tokens, **{name: value for name, value in own.items() if name in taken})
            # The pack was numbered as one sequence, so each example's positions are moved back to start at 0.
            lengths = torch.tensor([len(example.input_ids) for example in pack])
            inputs["position_ids"] = (
                positions - positions[..., (lengths.cumsum(0) - lengths).repeat_interleave(lengths)]
            )
        return inputs

    @cached_property
    def _number_positions(self) -> Any:
        """The method by which a model such as Qwen3-VL gives image tokens a row and a column, if it has one."""
        with torch.device("meta"):
            model = AutoModelForImageTextToText.from_config(
                copy.deepcopy(self.config), trust_remote_code=Processor.of(self.config).trust_remote_code
            )
        return getattr(model.base_model, "get_rope_index", None)


class UnpackedImageChatCollator(UnpackedCollator):
    def _collate(self, pack: Pack) -> MicroBatch:
        batch, (example,) = super()._collate(pack), pack
        if not example.images:
            return batch
        tokens = torch.tensor(example.input_ids).long()[None]
        return replace(
            batch, pixels=Pixels.from_one_task(partial(own_image_inputs, self.config, example.images, tokens))
        )


class VisionLanguage(Decoder):
    rows: type[RowEncoder] = ImageChatRows
    packed_collator: type[Collator] = ImageChatCollator
    unpacked_collator: type[Collator] = UnpackedImageChatCollator
    can_share_prefixes = False  # the same tokens stand for different images
    cannot_split: str | None = "the model puts an image's features into the whole of its example"
    task = "ImageTextToText"
    pipeline_tag: str | None = "image-text-to-text"

    def auto_class(self, config: Any) -> Any:
        return AutoModelForImageTextToText
