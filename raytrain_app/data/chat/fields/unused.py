"""The fields of a chat that do not reach its examples, and which of them a job may not silently lose."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from raytrain_app.data.chat.messages import REASONING_KEYS, other_fields
from raytrain_app.data.rows import UnfitJob, folded

_OTHER_TEMPLATE = "set data.chat_template to one that does"
_DEFINITIONS = "holds tool definitions that the chat template does not show; move them to the row's tools column"
_CALLS = "holds tool calls that the chat template does not show; move them to the message's tool_calls"
_RESULTS = "holds tool results that the chat template does not show; move them to messages with the role tool"
_THOUGHTS = "holds reasoning that would not be trained on; give each reply its reasoning once, as reasoning_content"
_IMAGE = "holds an image that would not be read; give it as a content part of type image, in a user's message"
_SIZE = "sets one image's size, and all images are resized alike; set the limit in model.processor"
MEDIA = "holds video, audio or a file, and raytrain reads only text and images; take it out of the data"
MEDIA_TYPES = ("video", "video_url", "input_video", "audio", "audio_url", "input_audio", "file", "input_file")

# These names mean something to a chat template, a server or another trainer. Any other field is metadata.
_OBJECTIONS = {
    **dict.fromkeys(("tools", "functions"), _DEFINITIONS),
    **dict.fromkeys(("tool_calls", "tool_call", "toolcalls", "function_calls", "function_call"), _CALLS),
    **dict.fromkeys(("tool_responses", "tool_results"), _RESULTS),
    **dict.fromkeys((*REASONING_KEYS, "thought", "thoughts", "tool_plan"), _THOUGHTS),
    **dict.fromkeys(("image", "images", "image_url"), _IMAGE),
    **dict.fromkeys(("min_pixels", "max_pixels", "resized_height", "resized_width"), _SIZE),
    **dict.fromkeys((*MEDIA_TYPES, "videos", "audios"), MEDIA),
    **dict.fromkeys(("documents", "content_blocks"), f"holds text that the template does not show; {_OTHER_TEMPLATE}"),
    "refusal": "holds a refusal beside the reply's content; keep only the one that the model should say",
}
# APIs return these beside the reasoning's text. They matter only in a message that lacks the text.
REASONING_RECORDS = {"reasoning_details": _THOUGHTS, "thinking_blocks": _THOUGHTS}


class Unused(NamedTuple):
    name: str  # such as message.name, part.cache_control or call.id
    objection: str = ""  # why the row is refused, and the fix; metadata has none


def unused(holder: str, key: str) -> Unused:
    """Describes a field of a message, a part, a call or `chat_template_kwargs` that nothing reads."""
    return Unused(f"{holder}.{key[:60]}", _OBJECTIONS.get(key, ""))


def leftovers(holder: str, fields: Mapping[str, Any], used: Collection[str]) -> Iterator[Unused]:
    """Yields the fields that hold something, other than those in `used`."""
    for key in other_fields(fields, used):
        yield unused(holder, str(key))


def refuse_objections(fields: Iterable[Unused], ignored: Collection[str]) -> None:
    """Raises for a field that could change what is learned, unless `data.ignore` lists it."""
    for name, objection in sorted(fields):
        if objection and folded(name) not in map(folded, ignored):
            raise UnfitJob(f"{name} {objection}. To train without it, set data.ignore: [{name}].")
