"""Translates a LLaMA-Factory config's datasets, which are entries of `dataset_info.json`, and its template."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from raytrain_app.errors import JobError, first_line
from raytrain_app.storage.small_files import read_small
from raytrain_app.storage.text import decode
from raytrain_app.tools.importing import sources
from raytrain_app.tools.importing.hiding import with_secrets_hidden
from raytrain_app.tools.importing.sources import Source, if_filled, ignoring_the_rest, placeholder
from raytrain_app.tools.importing.translation import NOT_NEEDED, Translation

_ALPACA_COLUMNS = {"prompt": "instruction", "query": "input", "response": "output"}
_USUAL_TAGS = {
    "role_tag": sources.ROLE_FIELDS,
    "content_tag": sources.TEXT_FIELDS,
    "user_tag": sources.ROLE_NAMES["user"],
    "assistant_tag": sources.ROLE_NAMES["assistant"],
    "observation_tag": sources.ROLE_NAMES["tool"],
    "function_tag": sources.ROLE_NAMES["call"],
    "system_tag": sources.ROLE_NAMES["system"],
}
_FOR_BASE_MODELS = ("default", "alpaca", "vicuna")
# The templates on which `enable_thinking` acts.
_REASONING = re.compile(
    r"qwen3(_vl|_omni|_[56])?|deepseekr1|hy3|ernie_vl|gemma4n?|glm(4_moe|4v|4_5v|4_7|z1)|gpt_oss|(keye|kimi)_vl"
    r"|mimo(_v2|_vl)?|minimax2|seed_oss|youtu|aeva"
)


@dataclass(frozen=True)
class Listing:
    """A dataset as `dataset_info.json` lists it. `key` is the config's key that names it."""

    translation: Translation
    key: str
    name: str
    entry: Mapping[str, Any]

    @property
    def columns(self) -> Mapping[str, Any]:
        """The columns that are read. Once an entry names any, LLaMA-Factory reads no others."""
        given = self.entry.get("columns")
        if not isinstance(given, dict):
            return _ALPACA_COLUMNS
        return {part: column for part, column in given.items() if column}

    def differs(self, how: str) -> None:
        self.translation.mark_different(self.key, f"in {self.name}, {how}")

    def unsupported(self, why: str) -> None:
        self.translation.mark_unsupported(self.key, f"in {self.name}, {why}")


def names_in(value: object) -> list[str]:
    """Returns the names in a list, or in a comma-separated string."""
    names = value if isinstance(value, list) else str(value).split(",")
    return [str(name).strip() for name in names]


def translate_data(translation: Translation) -> bool | None:
    """Translates the data keys. Returns whether a dataset has images, or None if some dataset's columns are unknown."""
    folder, catalog = _catalog(translation)
    listings = []
    for key, target in (("dataset", "data.train"), ("eval_dataset", "data.eval")):
        if translation.get(key):
            translation.mark_carried(key, target)
            own = [_listing(translation, key, name, catalog) for name in names_in(translation.get(key))]
            translation.settings[target] = [_source(listing, folder) for listing in own]
            listings += own
    translation.mark_carried("dataset_dir", "data.train")
    if translation.number("max_samples"):
        translation.mark_carried("max_samples", "data.train", "it is the limit of each source")
    if translation.get("mix_strategy") == "concat":
        translation.mark_not_needed("mix_strategy", "an epoch has every row of every source")
    else:
        translation.mark_unsupported("mix_strategy", "an epoch has every row once; set each source's repeat")
    sources.carry_eval_fraction(translation, "val_size")
    if translation.is_on("disable_shuffling"):
        translation.carry("disable_shuffling", "data.shuffle", False)
    _translate_tokens(translation)
    _translate_template(translation)
    if any("images" in listing.columns for listing in listings):
        return True
    return False if all(listing.entry for listing in listings) else None


