"""The one table of what a column's name means, to raytrain and to TRL, Axolotl, LLaMA-Factory and ms-swift.

Every objective looks its columns up here, and accounting asks here whether an unread column matters.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

CHATS = ("messages", "conversations", "conversation")
PROMPTS = ("prompt", *CHATS, "instruction", "query", "question", "input")  # of a pair, in order of precedence
INPUTS = ("input", "context")  # these follow an instruction
SYSTEMS = ("system", "system_prompt")
TOOLS = ("tools", "functions")
PAIRS = (
    ("chosen", "rejected"),
    ("preferred_output", "non_preferred_output"),
    ("chosen_ids", "rejected_ids"),
    ("chosen_messages", "rejected_messages"),
    ("chosen_response", "rejected_response"),
    ("response", "rejected_response"),
)
REJECTED_AFTER_CHAT = ("rejected_response", "rejected_messages")  # ms-swift's chosen reply ends the row's messages
GOOD_OR_BAD = ("label", "kto_tag")
IMAGES = ("images", "image")
CLASSIFIED_IMAGES = ("image", "img", "image_path", "file_name", "images")
CLASSIFIED_TEXTS = (  # a text or a pair, in order of precedence
    ("text", "text_pair"),
    ("text",),
    ("sentence1", "sentence2"),
    ("sentence_a", "sentence_b"),
    ("premise", "hypothesis"),
    ("question1", "question2"),
    ("question", "sentence"),
    ("question", "passage"),
    ("query", "passage"),
    ("text1", "text2"),
    ("text_a", "text_b"),
    ("sentence",),
)
CLASS_LABELS = ("label", "labels")
MASKS = ("attention_mask", "completion_mask", "assistant_masks")
OPTIONAL_COLUMNS = ("labels", "history", *TOOLS, *SYSTEMS, *INPUTS, *MASKS)  # of the forms that are detected

_REPLY_KEYS = ("completion", "text", "messages", "chosen", "rejected")


@dataclass(frozen=True)
class Meaning:
    """What the columns with these names hold. In the advice, COLUMN stands for the column's name."""

    names: tuple[str, ...]
    holds: str
    advice: str | None = None  # how to have it read, if a key can
    classifier_advice: str | None = None
    chat_advice: str = "move it into the row's messages"  # in place of advice about templates
    chosen_by: tuple[str, ...] = ()  # a job that sets one of these `data` keys has chosen another column on purpose
    is_wording: bool = False  # it adds nothing to tokens, or to a row that has the same words in another column
    is_neutral: Callable[[Any], bool] = lambda value: False  # whether reading the value would change nothing


def _is_all(number: int) -> Callable[[Any], bool]:
    return lambda value: all(item == number for item in (value if isinstance(value, list) else [value]))


def _counts_from_zero(value: Any) -> bool:
    return isinstance(value, list) and value == list(range(len(value)))


_IN_THE_PROMPT = "put {COLUMN} in the template data.prompt"
_IN_THE_TEXT = "put {COLUMN} in the template data.text or data.text_pair"

