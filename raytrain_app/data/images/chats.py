"""Encodes chats with images for a vision-language model. Its processor says which tokens stand for each image."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import accumulate
from typing import Any

import numpy as np

from raytrain_app.data.chat.messages import IMAGE_MARK, IMAGES, Chat, ChatImage, Message
from raytrain_app.data.examples import IGNORED, Example
from raytrain_app.data.formats.forms import Content
from raytrain_app.data.images import references
from raytrain_app.data.images.encoder import ImageRows
from raytrain_app.data.images.fetching import content_of
from raytrain_app.data.images.references import Reference
from raytrain_app.data.rows import BadRow, UnfitJob
from raytrain_app.data.tokenize.decoder import DecoderRows
from raytrain_app.data.tokenize.encoder import Encoded, Lengths
from raytrain_app.errors import counted, first_line

_TYPED_MARK = "<image>"  # as LLaVA's and LLaMA-Factory's data has it


class ImageChatRows(ImageRows, DecoderRows):
    image_columns = references.COLUMNS

    def with_images(self, content: Content, columns: Mapping[str, Any]) -> Content:
        listed = references.in_column(columns, self.forms.data.image, self.image_columns) if columns else []
        chat = self._templated(content)
        if not (listed or (isinstance(chat, Chat) and chat.images)):
            return content
        if not isinstance(chat, Chat):
            raise UnfitJob(
                "the row has an image, which needs a chat and a chat template; give messages, or a prompt and a "
                "completion. To train on the text alone, set model.vision: none."
            )
        chat = self._with_marks(chat, len(listed))
        places = chat.images.count(None)
        if places != len(listed):
            raise BadRow(
                f"the messages have {counted(places, 'place')} for an image, but the row lists "
                f"{counted(len(listed), 'image')}; give each one a part of type image, or {_TYPED_MARK} in the text."
            )
        remaining = iter(listed)

        def read(message: Message) -> Message:
            given = [next(remaining) if each is None else references.reference_in(each) for each in message[IMAGES]]
            return message | {IMAGES: [self.image(columns, reference) for reference in given]}

        return chat.with_messages([read(message) if IMAGES in message else message for message in chat.messages])

    def encode_question(self, form: str, content: Content) -> list[int]:
        if isinstance(content, Chat) and content.images and content.messages[-1]["role"] == "assistant":
            content = content.until(-1)  # the blank completion of a prompt
        return super().encode_question(form, content)

    def encode_content(self, form: str, content: Content) -> Encoded:
        encoded = super().encode_content(form, content)
        images = content.images if isinstance(content, Chat) else []
        return replace(encoded, examples=[self._holding(example, images) for example in encoded.examples])

    def truncate(self, example: Example, encoded: Encoded, lengths: Lengths) -> Example | None:
        """Cuts only the last reply of a chat with images, since all of them come before it."""
        is_prompt_cut = example.reply_start >= lengths.max_length or example.references == []
        if example.images and is_prompt_cut:
            return None
        return super().truncate(example, encoded, lengths)

    def _with_marks(self, chat: Chat, listed: int) -> Chat:
        """Marks where the listed images go: where the text says so, or else at the start of the user's first turn."""
        if chat.images or not listed:
            return chat
        messages = list(self._with_typed_marks(chat))
        first = next((at for at, message in enumerate(messages) if message["role"] == "user"), None)
        if first is not None and not any(IMAGES in message for message in messages):
            text = IMAGE_MARK * listed + messages[first]["content"].replace(IMAGE_MARK, "")
            messages[first] = messages[first] | {"content": text, IMAGES: [None] * listed}
        return chat.with_messages(messages)

    def _with_typed_marks(self, chat: Chat) -> Iterator[Message]:
        for message in chat.messages:
            text = message["content"].replace(IMAGE_MARK, "").replace(_TYPED_MARK, IMAGE_MARK)
            count = text.count(IMAGE_MARK)
            if count and message["role"] != "assistant":
                yield message | {"content": text, IMAGES: [None] * count}
            else:
                yield message

    def image(self, columns: Mapping[str, Any], reference: Reference) -> ChatImage:
        content, name = content_of(columns, reference)
        content, picture = self.file_and_picture(content, name)
        try:
            tokens = self.processor.expansion(picture)
        except ValueError as error:
            raise BadRow(f"the model's processor refuses {name} ({first_line(error)}); resize it.") from None
        text = self.vocabulary.needed_tokenizer.decode(tokens, clean_up_tokenization_spaces=False)
        return ChatImage(content, self.processor.placeholder, text, tokens.count(self.processor.token_id))

    def _holding(self, example: Example, images: list[ChatImage]) -> Example:
        """Gives an example the chat's first images, as many as it has tokens for. No image token is a target."""
        is_image = example.input_ids == self.processor.token_id
        totals = list(accumulate((image.tokens for image in images), initial=0))
        if is_image.sum() not in totals:
            token = self.vocabulary.needed_tokenizer.decode([self.processor.token_id])
            raise BadRow(f"the text has {token} where there is no image; give the image, or take that token out.")
        shown = tuple(image.content for image in images[: totals.index(is_image.sum())])
        return replace(example, labels=np.where(is_image, np.int32(IGNORED), example.labels), images=shown)
