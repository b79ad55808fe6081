"""Selects the data files in a folder, or among the matches of a glob."""

import json
import re
from collections.abc import Collection, Iterator, Sequence
from fnmatch import fnmatchcase

from pyarrow.fs import FileType

from raytrain_app.data.readers.file import SourceRequest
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


def choose_split(request: SourceRequest, splits: Collection[str]) -> str:
    """Returns the split that the source names, or else the only one, or else `train`."""
    split = request.source.split
    key = request.key
    path = request.source.path
    if split is None and len(splits) == 1:
        return next(iter(splits))
    if split is None and (key == "data.eval" or "train" not in splits):
        raise JobError(f"{key}: {path} has several splits; choose {either(splits)}, as in {{path: ..., split: test}}.")
    split = split or "train"
    if split not in splits:
        raise JobError(f"{key}.split: {path} has no split {split}; {suggest(split, splits)}")
    return split


def visible_files(folder: Location) -> list[str]:
    """Returns the relative paths of all files in the folder, except hidden ones and documentation."""
    names = (name for name, info in folder.listing(recursive=True).items() if info.type == FileType.File)
    return [name for name in names if not _HIDDEN.search(name) and not _DOCUMENTATION.search(name)]


def in_folder(request: SourceRequest, folder: Location) -> list[str]:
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
    if request.source.split:
        return _files_of_split(request, chosen, request.source.split)
    mixed = _mixed_splits(chosen)
    if mixed:
        raise JobError(
            f"{request.key}: {request.source.path} holds both {mixed}, which look like different splits; "
            "choose one, as in {path: ..., split: train}, or name the files with a glob."
        )
    return chosen


def _files_of_split(request: SourceRequest, names: list[str], split: str) -> list[str]:
    """Selects the files that are named after the split."""
    split_by_file = {name: _split_of(name) for name in names}
    named = [name for name in names if split_by_file[name]]
    if not named:
        request.refuse_options(["split"], "whose files are not named for splits")
    standard = _standard_split(split)
    if standard:
        chosen = [name for name in named if split_by_file[name] == standard]
    else:  # such as train_sft
        whole_word = re.compile(rf"(?<![a-z]){re.escape(split.lower())}(?![a-z])")
        chosen = [name for name in named if whole_word.search(name.lower())]
    if not chosen:
        others = either(sorted(set(filter(None, split_by_file.values()))))
        raise JobError(f"{request.key}.split: no file in {request.source.path} is named for {split}; use {others}.")
    note_skipped(request, names, named)
    return chosen


def _standard_split(spelling: str) -> str | None:
    """Returns `train`, `validation` or `test` for any spelling of one, such as `dev`, and otherwise None."""
    for split, spellings in _SPLITS.items():
        if re.fullmatch(spellings, spelling.lower()):
            return split
    return None


def matching(request: SourceRequest, folder: Location, pattern: Sequence[str]) -> list[str]:
    """Returns the relative paths that match a glob. `pattern` has one part for each folder level."""
    names = sorted(set(_walk(folder, pattern)))
    chosen = [name for name in names if not _DOCUMENTATION.search(name)]
    note_skipped(request, names, chosen)
    mixed = _mixed_splits(chosen)
    if mixed:
        request.note(f"{request.source.path}: matches both {mixed}, which look like different splits.")
    return chosen


def _walk(folder: Location, pattern: Sequence[str]) -> Iterator[str]:
    """Yields the relative paths of the files that match. A path may be yielded twice."""
    part, *rest = pattern
    if part == "**":
        yield from _walk(folder, rest or ["*"])
        rest = list(pattern)
    for name, info in folder.listing().items():
        is_folder = info.type == FileType.Directory
        is_hidden = _HIDDEN.search(f"{name}/" if is_folder else name)
        if not fnmatchcase(name, part) or (is_hidden and not part.startswith(".")):
            continue
        if rest and is_folder:
            yield from (f"{name}/{inner}" for inner in _walk(folder / name, rest))
        elif not rest and info.type == FileType.File:
            yield name


def _saved_by_datasets(request: SourceRequest, folder: Location, names: list[str]) -> list[str]:
    """Returns the files that `save_to_disk` listed in state.json. Any others are caches of `map` and `filter`."""
    try:
        inside = ""
        if "dataset_dict.json" in names:
            splits = json.loads(read_small(folder / "dataset_dict.json"))["splits"]
            inside = choose_split(request, splits) + "/"
        else:
            request.refuse_options(["split"], "which is one saved split")
        state = json.loads(read_small(folder / f"{inside}state.json"))
        return [inside + file["filename"] for file in state["_data_files"]]
    except (ValueError, KeyError, TypeError):
        raise JobError(f"{request.key}: {request.source.path} is damaged; write it again with save_to_disk.") from None


def _of_one_format(request: SourceRequest, names: list[str]) -> list[str]:
    """Selects the files of one format. A mix of formats is refused, since it usually means copies or notes."""
    declared = request.source.format
    if declared != "auto":
        kind = {"jsonl": "json", "lines": "text"}.get(declared, declared)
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
    if not held_out or not examples:
        return None
    other = examples.get("train") or min(examples.values())
    return f"{other} and {held_out}"


def note_skipped(request: SourceRequest, names: list[str], chosen: list[str]) -> None:
    """Adds a note that names the files which were not chosen."""
    skipped = sorted(set(names) - set(chosen))
    if not skipped:
        return
    shown = ", ".join(skipped[:3])
    if len(skipped) > 3:
        shown += ", ..."
    request.note(f"{request.source.path}: {counted(len(skipped), 'file')} passed over ({shown}).")