def _translate_tokens(translation: Translation) -> None:
    """Translates which tokens a row gives, and which of them are targets."""
    translation.settings["data.special_tokens"] = "keep"
    if translation.is_on("split_special_tokens"):
        translation.mark_unsupported("split_special_tokens", "the template's own special tokens are never split")
    translation.settings["data.overlong"] = "truncate"
    if translation.get("stage") == "pt":
        translation.mark_different("cutoff_len", "a longer document is cut into chunks, and none of it is lost")
    else:
        translation.mark_different("cutoff_len", "a longer row loses its end, and there both its prompt and its reply")
    for key, targets in (("train_on_prompt", "all"), ("mask_history", "last")):
        if translation.get("stage", "sft") != "sft":
            translation.mark_not_needed(key, "it has no effect there, with this stage")
        elif translation.is_on(key):
            translation.carry(key, "data.targets", targets)


def _translate_template(translation: Translation) -> None:
    template = translation.get("template")
    if translation.get("stage") == "pt":
        unused = "template default_system enable_thinking"
        translation.mark_matching(NOT_NEEDED, {unused: "documents go through no template"})
        if template:
            translation.mark_different("template", "a document ends in the tokenizer's EOS, which it may change there")
        return
    translation.carry("default_system", "data.system")
    if template == "chatml":
        translation.carry("template", "data.chat_template")
        translation.mark_different("template", sources.CHATML)
    else:
        translation.mark_different("template", sources.OWN_TEMPLATE)
    translation.mark_different("template", "a line break after a reply's stop token is not a target")
    key = "enable_thinking"
    if template and not _REASONING.fullmatch(str(template)):
        translation.mark_not_needed(key, "it has no effect there, with this template")
    elif translation.is_on(key):
        translation.carry(key, "data.chat_template_args", {key: True})
    elif translation.is_off(key):
        translation.carry(key, "data.chat_template_args", {key: False})
        translation.mark_different(key, "any reasoning in the replies is trained on, and there it is removed")


def _listing(translation: Translation, key: str, name: str, catalog: Mapping[str, Any]) -> Listing:
    entry = {"hf_hub_url": name} if translation.get("dataset_dir") == "ONLINE" else catalog.get(name)
    return Listing(translation, key, name, with_secrets_hidden(entry) if isinstance(entry, dict) else {})


def _source(listing: Listing, folder: Path) -> Source:
    translation = listing.translation
    entry = listing.entry
    source = _location(listing, folder)
    limits = [translation.count("max_samples")] if translation.number("max_samples") else []
    if isinstance(entry.get("num_samples"), int):
        limits.append(entry["num_samples"])
        listing.unsupported("num_samples takes the first rows, and there a random sample that may repeat rows")
    if limits:
        source["limit"] = min(limits)
    if not entry:
        return source | _image_root(translation, None)
    if "images" in listing.columns and "hf_hub_url" not in entry:
        source |= _image_root(translation, folder)
    return source | _reading(listing)


def _location(listing: Listing, folder: Path) -> Source:
    entry = listing.entry
    if entry.get("hf_hub_url"):
        if entry.get("folder"):
            listing.unsupported("the whole dataset is read, and not one folder; download that, and give its path")
        options = {"config": entry.get("subset"), "split": entry.get("split")}
        return {"path": entry["hf_hub_url"]} | {name: value for name, value in options.items() if value}
    is_elsewhere = any(name in entry for name in ("ms_hub_url", "om_hub_url", "script_url"))
    if is_elsewhere or not (entry.get("cloud_file_name") or entry.get("file_name")):
        why = f"no file or Hub data set is listed for {listing.name} in dataset_info.json, so its path is a guess"
        listing.translation.mark_unsupported(listing.key, why)
        return {"path": str(folder / f"{listing.name}.json")}
    path = entry.get("cloud_file_name") or str(folder / str(entry["file_name"]))
    return sources.local_split({"path": path, "split": entry.get("split") or ""})


def _image_root(translation: Translation, folder: Path | None) -> Source:
    """Returns where the paths of a local dataset's images start, which is `media_dir` or else the data folder."""
    root = translation.get("media_dir", folder)
    if root is None:
        return {}
    translation.mark_carried("media_dir", "data.train", "it is the image_root of each source with images")
    return {"image_root": str(root)}


