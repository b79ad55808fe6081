"""Selects the data files in a folder, or among the matches of a glob."""

import json
import re
from collections.abc import Collection, Iterator, Sequence
from fnmatch import fnmatchcase

from pyarrow.fs import FileType

from raytrain_app.data.readers.file import Request
from raytrain_app.data.readers.formats import format_by_name
from raytrain_app.errors import JobError, counted, either, suggest
from raytrain_app.storage.location import Location
from raytrain_app.storage.small_files import read_small

_HIDDEN = re.compile(r"(^|/)(\.|~\$|__MACOSX/|_SUCCESS$|_(common_)?metadata$)")
_DOCUMENTATION = re.compile(
    r"(^|/)((read_?me|licen[cs]e|copying|notice|changelog|citation)([._-][^/]*)?\.(md|txt|rst|cff)"
    r"|readme|licen[cs]e|copying|notice|dataset_infos?\.json)$",
    re.IGNORECASE,
)
_SPLITS = {"train": "train|training", "validation": "validation|valid|val|dev|eval", "test": "test|testing"}


def choose_split(request: Request, splits: Collection[str]) -> str:
    split, key, path = request.source.split, request.key, request.source.path
    if split is None and len(splits) == 1:
        return next(iter(splits))
    if split is None and (key == "data.eval" or "train" not in splits):
        raise JobError(f"{key}: {path} has several splits; choose {either(splits)}, as in {{path: ..., split: test}}.")
    if (split := split or "train") not in splits:
        raise JobError(f"{key}.split: {path} has no split {split}; {suggest(split, splits)}")
    return split


def visible_files(folder: Location) -> list[str]:
    """Returns the relative paths of all files in the folder, but for hidden ones and documentation."""
    names = (name for name, info in folder.listing(recursive=True).items() if info.type == FileType.File)
    return [name for name in names if not _HIDDEN.search(name) and not _DOCUMENTATION.search(name)]


def in_folder(request: Request, folder: Location) -> list[str]:
    """Returns the relative paths of the folder's data files, in reading order."""
    names = [name for name, info in folder.listing(recursive=True).items() if info.type == FileType.File]
    if "dataset_dict.json" in names or {"state.json", "dataset_info.json"} <= set(names):
        return _saved_by_datasets(request, folder, names)
    names = [name for name in names if not _HIDDEN.search(name)]
    chosen = _of_one_format(request, [name for name in names if not _DOCUMENTATION.search(name)])
    note_skipped(request, names, chosen)
    if not chosen:
        raise JobError(
            f"{request.key}: the folder {request.source.path} has no JSON, CSV, TSV, Parquet or text files; "
            "check the path, or set format if they are named otherwise."
        )
    if split := request.source.split:
        found = {name: _split_of(name) for name in chosen}
        if not any(found.values()):
            request.refuse(["split"], "whose files are not named for splits")
        usual = next((name for name, spellings in _SPLITS.items() if re.fullmatch(spellings, split.lower())), None)
        own = re.compile(rf"(?<![a-z]){re.escape(split.lower())}(?![a-z])")  # such as train_sft
        chosen = [
            name for name in found if (found[name] == usual if usual else found[name] and own.search(name.lower()))
        ]
        if not chosen:
            others = either(sorted(set(filter(None, found.values()))))
            raise JobError(f"{request.key}.split: no file in {request.source.path} is named for {split}; use {others}.")
        note_skipped(request, [name for name in found if not found[name]], [])
    elif mixed := _mixed_splits(chosen):
        raise JobError(
            f"{request.key}: {request.source.path} holds both {mixed}, which look like different splits; "
            "choose one, as in {path: ..., split: train}, or name the files with a glob."
        )
    return chosen


def matching(request: Request, folder: Location, pattern: Sequence[str]) -> list[str]:
    """Returns the relative paths that match a glob. `pattern` has one part for each folder level."""
    names = sorted(set(_walk(folder, pattern)))
    chosen = [name for name in names if not _DOCUMENTATION.search(name)]
    note_skipped(request, names, chosen)
    if mixed := _mixed_splits(chosen):
        request.note(f"{request.source.path}: matches both {mixed}, which look like different splits.")
    return chosen


def _walk(folder: Location, pattern: Sequence[str]) -> Iterator[str]:
    part, *rest = pattern
    if part == "**":
        yield from _walk(folder, rest or ["*"])
        rest = list(pattern)
    for name, info in folder.listing().items():
        is_folder = info.type == FileType.Directory
        if not fnmatchcase(name, part) or (_HIDDEN.search(name + "/" * is_folder) and not part.startswith(".")):
            continue
        if rest and is_folder:
            yield from (f"{name}/{inner}" for inner in _walk(folder / name, rest))
        elif not rest and info.type == FileType.File:
            yield name


def _saved_by_datasets(request: Request, folder: Location, names: list[str]) -> list[str]:
    """Returns the files that `save_to_disk` listed in state.json. Any others are caches of `map` and `filter`."""
    try:
        inside = ""
        if "dataset_dict.json" in names:
            inside = choose_split(request, json.loads(read_small(folder / "dataset_dict.json"))["splits"]) + "/"
        else:
            request.refuse(["split"], "which is one saved split")
        state = json.loads(read_small(folder / f"{inside}state.json"))
        return [inside + file["filename"] for file in state["_data_files"]]
    except (ValueError, KeyError, TypeError):
        raise JobError(f"{request.key}: {request.source.path} is damaged; write it again with save_to_disk.") from None


def _of_one_format(request: Request, names: list[str]) -> list[str]:
    """Selects the files of one format. A mix of formats is refused, since it usually means copies or notes."""
    if (asked := request.source.format) != "auto":
        kind = {"jsonl": "json", "lines": "text"}.get(asked, asked)
        return [name for name in names if format_by_name(name) == kind] or names
    examples = {format_by_name(name): name for name in reversed(names) if format_by_name(name)}
    if len(examples) > 1:  # a workbook beside other data is usually where that data came from
        examples.pop("xlsx", None)
    if len(examples) > 1:
        raise JobError(
            f"{request.key}: {request.source.path} holds files of several formats, such as "
            f"{' and '.join(sorted(examples.values())[:2])}; choose with format or a glob, or list the files."
        )
    return [name for name in names if format_by_name(name) in examples]


def _split_of(name: str) -> str | None:
    for part in name.split("/"):  # a folder's name overrides the file's
        words = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", part).lower()
        for split, spellings in _SPLITS.items():
            if re.search(rf"(?<![a-z])({spellings})(set|data)?(?![a-z])", words):
                return split
    return None


def _mixed_splits(names: list[str]) -> str | None:
    """Names two files that look like different splits, of which one is held out, or returns None."""
    examples = {_split_of(name): name for name in reversed(names)}
    held_out = examples.pop("test", None) or examples.pop("validation", None)
    return f"{examples.get('train') or min(examples.values())} and {held_out}" if held_out and examples else None


def note_skipped(request: Request, names: list[str], chosen: list[str]) -> None:
    if others := sorted(set(names) - set(chosen)):
        shown = ", ".join(others[:3]) + ", ..." * (len(others) > 3)
        request.note(f"{request.source.path}: {counted(len(others), 'file')} passed over ({shown}).")
