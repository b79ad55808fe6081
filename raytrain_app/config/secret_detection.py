"""Tells whether a text or a named value looks like a secret.

`detect-secrets` knows the formats of providers' keys and the usual names of passwords. Only its patterns are used, so
nothing is sent anywhere. Random-looking text of any other format passes only where an identifier is expected.
"""

import re
from functools import cache
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from detect_secrets.plugins.base import RegexBasedDetector

# `sig` is the signature in Azure's shared access tokens, which are also passed around without a URI.
SECRET_PARAMETER = r"(?:sig|[\w-]*(?:secret|token|signature|password|key)[\w-]*)="
SECRET_IN_URI = re.compile(rf"://.*:.*@|://.*[?&;]{SECRET_PARAMETER}|(?:^|[?&;])sig=", re.I)

# What the library lacks: the Hub's tokens, HTTP's header, and the last word of a credential's name.
_HUB_TOKEN = re.compile(r"\bhf_[A-Za-z0-9]{30}")
_HTTP_HEADER = re.compile(r"authorization\W{1,4}(bearer|basic|token)\b|^(bearer|basic) \S+$", re.I)
_CREDENTIAL_NAME = re.compile(r"((^|_)(TOKEN|SECRET|PASS|AUTH|SAS|CONNECTION_STRING)|PASSW(OR)?D|KEY(_ID)?)$", re.I)

# The allow-lists: values that are harmless under any name, names that only point to a secret, and names of identifiers.
_HARMLESS_VALUE = re.compile(r"|none|0|1|true|false|<[^\s]{1,40}>|\[[A-Z]+\]", re.I)
_POINTER_NAME = re.compile(r"_(FILE|PATH|DIR|NAME|URL|URI|REGION)$", re.I)
_IDENTIFIER_NAME = re.compile(r"(^|_)(U?U?ID|SHA\d*|COMMIT|REVISION|DIGEST|HASH|VERSION|TAG|NAME|DEVICES)(_|$)", re.I)

_SHORTEST_KEY = 20  # characters, in the formats that providers use
_WORD_PART = re.compile(r"[A-Z]?[a-z]+|[A-Z]+|\d+")


def holds_credentials(text: str) -> bool:
    """Returns whether any part of the text is a credential in a known format."""
    words = text.split()
    if any(SECRET_IN_URI.search(word) for word in words) or _HUB_TOKEN.search(text) or _HTTP_HEADER.search(text):
        return True
    if len(text) < _SHORTEST_KEY:  # which spares most commands the import of the library
        return False
    return any(any(detector.analyze_string(text)) for detector in _format_detectors())


def is_secret_value(name: str, value: str) -> bool:
    """Returns whether the value itself looks like a secret. The name only says whether it is an identifier."""
    return holds_credentials(value) or (not _IDENTIFIER_NAME.search(name) and _is_random(value))


def is_secret_variable(name: str, value: str) -> bool:
    """Returns whether either the name or the value shows that the value is a secret."""
    if _HARMLESS_VALUE.fullmatch(value):
        return False
    if is_secret_value(name, value):
        return True
    if _POINTER_NAME.search(name) or (value.startswith("/") and value.count("/") > 1):
        return False
    from detect_secrets.plugins.keyword import KeywordDetector

    return is_credential_name(name) or any(KeywordDetector().analyze_string(f'{name} = "value"'))


def is_credential_name(name: str) -> bool:
    return bool(_CREDENTIAL_NAME.search(name))


def _is_random(value: str) -> bool:
    """Returns whether the value holds a generated key. Hosts and folders often have hashes in their names."""
    if "://" in value:
        logins_and_queries = re.findall(r"(?<=://)[^/@\s]+(?=@)|\?\S+", value)
        return any(map(_has_random_word, logins_and_queries))
    is_base64 = re.fullmatch(r"[A-Za-z0-9+/]{30,}=*", value) and 4 * sum(map(str.isupper, value)) > len(value)
    if is_base64:
        return _has_random_word(re.sub("[+/]", "", value))
    return "/" not in value and _has_random_word(value)


def _has_random_word(text: str) -> bool:
    """Looks for a long hexadecimal number, or a word that keeps changing between cases and digits."""
    if re.search(r"(?=[0-9-]{0,24}[a-f])(?:[0-9a-f]-?){24}", text, re.I):
        return True
    words = re.findall(r"[A-Za-z0-9]{16,}", text)
    return any(len(word) < 3 * len(_WORD_PART.findall(word)) for word in words)


@cache
def _format_detectors() -> list["RegexBasedDetector"]:
    from detect_secrets.core.plugins.util import get_mapping_from_secret_type_to_class
    from detect_secrets.plugins.base import RegexBasedDetector
    from detect_secrets.plugins.ip_public import IPPublicDetector

    kinds: list[Any] = list(get_mapping_from_secret_type_to_class().values())
    return [kind() for kind in kinds if issubclass(kind, RegexBasedDetector) and kind is not IPPublicDetector]
