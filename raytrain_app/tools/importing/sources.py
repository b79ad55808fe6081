"""What the two trainers' datasets share: writing templates, and leaving out the columns that they don't read."""

import re
from collections.abc import Iterable
from typing import Any

from raytrain_app.config.schema.objective import settings_class
from raytrain_app.tools.importing import objectives
from raytrain_app.tools.importing.translation import Translation

Source = dict[str, Any]

SYSTEM_COLUMNS = ("system", "system_prompt")
IMAGE_COLUMNS = ("images", "image")
# raytrain reads these columns wherever it finds them, or stops. The other trainers read only those that they are told.
_OPTIONAL_COLUMNS = (*SYSTEM_COLUMNS, "input", "context", "history", "tools", "reasoning", *IMAGE_COLUMNS)

# The spellings of a message that raytrain reads.
ROLE_FIELDS = ("role", "from")
TEXT_FIELDS = ("content", "value")
ROLE_NAMES = {
    "system": ("system",),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "chatgpt", "bot", "model"),
    "tool": ("tool", "observation", "function", "function_response", "tool_response", "ipython"),
    "call": ("function_call", "tool_call"),
}
OTHER_SPELLING = "messages are read only in the usual spellings; rename this in the rows"
CHATML = (
    "data.chat_template is raytrain's chatml, which begins with BOS if the tokenizer adds one, ends turns with EOS if "
    "it lacks <|im_end|>, and writes tools and reasoning in its own way"
)
OWN_TEMPLATE = (
    "the tokenizer's own chat template is used, whose system prompt, tools and reasoning may read otherwise; "
    "if the model has none, set data.chat_template"
)


def row_kind(translation: Translation) -> str:
    """Returns the kind of rows that the job's objective takes: replies, pairs, unpaired_preferences or prompts."""
    return settings_class(objectives.kind_of(translation)).rows


def placeholder(column: object) -> str:
    """Returns the template that stands for a column's value, such as `{question}`."""
    return f"{{{column}}}"


def literal(text: object) -> str:
    """Returns the template that gives this very text."""
    return str(text).replace("{", "{{").replace("}", "}}")


def if_filled(column: object, template: str, otherwise: str = "") -> str:
    """Returns a template that depends on whether a row has something in the column."""
    if template == otherwise:
        return template
    second = f"{{else}}{otherwise}" if otherwise else ""
    return f"{{if {column}}}{template}{second}{{end if}}"


def ignoring_the_rest(source: Source, read: Iterable[str] = (), unread: Iterable[str] = ()) -> Source:
    """Returns the source, told to ignore the optional columns and `unread`, but for those it names and `read`."""
    used = {*read, *(str(source.get(key)).lower() for key in ("messages", "image"))}
    for key in ("prompt", "completion", "text", "chosen", "rejected", "label"):
        used.update(re.findall(r"\{(?:if )?(\w+)[.\[}]", source.get(key, "").lower()))
    return source | {"ignore": [name for name in (*_OPTIONAL_COLUMNS, *unread) if name not in used]}


def share_ignored_columns(translation: Translation) -> None:
    """Moves the sources' `ignore` lists into the `data` section, if they are all alike."""
    settings = translation.settings
    listed = [*settings.get("data.train", ()), *settings.get("data.eval", ())]
    if listed and all("ignore" in source and source["ignore"] == listed[0]["ignore"] for source in listed):
        settings["data.ignore"] = listed[0]["ignore"]
        for source in listed:
            del source["ignore"]


def local_split(source: Source) -> Source:
    """Returns a local file's source without the name `train`, which `datasets` gives to any such file's rows."""
    split = str(source.get("split", "")).removeprefix("train")
    others = {key: value for key, value in source.items() if key != "split"}
    return others | {"split": split} if split else others


def carry_eval_fraction(translation: Translation, key: str) -> None:
    """Translates the size of the held-out set, which is a fraction or a number of rows."""
    size = translation.number(key)
    if translation.is_zero(key):
        translation.mark_not_needed(key, "no rows are held out")
    elif size >= 1:
        translation.mark_unsupported(key, "it counts rows, and none are held out; set data.eval_fraction to a fraction")
    else:
        translation.carry(key, "data.eval_fraction", note="other rows are drawn")
