"""Translates the `type` of an Axolotl dataset, which says how a row becomes a prompt and a target."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from string import Formatter
from typing import Any

from raytrain_app.data.formats.meanings import CHATS
from raytrain_app.tools.importing import objectives, sources
from raytrain_app.tools.importing.sources import Source, if_filled, ignoring_the_rest, literal, placeholder
from raytrain_app.tools.importing.translation import Translation

_WRITTEN_OUT = re.compile(r"(chatml|llama3)(?:\.(\w+))?")  # types that put a row into one family's turns
# The prompt's column for each of those types, under DPO and KTO alike.
_PROMPTS = {"argilla": "instruction", "icr": "input", "intel": "question", "prompt_pairs": "prompt", "ultra": "prompt"}
_PAIRS = {
    "argilla": ("chosen_response", "rejected_response"),
    "argilla_chat": ("chosen[1].content", "rejected[1].content"),
    "ultra": ("chosen[1].content", "rejected[1].content"),
}
# For the keys of a chat dataset, the values that describe how raytrain reads any chat.
_USUAL_VALUES: dict[str, tuple[object, ...]] = {
    "message_field_role": sources.ROLE_FIELDS,
    "message_property_mappings.role": sources.ROLE_FIELDS,
    "message_field_content": sources.TEXT_FIELDS,
    "message_property_mappings.content": sources.TEXT_FIELDS,
    "field_thinking": ("reasoning_content", "reasoning", "thinking"),
    "template_thinking_key": ("reasoning_content", "reasoning", "thinking"),
    "field_tools": ("tools",),
    "field_system": ("system",),
    "message_field_training": ("train", "training", "weight"),
    "message_field_training_detail": ("train_detail",),
    "roles_to_train": (["assistant"], ["gpt"], ["assistant", "gpt"], ["gpt", "assistant"]),
    "train_on_eos": ("turn",),
    "train_on_eot": ("turn",),
    "split_thinking": (False,),
    "drop_system_message": (False,),
    "trust_remote_code": (False,),
}
_IN_A_CHAT = (
    "a model with a chat template gets the prompt as a user's turn, and there the bare text; without one the text is "
    "the same, but a space that ends the prompt joins the reply's first token"
)
_UNKNOWN_TYPE = "raytrain has no such layout, so the rows' format is detected; see the result with raytrain data"


@dataclass(frozen=True)
class DatasetEntry:
    """One entry of `datasets`. Its methods take the entry's own keys, such as `type`."""

    translation: Translation
    key: str
    values: Mapping[str, Any]
    target: str

    @property
    def writes_chatml(self) -> bool:
        is_preference = sources.row_kind(self.translation) != "replies"
        return is_preference and str(self.get("type")).partition(".")[0] == "chatml"

    def get(self, name: str, default: Any = None) -> Any:
        value = self.values.get(name)
        return default if value is None else value

    def carried(self, *names: str, note: str = "") -> None:
        for name in names:
            self.translation.mark_carried(f"{self.key}.{name}", self.target, note)

    def not_needed(self, name: str, why: str) -> None:
        self.translation.mark_not_needed(f"{self.key}.{name}", why)

    def differs(self, name: str, how: str) -> None:
        self.translation.mark_different(f"{self.key}.{name}", how)

    def unsupported(self, name: str, why: str) -> None:
        self.translation.mark_unsupported(f"{self.key}.{name}", why)


def reading_of(entry: DatasetEntry) -> Source:
    """Returns the settings with which a source reads its rows as the entry's `type` does."""
    _mark_chat_keys(entry)
    is_custom = isinstance(entry.get("type"), dict)
    if sources.row_kind(entry.translation) == "replies":
        return _custom_instruction(entry) if is_custom else _supervised(entry)
    if sources.row_kind(entry.translation) == "prompts":
        return _prompts(entry)
    return _custom_preference(entry) if is_custom else _preference(entry)


