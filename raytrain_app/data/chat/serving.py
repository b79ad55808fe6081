"""The system prompt that a server should use when a request has none, and the Jinja that supplies it."""

import re

from raytrain_app.config.schema.data import DataSection, listed

_BEFORE = (
    "{%- if messages and messages[0]['role'] not in ['system', 'developer'] %}\n"
    "    {%- set messages = [{'role': 'system', 'content': "
)
_AFTER = "}] + messages %}\n{%- endif %}\n"
_DEFAULT = re.compile(f"{re.escape(_BEFORE)}[^\n]*{re.escape(_AFTER)}")

# The escapes that Jinja and llama.cpp's engine share. Every other character stands for itself.
_ESCAPES = str.maketrans({"\\": "\\\\", "'": "\\'", '"': '\\"', "\n": "\\n", "\r": "\\r", "\t": "\\t"})


def default_system(data: DataSection) -> str | None:
    """Returns the system prompt of the training sources, or None if they have none or differ.

    `system` is plain text, so braces in it name no columns. A source's own takes the place of `data.system`.
    """
    prompts = set()
    for source in listed(data.train):
        system = data.system if source.system is None else source.system
        prompts.add(system or None)
    return prompts.pop() if len(prompts) == 1 else None


def with_default_system(template: str, system: str, as_parts: bool) -> str:
    """Returns a template that renders a chat with no system message as if it began with this one."""
    content = f"'{system.translate(_ESCAPES)}'"
    if as_parts:
        content = f"[{{'type': 'text', 'text': {content}}}]"
    return _BEFORE + content + _AFTER + without_default_system(template)


def without_default_system(template: str) -> str:
    """Undoes `with_default_system`. A default that the template's own author wrote stays."""
    return _DEFAULT.sub("", template)
