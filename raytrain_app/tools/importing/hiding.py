"""Redacts the secrets in another trainer's config before it is translated, so that nothing can print them."""

from typing import Any

from raytrain_app.config.secret_detection import holds_credentials, is_secret_value, is_secret_variable

# The placeholder is a plain word, so that it survives in a path or a run name that is derived from the value.
HIDDEN = "hidden_secret"

# These mappings are copied whole and may have any keys, so their keys' names are checked too.
_FREE_FORM = ("overrides_of_model_config", "model_config", "chat_template_kwargs")


def with_secrets_hidden(value: Any, name: str = "", is_free_form: bool = False) -> Any:
    """Returns the config, or a part of it, with `HIDDEN` in place of each secret."""
    if isinstance(value, dict):
        hidden = {}
        for key, item in value.items():
            shown = HIDDEN if holds_credentials(str(key)) else key
            hidden[shown] = with_secrets_hidden(item, str(key), is_free_form or key in _FREE_FORM)
        return hidden
    if isinstance(value, list):
        return [with_secrets_hidden(item, name, is_free_form) for item in value]
    if not isinstance(value, str):
        return value
    if is_free_form:
        is_secret = is_secret_variable(name, value)
    elif len(value.split()) > 2:  # a prompt or a template, whose examples may look random
        is_secret = holds_credentials(value)
    else:
        is_secret = is_secret_value(name, value)
    return HIDDEN if is_secret else value


def has_hidden(value: object) -> bool:
    """Returns whether a secret was redacted anywhere in the value."""
    return HIDDEN in repr(value)