def _mark_chat_keys(entry: DatasetEntry) -> None:
    translation = entry.translation
    translation.expand(f"{entry.key}.message_property_mappings")
    for name, usual in _USUAL_VALUES.items():
        if translation.get(f"{entry.key}.{name}") in usual:
            entry.not_needed(name, "rows are read that way by default")
        elif name == "split_thinking":
            entry.differs(name, "only a leading <think> block is taken for reasoning, and no other tags")
        elif name.startswith(("message_", "field_")):
            entry.unsupported(name, sources.OTHER_SPELLING)
        else:
            entry.unsupported(name, "every message is kept, and each reply is a target with its end-of-turn token")
    for key in translation.expand(f"{entry.key}.roles"):
        names = translation.get(key)
        usual = sources.ROLE_NAMES.get(key.rpartition(".")[2], ())
        if isinstance(names, list) and all(name in usual for name in names):
            translation.mark_not_needed(key, "rows are read that way by default")
        else:
            translation.mark_unsupported(key, sources.OTHER_SPELLING)


def _supervised(entry: DatasetEntry) -> Source:
    kind = str(entry.get("type", ""))
    if kind in ("completion", "pretrain"):
        name = "field" if kind == "completion" else "text_column"
        entry.carried("type", name)
        entry.differs("type", "a long document is cut into chunks that overlap by one token, and none of it is lost")
        entry.not_needed("field", "this type reads text_column")
        return ignoring_the_rest({"text": placeholder(entry.get(name, "text"))})
    if kind == "chat_template":
        entry.carried("field_messages")
        entry.carried("type", note="each reply follows the prompt that a server builds, and ends in its stop token")
        images = sources.IMAGE_COLUMNS if entry.translation.get("processor_type") else ()
        return ignoring_the_rest({"messages": entry.get("field_messages", "messages")}, ("system", "tools", *images))
    if kind.partition(":")[0] in ("alpaca", "gpteacher"):
        entry.differs(
            "type",
            "the instruction, a blank line and the input are a user's turn, or without a chat template stand between "
            "### Instruction: and ### Response:; Axolotl's opening sentence and its own headings are left out",
        )
        return ignoring_the_rest({}, ["input"])
    if kind == "input_output":
        entry.carried("type")
        return ignoring_the_rest({})
    entry.unsupported("type", _UNKNOWN_TYPE)
    return {}


def _custom_instruction(entry: DatasetEntry) -> Source:
    """Translates a `type` that names the columns and the formats of a prompt."""
    given = _custom_keys(entry, ("system", "instruction", "input", "output"), ("system_", "", "no_input_"))
    entry.carried("type.system_prompt")
    columns = {name: given.get(f"field_{name}", name) for name in ("system", "instruction", "input", "output")}
    fields = {name: placeholder(column) for name, column in columns.items()}
    system = _template(entry, "system_format", "{system}", {"system": fields["system"]})
    usual_system = ""
    if given.get("system_prompt"):
        usual_system = _template(entry, "system_format", "{system}", {"system": literal(given["system_prompt"])})
    with_input = _template(entry, "format", "{instruction} {input} ", fields)
    without_input = _template(entry, "no_input_format", "{instruction} ", fields)
    prompt = if_filled(columns["system"], system, usual_system) + if_filled(columns["input"], with_input, without_input)
    if usual_system:
        entry.differs("type.system_prompt", "it also opens a row whose system cell is empty")
    return ignoring_the_rest({"prompt": prompt, "completion": fields["output"]})


def _custom_preference(entry: DatasetEntry) -> Source:
    """Translates a `type` that names the columns and the formats of a pair, or of a labelled reply."""
    is_pair = sources.row_kind(entry.translation) == "pairs"
    parts = ("prompt", "chosen", "rejected") if is_pair else ("prompt", "completion")
    given = _custom_keys(entry, ("system", "label", *parts), tuple(f"{part}_" for part in parts))
    system = given.get("field_system", "system")
    source = {}
    for part in parts:
        fields = {part: placeholder(given.get(f"field_{part}", part)), "system": if_filled(system, placeholder(system))}
        source[part] = _template(entry, f"{part}_format", placeholder(part), fields)
    if not is_pair:
        source["label"] = placeholder(given.get("field_label", "label"))
    return ignoring_the_rest(source)


def _custom_keys(entry: DatasetEntry, fields: tuple[str, ...], formats: tuple[str, ...]) -> dict[str, Any]:
    """Marks the keys of a custom `type` that name these fields and formats, and returns those that are set."""
    entry.translation.expand(f"{entry.key}.type", keep=True)
    entry.differs("type", _IN_A_CHAT)
    entry.carried(*(f"type.field_{name}" for name in fields), *(f"type.{prefix}format" for prefix in formats))
    return {name: value for name, value in entry.get("type").items() if value is not None}


