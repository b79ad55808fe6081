"""Encodes chats with images for a vision-language model. Its processor says which tokens stand for each image."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import lru_cache
from itertools import accumulate
from typing import Any

import numpy as np

from raytrain_app.data.chat.messages import IMAGE_MARK, IMAGES, Chat, ChatImage, Message
from raytrain_app.data.examples import IGNORED, Example, Role
from raytrain_app.data.formats.forms import Content
from raytrain_app.data.images import references
from raytrain_app.data.images.encoder import ImageRows, file_and_picture
from raytrain_app.data.images.fetching import content_of
from raytrain_app.data.images.placeholders import TYPED_MARK, with_plain_tokens
from raytrain_app.data.images.processor import ImageProcessor
from raytrain_app.data.images.references import Reference
from raytrain_app.data.rows import BadRow, UnfitJob
from raytrain_app.data.tokenize.decoder import DecoderRows
from raytrain_app.data.tokenize.encoder import Encoded, Lengths
from raytrain_app.errors import counted, first_line
from raytrain_app.run.migrations.rules import drops_images_after_the_last_reply, reads_more_image_rows

_REMEMBERED_IMAGES = 4  # so that the processor runs once for both replies of a pair


class ImageChatRows(ImageRows, DecoderRows):
    image_columns = references.COLUMNS

    def with_images(self, content: Content, columns: Mapping[str, Any]) -> Content:
        listed = references.in_column(columns, self.forms.data.image, self.image_columns) if columns else []
        chat = self._templated(content)
        if not (listed or (isinstance(chat, Chat) and chat.images)):
            plain = self._with_plain_replies(chat) if isinstance(chat, Chat) else chat
            return content if plain == chat else plain
        if not isinstance(chat, Chat):
            raise UnfitJob(
                "the row has an image, which needs a chat and a chat template; give messages, or a prompt and a "
                "completion that are not templated yet. To train on the text alone, set model.vision: none."
            )
        chat = self._with_plain_replies(self._with_marks(chat, len(listed)))
        if self._repeats_the_parts(listed, chat):
            chat = chat.with_messages(list(map(_with_bare_parts, chat.messages)))
        places = chat.images.count(None)
        if places > len(listed) == 0:
            raise BadRow(
                "an image part names no image, and the row has no column of images; give the part a path, as in "
                '{"type": "image", "image": "cat.png"}, or name the column with data.image.'
            )
        if places != len(listed):
            raise BadRow(
                f"the messages have {counted(places, 'place')} for an image, but the row lists "
                f"{counted(len(listed), 'image')}; give each one a part of type image, or {TYPED_MARK} in the text."
            )
        remaining = iter(listed)

        def read(message: Message) -> Message:
            given = [next(remaining) if each is None else references.reference_in(each) for each in message[IMAGES]]
            return message | {IMAGES: [self.image(columns, reference) for reference in given]}

        return chat.with_messages([read(message) if IMAGES in message else message for message in chat.messages])

    def encode_question(self, form: str, content: Content) -> list[int]:
        if isinstance(content, Chat) and len(content.messages) > 1 and content.messages[-1]["role"] == "assistant":
            content = content.until(-1)  # the blank completion of a prompt
        return super().encode_question(form, content)

    def encode_content(self, form: str, content: Content) -> Encoded:
        encoded = super().encode_content(form, content)
        images = content.images if isinstance(content, Chat) else []
        examples = map(self._without_late_images, encoded.examples)
        return replace(encoded, examples=[self._holding(example, images) for example in examples])

    def truncate(self, example: Example, encoded: Encoded, lengths: Lengths) -> Example | None:
        """Cuts only the last reply of a chat with images, and never an image."""
        is_an_earlier_reply = example.role == Role.PLAIN and example.references == []
        is_prompt_cut = example.reply_start >= lengths.max_length or is_an_earlier_reply
        if example.images and (is_prompt_cut or self.processor.token_id in example.input_ids[lengths.max_length :]):
            return None
        return super().truncate(example, encoded, lengths)

    def _without_late_images(self, example: Example) -> Example:
        """Ends an example at its last target if an image follows it, since a prompt takes all the example's images."""
        end = int(np.flatnonzero(example.labels != IGNORED)[-1]) + 1
        has_late_image = self.processor.token_id in example.input_ids[end:]
        if not (has_late_image and drops_images_after_the_last_reply(self.vocabulary.tokenisation)):
            return example
        return replace(example, input_ids=example.input_ids[:end], labels=example.labels[:end])

    def _repeats_the_parts(self, listed: list[Reference], chat: Chat) -> bool:
        """Tells whether the column lists the images that the parts name too."""
        if not all(chat.images) or len(listed) != len(chat.images):
            return False
        if not reads_more_image_rows(self.vocabulary.tokenisation):
            return True
        return listed == list(map(references.reference_in, chat.images))

    def _with_plain_replies(self, chat: Chat) -> Chat:
        """Makes an image token that is typed in a reply ordinary text, since a reply can't hold an image."""
        if not reads_more_image_rows(self.vocabulary.tokenisation):
            return chat
        tokens = sorted({self.processor.placeholder, self._image_token})
        messages = [with_plain_tokens(each, tokens) if each["role"] == "assistant" else each for each in chat.messages]
        return chat.with_messages(messages)

    @property
    def _image_token(self) -> str:
        return self.vocabulary.needed_tokenizer.decode([self.processor.token_id])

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
            text = message["content"].replace(IMAGE_MARK, "").replace(TYPED_MARK, IMAGE_MARK)
            count = text.count(IMAGE_MARK)
            if count and message["role"] != "assistant":
                yield message | {"content": text, IMAGES: [None] * count}
            else:
                yield message

    def image(self, columns: Mapping[str, Any], reference: Reference) -> ChatImage:
        content, name = content_of(columns, reference)
        try:
            content, tokens = _file_and_tokens(self.processor, self.vocabulary.tokenisation, content, name)
        except ValueError as error:
            raise BadRow(f"the model's processor refuses {name} ({first_line(error)}); resize it.") from None
        text = self.vocabulary.needed_tokenizer.decode(tokens, clean_up_tokenization_spaces=False)
        return ChatImage(content, self.processor.placeholder, text, tokens.count(self.processor.token_id))

    def _holding(self, example: Example, images: list[ChatImage]) -> Example:
        """Gives an example the chat's first images, as many as it has tokens for. No image token is a target."""
        is_image = example.input_ids == self.processor.token_id
        totals = list(accumulate((image.tokens for image in images), initial=0))
        if is_image.sum() not in totals:
            token = self._image_token
            raise BadRow(f"the text has {token} where there is no image; give the image, or take that token out.")
        shown = tuple(image.content for image in images[: totals.index(is_image.sum())])
        return replace(example, labels=np.where(is_image, np.int32(IGNORED), example.labels), images=shown)


@lru_cache(_REMEMBERED_IMAGES)
def _file_and_tokens(
    processor: ImageProcessor, tokenisation: int, content: bytes, name: str
) -> tuple[bytes, list[int]]:
    content, picture = file_and_picture(content, name, tokenisation)
    return content, processor.expansion(picture)


def _with_bare_parts(message: Message) -> Message:
    return message | {IMAGES: [None] * len(message[IMAGES])} if IMAGES in message else message
