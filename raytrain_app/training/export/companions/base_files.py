"""Lists the base model's files that an export needs. Whatever else lies in the base's folder stays there."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

from raytrain_app.model.load.files.folder import TEMPLATES_FOLDER, matching, parse_json

_KNOWN = (
    *("tokenizer.json", "tokenizer.[0-9]*.json", "tokenizer_config.json", "added_tokens.json"),
    *("special_tokens_map.json", "vocab.json", "vocab.txt", "target_vocab.json", "merges.txt"),
    *("tokenizer.model", "tokenizer.model.v[0-9]*", "spiece.model", "spm.model", "sentencepiece*.model"),
    *("source.spm", "target.spm", "*.tiktoken"),
    *("chat_template.jinja", "chat_template.json", f"{TEMPLATES_FOLDER}/*.jinja"),
    *("generation_config.json", "*processor_config.json"),
)
_NAMING_CODE = ("config.json", "tokenizer_config.json", "*processor_config.json")
_RELATIVE_IMPORT = re.compile(r"^\s*from\s+\.(\w*)\s+import\s+(\([^)]*\)|.*)", re.MULTILINE)

Read = Callable[[str], bytes]


def needed_files(names: Collection[str], read: Read, config: Mapping[str, Any], vocabulary: Iterable[str]) -> list[str]:
    """Returns those of the base's `names` that belong in an export with this `config`, which an adapter leaves empty.

    `vocabulary` has the files that the tokenizer's class reads.
    """
    known = matching(names, _KNOWN)
    code = _code_for([config, *_settings_in(known, read)], names, read)
    text = b"".join(map(read, code)).decode(errors="replace")
    read_by_code = [name for name in names if not name.endswith(".py") and re.search(_quoted(name), text)]
    return sorted({*known, *code, *read_by_code, *(set(vocabulary) & set(names))})


def named_code(names: Collection[str], read: Read) -> set[str]:
    """Returns the modules among an export's `names` that its settings name, and those that they import."""
    return _code_for(_settings_in(names, read), names, read)


def _settings_in(names: Collection[str], read: Read) -> list[dict[str, Any]]:
    return [parse_json(read(name), name) for name in matching(names, _NAMING_CODE)]


def _code_for(settings: Iterable[Mapping[str, Any]], names: Collection[str], read: Read) -> set[str]:
    found: set[str] = set()
    modules = [module for each in settings for module in _named_modules(each)]
    while modules:
        file = f"{modules.pop()}.py"
        if file in names and file not in found:
            found.add(file)
            for module, imported in _RELATIVE_IMPORT.findall(read(file).decode(errors="replace")):
                modules += [module] if module else re.findall(r"\w+", imported)
    return found


def _named_modules(value: object, is_reference: bool = False) -> Iterator[str]:
    """Yields the module of each `module.Class` in an `auto_map`, at any depth, or of a custom pipeline."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _named_modules(item, is_reference or key in ("auto_map", "custom_pipelines"))
    elif isinstance(value, list):
        for item in value:
            yield from _named_modules(item, is_reference)
    elif is_reference and isinstance(value, str):
        yield value.rpartition(".")[0]


def _quoted(name: str) -> str:
    return rf"""["']{re.escape(name)}["']"""