def _reading(listing: Listing) -> Source:
    """Returns the settings with which a source reads the columns that LLaMA-Factory reads, and no others."""
    columns = listing.columns
    formatting = listing.entry.get("formatting", "alpaca")
    row_kind = sources.row_kind(listing.translation)
    read = _context_columns(listing)
    if listing.translation.get("stage") == "pt" and formatting == "alpaca":
        return ignoring_the_rest({"text": _alpaca_prompt(columns)})
    if row_kind == "pairs" and "chosen" not in columns:  # LLaMA-Factory's newer format, which names no columns
        return {}
    source = _alpaca(listing, read) if formatting == "alpaca" else _sharegpt(listing)
    labelling = {"pairs": {"chosen": "chosen", "rejected": "rejected"}, "unpaired_preferences": {"kto_tag": "label"}}
    for part, setting in labelling.get(row_kind, {}).items():
        if part in columns:
            source[setting] = placeholder(columns[part])
    if columns.get("images", "images") != "images":
        source["image"] = columns["images"]
    return ignoring_the_rest(source, read)


def _context_columns(listing: Listing) -> list[str]:
    """Returns the optional columns that raytrain finds under their names, and reports those that it can't read."""
    usual = {"system": sources.SYSTEM_COLUMNS, "tools": ("tools",), "history": ("history",), "videos": (), "audios": ()}
    read = []
    for part, names in usual.items():
        column = listing.columns.get(part)
        if column in names:
            read.append(column)
        elif column and names:
            listing.unsupported(f"the column for {part} is not read; rename it to {part}")
        elif column:
            listing.unsupported(f"the {part} can't be trained on")
    if listing.columns.get("images") == "images":
        read.append("images")
    return read


def _alpaca(listing: Listing, read: list[str]) -> Source:
    columns = listing.columns
    is_pair = sources.row_kind(listing.translation) == "pairs"
    has_usual_names = all(columns.get(part, name) == name for part, name in _ALPACA_COLUMNS.items())
    # A template can't add earlier turns, or mark where the reply begins for a model with no chat template.
    if has_usual_names and ("history" in read or listing.translation.get("template") in _FOR_BASE_MODELS):
        if "query" in columns:
            read.append("input")
            listing.differs("a blank line comes before the input, and there a line break")
        return {}
    if "history" in read:
        listing.unsupported("history is read only beside the columns instruction, input and output; rename them")
    source = {"prompt": _alpaca_prompt(columns)}
    if not is_pair:
        source["completion"] = placeholder(columns.get("response", "output"))
    return source


def _alpaca_prompt(columns: Mapping[str, Any]) -> str:
    prompt = placeholder(columns.get("prompt", "instruction"))
    if "query" not in columns:
        return prompt
    return prompt + if_filled(columns["query"], "\n" + placeholder(columns["query"]))


def _sharegpt(listing: Listing) -> Source:
    formatting = listing.entry.get("formatting")
    if formatting == "openai":
        listing.differs("LLaMA-Factory's line about detailed thinking is not added to the system prompt")
    elif formatting != "sharegpt" or listing.translation.get("stage") == "pt":
        listing.unsupported("raytrain has no such formatting for this stage, and reads the rows as chats")
    tags = listing.entry.get("tags")
    for tag, value in tags.items() if isinstance(tags, dict) else ():
        if value not in _USUAL_TAGS.get(tag, ()):
            listing.unsupported(f"{tag} is not followed: {sources.OTHER_SPELLING}")
    return {"messages": listing.columns.get("messages", "conversations")}


def _catalog(translation: Translation) -> tuple[Path, dict[str, Any]]:
    """Returns the data folder and the contents of its `dataset_info.json`.

    The folder is looked for in the current directory, and then in each folder above the config.
    """
    dataset_dir = Path(str(translation.get("dataset_dir", "data")))
    above_config = [parent / dataset_dir for parent in translation.file.resolve().parents]
    for folder in (dataset_dir, *above_config):
        file = folder / "dataset_info.json"
        try:
            if file.is_file():
                return folder, dict(json.loads(decode(read_small(file))))
        except (OSError, ValueError, TypeError) as error:
            raise JobError(f"{file}: can't read it ({first_line(error)}); mend it, and import again.") from None
    return dataset_dir, {}