def _template(entry: DatasetEntry, name: str, default: str, fields: Mapping[str, str]) -> str:
    """Returns the template for one of a custom type's formats, which are Python's. `fields` has their replacements."""
    given = entry.get("type").get(name)
    try:
        parts = list(Formatter().parse(default if given is None else str(given)))
    except ValueError:
        parts = None
    if parts is None or any(field not in (None, *fields) or spec or cast for _, field, spec, cast in parts):
        entry.unsupported(f"type.{name}", f"it is more than text with {', '.join(map(placeholder, fields))} in it")
        parts = list(Formatter().parse(default))
    return "".join(literal(text) + fields.get(field or "", "") for text, field, _, _ in parts)


def _prompts(entry: DatasetEntry) -> Source:
    """Translates GRPO's rows, of which TRL reads the column `prompt` and the images. Its rewards get every column."""
    kind = str(entry.get("type", "passthrough"))
    if not kind.startswith("passthrough"):
        entry.unsupported("type", "this transform is not run; build its prompt with data.prompt and data.system")
        return {}
    entry.translation.assume({f"{entry.key}.type": kind})
    entry.differs("type", f"a prompt that is a list of messages is the same; for a text, {_IN_A_CHAT}")
    return ignoring_the_rest({}, sources.IMAGE_COLUMNS, CHATS)


def _preference(entry: DatasetEntry) -> Source:
    kind = str(entry.get("type", "passthrough"))
    objective = objectives.kind_of(entry.translation)
    written_out = _WRITTEN_OUT.fullmatch(kind)
    if written_out and objective in ("dpo", "simpo", "kto"):
        return _written_out(entry, written_out[2] or "default", is_pair=objective != "kto")
    if kind == "bradley_terry.chat_template":
        entry.carried("type")
        return ignoring_the_rest({"prompt": "{input}", "chosen": "{chosen}", "rejected": "{rejected}"}, ["system"])
    if kind == "chat_template.argilla" and objective == "orpo":
        entry.differs("type", "the prompt is what the two chats share, and there the prompt column if there is one")
        return ignoring_the_rest({}, ["system"], ["prompt"])
    if kind in ("chat_template", "chat_template.default", "chat_template.argilla_chat") and objective != "kto":
        entry.carried("type", "field_messages", "field_chosen", "field_rejected")
        source = {"messages": entry.get("field_messages")} if entry.get("field_messages") else {}
        if entry.get("field_chosen") or entry.get("field_rejected"):
            source |= {part: placeholder(entry.get(f"field_{part}", part)) for part in ("chosen", "rejected")}
        return ignoring_the_rest(source)
    if kind.startswith("passthrough"):
        entry.translation.assume({f"{entry.key}.type": kind})
        entry.differs("type", _IN_A_CHAT)
        return ignoring_the_rest({})
    entry.unsupported("type", _UNKNOWN_TYPE)
    return {}


def _written_out(entry: DatasetEntry, name: str, is_pair: bool) -> Source:
    """Translates a type such as `chatml.intel`, whose last part names its columns."""
    if not entry.writes_chatml:
        entry.differs("type", f"Llama 3's turns are not written out; {sources.OWN_TEMPLATE}")
    if name == "default" and is_pair:
        entry.differs("type", "of several prompt columns, instruction comes before question and input")
        return ignoring_the_rest({}, ["system", "input"])
    if name == "argilla_chat" and not is_pair:
        return ignoring_the_rest({"messages": "completion"}, unread=["prompt"])
    if name not in (*_PROMPTS, *_PAIRS):
        entry.unsupported("type", _UNKNOWN_TYPE)
        return {}
    source = {"prompt": placeholder(_PROMPTS.get(name, "chosen[0].content"))}
    if is_pair:
        chosen, rejected = _PAIRS.get(name, ("chosen", "rejected"))
        source |= {"chosen": placeholder(chosen), "rejected": placeholder(rejected)}
    else:
        source["completion"] = "{completion}"
    return ignoring_the_rest(source, [] if name == "argilla_chat" else ["system"])
