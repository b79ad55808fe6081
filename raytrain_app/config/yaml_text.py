"""Parses and writes YAML with PyYAML, in the dialect of job files.

The dialect is neither YAML 1.1 nor 1.2: `no` is false, `2e-5` is a number, `010` is ten, and a date is text.
"""

import re
from typing import Any

import yaml

from raytrain_app.errors import JobError

MAX_VALUES = 100_000
MAX_DEPTH = 50

_TAG = "tag:yaml.org,2002:"
_ODD_SPACES = "\xa0\u2007\u202f\u3000"
_INT = re.compile(r"^[-+]?[0-9][0-9_]*$")
_FLOAT = re.compile(
    r"^(?:[-+]?(?:[0-9][0-9_]*\.?[0-9_]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?|[-+]?\.(?:inf|Inf|INF)|\.(?:nan|NaN|NAN))$"
)


class SpelledInt(int):
    """A number that keeps its spelling, for keys that take text (`name: 007`)."""

    text: str


class SpelledFloat(float):
    text: str


class SpelledList(list[Any]):
    """A list that keeps the spelling of its booleans, for keys that take text (`labels: [no, yes]`)."""

    texts: dict[int, str]  # by position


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
    """Quotes strings that `_Loader` or Kubernetes would parse as another type."""

    def ignore_aliases(self, data: Any) -> bool:
        return True


def _represent_str(dumper: _Dumper, text: str) -> yaml.ScalarNode:
    # Outside double quotes, the rarer line breaks come back as spaces or as "\n".
    needs_quotes = re.search(r"[\x85\u2028\u2029]|\A([yYnN]|[-+]?0[oOxXbB]\w+|[-+._0-9]+([eE][-+]?\d+)?)\Z", text)
    style = None
    if needs_quotes:
        style = '"'
    elif "\n" in text:
        style = "|"
    return dumper.represent_scalar(_TAG + "str", text, style)


def _construct_number(loader: _Loader, node: yaml.ScalarNode) -> float:
    value: SpelledInt | SpelledFloat
    if node.tag == _TAG + "int":
        value = SpelledInt(node.value.replace("_", ""))
    else:
        value = SpelledFloat(loader.construct_yaml_float(node))
    value.text = node.value
    return value


def _construct_list(loader: _Loader, node: yaml.SequenceNode) -> list[Any]:
    items = loader.construct_sequence(node, deep=True)
    texts = {index: item.value for index, item in enumerate(node.value) if isinstance(items[index], bool)}
    if not texts:
        return items
    spelled = SpelledList(items)
    spelled.texts = texts
    return spelled


_REPLACED = {_TAG + name for name in ("int", "float", "timestamp", "value")}
_Loader.yaml_implicit_resolvers = {
    first: [(tag, pattern) for tag, pattern in resolvers if tag not in _REPLACED]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
for _side in (_Loader, _Dumper):
    _side.add_implicit_resolver(_TAG + "int", _INT, list("-+0123456789"))
    _side.add_implicit_resolver(_TAG + "float", _FLOAT, list("-+.0123456789"))
_Dumper.add_representer(str, _represent_str)
_Dumper.add_representer(SpelledList, _Dumper.represent_list)
_Loader.add_constructor(_TAG + "seq", _construct_list)
_Loader.add_constructor(_TAG + "int", _construct_number)
_Loader.add_constructor(_TAG + "float", _construct_number)


def _check_size(text: str, place: str) -> None:
    """Refuses an alias bomb or deep nesting, by counting values before any alias is expanded."""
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
    """Parses `text` as a number, or returns it unchanged."""
    return parse(text, text) if _FLOAT.match(text) else text


def repair_layout(text: str) -> str:
    """Removes code fences, and replaces tabs and no-break spaces in the layout. Values are unchanged."""
    text = re.sub(r"\A\s*```\w*|```\s*\Z", "", re.sub(r"\r\n?", "\n", text))
    text = re.sub(rf"(?m)^[ {_ODD_SPACES}-]+", lambda found: re.sub(f"[{_ODD_SPACES}]", " ", found[0]), text)
    text = re.sub(rf"(?m)^([ \t-]*\w+)[ \t{_ODD_SPACES}]*:[ \t{_ODD_SPACES}]+", r"\1: ", text)
    # Tabs stay if spaces also indent, since their width is unknown, and in block scalars, where they are content.
    if not re.search(r"(?m)^ +[^\s#]|: [|>]", text):
        text = re.sub(r"(?m)^\t+|(?<!\t)\t++$", lambda found: "  " * len(found[0]), text)
    return text


def dump(value: Any) -> str:
    return yaml.dump(value, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=120)