CHAT = Meaning(
    CHATS,
    "a chat",
    "set data.messages: COLUMN",
    chosen_by=("messages", "text"),
    is_wording=True,
)
PROMPT = Meaning(
    ("prompt", "instruction", "query", "question", "problem"),
    "a prompt",
    _IN_THE_PROMPT,
    _IN_THE_TEXT,
    chosen_by=("text",),
    is_wording=True,
)
TEXT = Meaning(("text",), "a text", _IN_THE_PROMPT, _IN_THE_TEXT, is_wording=True)
CONTEXT = Meaning(
    (*INPUTS, "contexts", "passage", "passages", "paragraph", "article", "document", "documents", "choices", "options"),
    "what the prompt refers to",
    _IN_THE_PROMPT,
    _IN_THE_TEXT,
    is_wording=True,
)
HALF_OF_A_PAIR = Meaning(
    tuple(
        sorted({name for names in CLASSIFIED_TEXTS for name in names} - {*PROMPT.names, *TEXT.names, *CONTEXT.names})
    ),
    "one text of a pair",
    _IN_THE_PROMPT,
    _IN_THE_TEXT,
    is_wording=True,
)
REPLY = Meaning(
    ("completion", "completions", "output", "response", "answer", "answers", "solution", "target", "targets"),
    "a reply",
    "put {COLUMN} in the template data.completion, or in data.chosen for a pair",
    "put {COLUMN} in the template data.label or data.text_pair",
    "move it into the row's messages, or choose those on purpose with data.messages",
    chosen_by=(*_REPLY_KEYS, "label"),
    is_wording=True,
)
SIDE_OF_A_PAIR = Meaning(
    tuple(dict.fromkeys(name for pair in PAIRS for name in pair if name not in REPLY.names)),
    "one reply of a preference pair",
    "set objective to one for pairs, such as dpo, or name the column in data.chosen or data.rejected",
    chosen_by=_REPLY_KEYS,
)
LABEL = Meaning(
    (*GOOD_OR_BAD, "labels"),
    "a label",
    "set objective to classify for a class or to kto for a good or bad reply, or put {COLUMN} in data.completion",
    "put {COLUMN} in the template data.label",
    "make it true for a good reply and false for a bad one",
    chosen_by=("label",),
)
SYSTEM = Meaning(SYSTEMS, "a system prompt", "move it into the row's prompt or messages", _IN_THE_TEXT, is_wording=True)
REASONING = Meaning(
    ("reasoning", "reasoning_content", "thinking", "reflection", "cot", "complex_cot", "chain_of_thought"),
    "the reply's reasoning",
    'begin the template data.completion with "<think>\\n{COLUMN}\\n</think>\\n\\n", or move it into the '
    "reply's message as reasoning_content",
    _IN_THE_TEXT,
    "move it into the reply's message as reasoning_content",
    is_wording=True,
)
IMAGE = Meaning(
    IMAGES,
    "an image",
    "give a vision-language model and set data.image: COLUMN",
    "give an image model and set data.image: COLUMN",
)

MEANINGS = (
    CHAT,
    PROMPT,
    TEXT,
    CONTEXT,
    HALF_OF_A_PAIR,
    REPLY,
    SIDE_OF_A_PAIR,
    LABEL,
    IMAGE,
    SYSTEM,
    Meaning(("history",), "earlier turns", "move them into the row's messages, or " + _IN_THE_PROMPT, _IN_THE_TEXT),
    Meaning(TOOLS, "tools", "write them as a JSON list beside a chat or a prompt, or " + _IN_THE_PROMPT, _IN_THE_TEXT),
    REASONING,
    Meaning(("chat_template_kwargs",), "arguments for a chat template", "set data.chat_template"),
    Meaning(("segments",), "the segments of a text", "remove the templates and the other columns", is_wording=True),
    Meaning(("input_ids", "prompt_ids", "completion_ids"), "token ids", chosen_by=(*_REPLY_KEYS, "prompt")),
    Meaning(MASKS, "a mask", chosen_by=(*_REPLY_KEYS, "prompt"), is_neutral=_is_all(1)),
    Meaning(("token_type_ids",), "token types", chosen_by=(*_REPLY_KEYS, "prompt"), is_neutral=_is_all(0)),
    Meaning(("position_ids",), "the positions of packed examples", "unpack the rows", is_neutral=_counts_from_zero),
    Meaning(
        ("seq_lengths",),
        "the lengths of packed examples",
        "unpack the rows",
        is_neutral=lambda lengths: isinstance(lengths, list) and len(lengths) == 1,
    ),
    Meaning(("loss_scale", "loss_weight", "sample_weight"), "a weight in the loss", is_neutral=_is_all(1)),
    Meaning(("margin",), "the margin of a pair", is_neutral=_is_all(0)),
    Meaning(("ref_chosen_logps", "ref_rejected_logps", "ref_logps", "reference_logps"), "a reference's values"),
    Meaning(("teacher_prompt",), "a prompt for the teacher alone"),
    Meaning(("positive_messages", "negative_messages"), "examples for an embedding model"),
    Meaning(("objects",), "the objects to find in an image", "write them into the messages"),
    Meaning(("rejected_images",), "the images of the rejected reply alone"),
    Meaning(("pixel_values",), "a processed image", "give the image's file in a column named images"),
)
VIDEO_OR_SOUND = Meaning(("videos", "video", "audios", "audio"), "a video or a sound, which raytrain can't train on")

_BY_NAME = {name: meaning for meaning in (*MEANINGS, VIDEO_OR_SOUND) for name in meaning.names}


def meaning_of(name: str) -> Meaning | None:
    """Returns the meaning of a column's name, which is in lower case."""
    return _BY_NAME.get(name)
