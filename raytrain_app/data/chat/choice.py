"""Chooses a job's chat template, as a single Jinja text for both training and the export."""

import json
import re
from importlib import resources
from typing import TYPE_CHECKING, Any

from raytrain_app.config.schema.data import DataSection
from raytrain_app.data.chat.serving import without_default_system
from raytrain_app.errors import JobError, first_line
from raytrain_app.storage.location import Location
from raytrain_app.storage.text import decode

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

BUILT_IN = "chatml"
_MAX_BYTES = 512 << 10  # the template is stored in job.yaml
_TAG = re.compile(r"\{[{%]")
_RESERVED = ("messages", "tools", "add_generation_prompt")


def names_a_file(given: str) -> bool:
    return given != BUILT_IN and not _TAG.search(given)


def read_template(given: str) -> str:
    """Returns `data.chat_template`, or the template in the file that it names."""
    if not names_a_file(given):
        return given
    advice = f"give {BUILT_IN}, a Jinja file, a tokenizer_config.json, or the template itself"
    try:
        content = Location.of(given).read_with(lambda file: file.read(16 * _MAX_BYTES))
        text = re.sub(r"\r\n?", "\n", decode(content))
        if given.partition("?")[0].lower().endswith(".json"):
            text = _merge_templates(json.loads(text).get("chat_template") or "")
    except (OSError, ValueError, AttributeError) as error:
        raise JobError(f"data.chat_template: can't read {given} ({first_line(error)}); {advice}.") from None
    if not _TAG.search(text) or len(text.encode()) > _MAX_BYTES:
        raise JobError(f"data.chat_template: {given} holds no template of up to 512 KiB; {advice}.")
    return text


def choose_template(data: DataSection, tokenizer: "PreTrainedTokenizerBase") -> str | None:
    """Returns the job's template or else the tokenizer's, with `data.chat_template_args` as its defaults."""
    given = data.chat_template and read_template(data.chat_template)
    if given == BUILT_IN:
        template = _built_in(tokenizer)
    elif given:
        template = given
    else:
        template = _merge_templates(tokenizer.chat_template or "")
    plain = without_default_system(template)
    if data.system is not None:  # the job's own system prompt, or "" for none, replaces an earlier export's
        template = plain
    defaults = []
    for name, value in data.chat_template_args.items():
        if name in _RESERVED or not name.isidentifier() or not re.search(rf"\b{name}\b", plain):
            cause = "comes from the rows" if name in _RESERVED else "is not a variable of the chat template"
            raise JobError(f"data.chat_template_args: {name} {cause}; remove it, or set data.chat_template.")
        defaults.append(f"{{% set {name} = {name} if {name} is defined else {value!r} %}}\n")
    return "".join(defaults) + template or None


def _merge_templates(named: Any) -> str:
    """Merges a tokenizer's named templates, since some tokenizers have a second template for rows with tools."""
    if isinstance(named, str):
        return named
    if not isinstance(named, dict):
        named = {entry["name"]: entry["template"] for entry in named}
    plain = named.get("default", "").removesuffix("\n")
    with_tools = named.get("tool_use", "").removesuffix("\n")
    if not (plain and with_tools):
        return named.get("default") or named.get("tool_use") or ""
    return f"{{% if tools %}}\n{with_tools}{{% else %}}\n{plain}{{% endif %}}"


def _built_in(tokenizer: "PreTrainedTokenizerBase") -> str:
    template = resources.files(__package__).joinpath("chatml.jinja").read_text(encoding="utf-8")
    if "<|im_end|>" not in tokenizer.get_added_vocab() and tokenizer.eos_token:  # a model stops at a single token
        template = template.replace("<|im_end|>", "' + eos_token + '")
    begins_with_bos = tokenizer("a").input_ids[0] == tokenizer.bos_token_id
    return "{{- bos_token }}\n" + template if begins_with_bos else template
