"""`raytrain chat`: a conversation with a finished run's model, on the terminal."""

import re
import sys
from pathlib import Path
from typing import Any

from raytrain_app.data.chat.messages import GENERATED, IMAGE_MARK, IMAGES, Chat, ChatImage, Message
from raytrain_app.data.chat.omissions import refuse_omitted_tools
from raytrain_app.data.formats.forms import Content, PromptCompletion
from raytrain_app.data.images.chats import ImageChatRows
from raytrain_app.data.rows import BadRow, UnfitJob
from raytrain_app.errors import JobError, printable
from raytrain_app.generation.parsing import Parsed
from raytrain_app.tools.inference.chat.terminal import Streamer, typed_lines
from raytrain_app.tools.inference.chat.with_tools import chat_with_tools
from raytrain_app.tools.inference.local_model import LocalModel

_HELP = "/clear forgets the conversation, /tool TEXT gives a tool's result, and /exit or Ctrl-D ends it."
_IMAGE_HELP = "/image PATH adds an image to your next message."


def chat(model: LocalModel, max_new_tokens: int, tools: list[dict[str, Any]] | None) -> None:
    """Replies to each line of stdin, until it ends or the user types /exit."""
    agent = model.open_agent()
    if agent and tools:
        raise JobError("--tools: this run calls its own objective.tools or environment; leave the file out.")
    if agent:
        chat_with_tools(model, agent, max_new_tokens)
        return
    if tools:
        _refuse_unseen_tools(model, tools)
    has_history = model.encoder.renderer is not None
    print(_HELP if has_history else "The model has no chat template, so each line stands alone.", file=sys.stderr)
    if model.encoder.image_columns:
        print(_IMAGE_HELP, file=sys.stderr)
    history: list[Message] = []
    images: list[ChatImage] = []
    for line in typed_lines():
        if line in ("/exit", "/quit"):
            return
        if line == "/clear":
            history = []
            images = []
            continue
        if line.startswith("/image "):
            images += _read_image(model, line.removeprefix("/image ").strip())
            continue
        try:
            history = _after_reply(model, history, line, images, max_new_tokens, tools)
            images = []
        except BadRow as error:
            print(printable(f"There is no reply: {error} To start again, type /clear."), file=sys.stderr)
        except KeyboardInterrupt:
            if not sys.stdin.isatty():
                raise
            print("\nThat exchange is left out of the conversation.", file=sys.stderr)


def _refuse_unseen_tools(model: LocalModel, tools: list[dict[str, Any]]) -> None:
    renderer = model.encoder.renderer
    if renderer is None:
        raise JobError(
            "--tools: the model has no chat template, so it would never see them; leave them out, or train it with "
            "data.chat_template: chatml."
        )
    try:
        refuse_omitted_tools(renderer.template, tools)
    except UnfitJob as error:
        raise JobError(f"--tools: {error}") from None


def _read_image(model: LocalModel, path: str) -> list[ChatImage]:
    """Returns the image, or nothing after saying what is wrong. A terminal may quote a file that is dropped on it."""
    encoder = model.encoder
    try:
        if not isinstance(encoder, ImageChatRows):
            raise BadRow("this run reads no images; if its model has a vision tower, add model.vision=frozen.")
        return [encoder.image({}, re.sub("^~(?=/)", str(Path.home()), path.strip("'\"")))]
    except BadRow as error:
        print(printable(f"The image is left out: {error}"), file=sys.stderr)
        return []


def _after_reply(
    model: LocalModel,
    history: list[Message],
    line: str,
    images: list[ChatImage],
    max_new_tokens: int,
    tools: list[dict[str, Any]] | None,
) -> list[Message]:
    """Streams the reply to a line, and returns the conversation with both."""
    form, content = model.questions.read_message(line)
    if not isinstance(content, PromptCompletion) or model.encoder.renderer is None:
        _streamed_reply(model, form, content, max_new_tokens)
        return []
    message: Message = {"role": "user", "content": content.prompt}
    if images:
        message |= {"content": IMAGE_MARK * len(images) + content.prompt, IMAGES: images}
    if line.startswith("/tool "):
        message = {"role": "tool", "content": line.removeprefix("/tool ")}
    conversation = Chat([*history, message], tools).with_system(content.system)
    reply = _streamed_reply(model, form, conversation, max_new_tokens)
    return [*history, message, reply.as_turn() | {GENERATED: True}]


def _streamed_reply(model: LocalModel, form: str, content: Content, max_new_tokens: int) -> Parsed:
    streamer = Streamer(model.tokenizer)
    reply = model.reply(form, content, max_new_tokens, streamer.put)
    streamer.end()
    if reply.cut:
        print(reply.cut, file=sys.stderr)
    return reply.parsed
