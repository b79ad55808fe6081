"""Keeps secrets out of jobs and messages. A job is printed, stored and sent, so it may only name a secret."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

from raytrain_app.config.secret_detection import (
    SECRET_IN_URI,
    SECRET_PARAMETER,
    holds_credentials,
    is_credential_name,
    is_secret_variable,
)
from raytrain_app.errors import JobError

_ENV = "cluster.env"


def refuse_secrets(key: str, value: Any) -> None:
    if isinstance(value, Mapping):
        for item in (*value, *value.values()):
            refuse_secrets(key, item)
    elif isinstance(value, list):
        for item in value:
            refuse_secrets(key, item)
    elif key == "data.chat_template" and re.search(r"\{[{%]", str(value)):
        return  # the template itself, whose text may well hold a link and an e-mail address
    elif SECRET_IN_URI.search(str(value)):
        raise JobError(
            f"{key}: the URI holds credentials, which would be printed or saved; "
            "take them out and set them in the environment."
        )


def refuse_secrets_in_cluster(cluster: Any) -> None:
    """Checks the raw `cluster` section, before a validation message can quote a secret from it."""
    for key, variable in _secrets_in(cluster, "cluster"):
        raise JobError(
            f"{key}: this looks like a secret, and would be printed and saved; put it in a Kubernetes Secret, "
            f"and name that in cluster.secrets, as in {{{variable}: my-secret/key}}."
        )


def without_cluster_secrets(raw: dict[str, Any]) -> dict[str, Any]:
    """Returns a stored job without the settings that `refuse_secrets_in_cluster` refuses, so that its run opens."""
    if not isinstance(raw.get("cluster"), Mapping):
        return raw
    cluster = dict(raw["cluster"])
    if isinstance(cluster.get("env"), Mapping):
        variables = cluster["env"].items()
        cluster["env"] = {name: value for name, value in variables if not any(_secrets_in({name: value}, _ENV))}
    kept = {name: value for name, value in cluster.items() if not any(_secrets_in(value, f"cluster.{name}"))}
    return raw | {"cluster": kept}


def without_secrets(text: str) -> str:
    """Masks the secrets in a library's message, which may quote a URI or a key from the environment."""
    for name, value in os.environ.items():
        if len(value) >= 8 and is_credential_name(name):
            text = text.replace(value, "***")
    return re.sub(rf"(?<=://)\S*@|(?<=[?&;]){SECRET_PARAMETER}\S*", "***", text, flags=re.I)


def _secrets_in(value: Any, key: str) -> Iterator[tuple[str, str]]:
    """Yields the key of each secret in a part of the `cluster` section, with a variable that could hold it."""
    if isinstance(value, list):
        for item in value:
            yield from _secrets_in(item, key)
    elif isinstance(value, Mapping):
        if any(holds_credentials(str(name)) for name in value):
            yield key, "HF_TOKEN"
        for name, setting in _variables_in(value, key).items():
            if is_secret_variable(str(name), str(setting)):
                yield f"{key}.{name}", str(name)
        for name, item in value.items():
            yield from _secrets_in(item, f"{key}.{name}")
    elif holds_credentials(str(value)):
        yield key, "HF_TOKEN"


def _variables_in(mapping: Mapping[Any, Any], key: str) -> Mapping[Any, Any]:
    """Returns the mapping's variables, whether it is `cluster.env` or an entry of a container's `env` in a patch."""
    if key == _ENV:
        return mapping
    if isinstance(mapping.get("name"), str) and "value" in mapping:
        return {mapping["name"]: mapping["value"]}
    return {}
