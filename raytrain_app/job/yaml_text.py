"""YAML as people mean it: `2e-5` is a number, `010` is ten, and a repeated key is a mistake."""

import re
from typing import Any

import yaml

from raytrain_app.job.errors import JobError

MAX_VALUES = 100_000
MAX_DEPTH = 50

_TAG = "tag:yaml.org,2002:"
_ODD_SPACES = "\xa0\u2007\u202f\u3000"
_WHOLE = re.compile(r"^[-+]?[0-9][0-9_]*$")
_DECIMAL = re.compile(
    r"^(?:[-+]?(?:[0-9][0-9_]*\.?[0-9_]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?|[-+]?\.(?:inf|Inf|INF)|\.(?:nan|NaN|NAN))$"
)


class Whole(int):
    """A number that remembers its spelling, for keys that turn out to want text (`name: 007`)."""

    text: str


class Decimal(float):
    text: str


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"{key.value} is set twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


class _Dumper(yaml.SafeDumper):
    """Quotes text that `_Loader`, or Kubernetes' parser, would take for something else."""

    def ignore_aliases(self, data: Any) -> bool:
        return True


def _text(dumper: _Dumper, text: str) -> yaml.ScalarNode:
    # Outside double quotes, the rarer line breaks come back as spaces or as "\n".
    needs_quotes = re.search(r"[\x85\u2028\u2029]|\A([yYnN]|[-+]?0[oOxXbB]\w+|[-+._0-9]+([eE][-+]?\d+)?)\Z", text)
    return dumper.represent_scalar(_TAG + "str", text, '"' if needs_quotes else "|" if "\n" in text else None)


def _whole(loader: _Loader, node: Any) -> int:
    whole = Whole(node.value.replace("_", ""))
    whole.text = node.value
    return whole


def _decimal(loader: _Loader, node: Any) -> float:
    decimal = Decimal(loader.construct_yaml_float(node))
    decimal.text = node.value
    return decimal


_REPLACED = {_TAG + name for name in ("int", "float", "timestamp", "value")}
_Loader.yaml_implicit_resolvers = {
    first: [(tag, pattern) for tag, pattern in resolvers if tag not in _REPLACED]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
for _side in (_Loader, _Dumper):
    _side.add_implicit_resolver(_TAG + "int", _WHOLE, list("-+0123456789"))
    _side.add_implicit_resolver(_TAG + "float", _DECIMAL, list("-+.0123456789"))
_Dumper.add_representer(str, _text)
_Loader.add_constructor(_TAG + "int", _whole)
_Loader.add_constructor(_TAG + "float", _decimal)


def _check_size(text: str, place: str) -> None:
    """Counts what aliases would expand to, before anything is expanded."""
    total = 0
    sizes: dict[str | None, int] = {}
    open_collections: list[tuple[str | None, int]] = []
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.AliasEvent):
            looped = any(anchor == event.anchor for anchor, _ in open_collections)
            total += MAX_VALUES if looped else sizes.get(event.anchor, 1)
        elif isinstance(event, yaml.CollectionStartEvent):
            open_collections.append((event.anchor, total))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = open_collections.pop()
            sizes[anchor] = total - before
        total += 1
        if total > MAX_VALUES or len(open_collections) > MAX_DEPTH:
            raise JobError(
                f"{place}: past the limit of {MAX_VALUES:,} values, nested {MAX_DEPTH} deep; "
                "a job holds settings only, so check its aliases and brackets."
            )


def parse(text: str, place: str) -> Any:
    try:
        _check_size(text, place)
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark and "\n" in text else ""
        problem = error.problem or ""
        advice = "fix the YAML there; text with braces or a colon needs quotes"
        if problem.endswith("set twice"):
            advice = "keep one"
        elif "'\\t'" in problem:
            advice = "indent with spaces, not tabs"
        elif re.search(f"[{_ODD_SPACES}]", text):
            advice += ", and a no-break space is not a space"
        raise JobError(f"{place}{line}: {problem}; {advice}.") from None
    except (yaml.YAMLError, ValueError):
        raise JobError(f"{place}: this is not YAML text; save it as plain UTF-8.") from None


def number(text: str) -> Any:
    """The number that `text` spells, or else `text`."""
    return parse(text, text) if _DECIMAL.match(text) else text


def mended(text: str) -> str:
    """With the layout that copying from a web page, or the tab key, has spoilt. Values stay as they are."""
    text = re.sub(r"\A\s*```\w*|```\s*\Z", "", re.sub(r"\r\n?", "\n", text))
    text = re.sub(rf"(?m)^[ {_ODD_SPACES}-]+", lambda found: re.sub(f"[{_ODD_SPACES}]", " ", found[0]), text)
    text = re.sub(rf"(?m)^([ \t-]*\w+)[ \t{_ODD_SPACES}]*:[ \t{_ODD_SPACES}]+", r"\1: ", text)
    # Beside spaces a tab has no known width, and in a block of text it may be content.
    if not re.search(r"(?m)^ +[^\s#]|: [|>]", text):
        text = re.sub(r"(?m)^\t+|(?<!\t)\t++$", lambda found: "  " * len(found[0]), text)
    return text


def dump(value: Any) -> str:
    return yaml.dump(value, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=120)
