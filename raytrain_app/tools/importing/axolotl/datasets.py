"""Translates where an Axolotl config's rows come from, their order and length, and the chat template."""

import re
from pathlib import PurePosixPath
from typing import Any

from raytrain_app.tools.importing import sources
from raytrain_app.tools.importing.axolotl.layouts import DatasetEntry, reading_of
from raytrain_app.tools.importing.sources import Source
from raytrain_app.tools.importing.translation import NOT_NEEDED, Translation

_HUB_NAME = re.compile(r"\w[\w.-]*/(?!.*\.(jsonl?|csv|parquet|txt|arrow|gz)$)[\w.-]+")
_OVERLONG = {"drop": "drop", "truncate": "truncate", "raise": "error"}


def translate_data(translation: Translation) -> None:
    is_pretraining = bool(translation.get("pretraining_dataset"))
    entries = _pretraining_entries(translation) if is_pretraining else _entries(translation, "datasets", "data.train")
    entries += _entries(translation, "test_datasets", "data.eval")
    for entry in entries:
        translation.settings.setdefault(entry.target, []).extend(_sources(entry))
    translation.settings["data.special_tokens"] = "keep"
    translation.assume({"excess_length_strategy": "drop"})
    translation.carry_choice("excess_length_strategy", "data.overlong", _OVERLONG, "a long row is an error")
    if translation.is_on("skip_prepare_dataset"):
        translation.mark_different("excess_length_strategy", "it applies here, and not with skip_prepare_dataset")
        translation.mark_different("skip_prepare_dataset", "every image in a row's column is used, and there the first")
    sources.carry_eval_fraction(translation, "val_set_size")
    _translate_order(translation, is_pretraining)
    _translate_targets(translation, entries)
    _translate_template(translation, entries)


def _entries(translation: Translation, key: str, target: str) -> list[DatasetEntry]:
    entries = []
    for item in translation.expand(key):
        values = translation.get(item)
        if isinstance(values, dict) and values.get("path"):
            translation.expand(item)
            entries.append(DatasetEntry(translation, item, values, target))
    return entries


def _pretraining_entries(translation: Translation) -> list[DatasetEntry]:
    """Returns the first entry of `pretraining_dataset`, which is the only one that Axolotl trains on."""
    key = "pretraining_dataset"
    given = translation.get(key)
    if not isinstance(given, list):
        given = [given if isinstance(given, dict) else {"path": given}]
    if isinstance(given[0], dict):
        given = [{"type": "pretrain"} | given[0], *given[1:]]
    translation.config[key] = given
    first = _entries(translation, key, "data.train")[:1]
    unread = r"datasets pretraining_dataset\[[1-9]\d*\].*"
    translation.mark_matching(NOT_NEEDED, {unread: "Axolotl reads only the first pretraining dataset"})
    for entry in first:
        entry.differs("path", "the whole dataset is tokenised before training, and not streamed; set its limit")
    translation.mark_matching(NOT_NEEDED, {r"streaming_multipack_buffer_size": "nothing is streamed"})
    if translation.is_off("pretrain_multipack_attn"):
        translation.mark_different("pretrain_multipack_attn", "a document never attends to another")
    translation.mark_not_needed("pretrain_multipack_attn", "a document never attends to another")
    return first


def _sources(entry: DatasetEntry) -> list[Source]:
    """Returns the sources that one entry of `datasets` stands for."""
    entry.carried("path", "name", "split", "revision")
    entry.not_needed("ds_type", "the format is detected")
    entry.not_needed("preprocess_shards", "it only affects speed or memory")
    if entry.get("shards"):
        entry.unsupported("shards", "all the rows are used, and there one random shard; set the source's limit")
    reading = reading_of(entry)
    path = str(entry.get("path"))
    files = _as_list(entry.get("data_files"))
    common = {name: entry.get(name) for name in ("split", "revision") if entry.get(name)}
    if _HUB_NAME.fullmatch(path):
        if files:
            entry.unsupported("data_files", "the whole dataset is read; download these files, and give their paths")
        if entry.target == "data.eval":
            common.setdefault("split", "test")
        names = [{"config": name} for name in _as_list(entry.get("name"))] or [{}]
        return [{"path": path, **name, **common, **reading} for name in names]
    entry.carried("data_files")
    if files or PurePosixPath(path).suffix or common.get("split") == "train":
        common = sources.local_split(common)
    if entry.get("name") and not files:
        common["config"] = entry.get("name")
    # Axolotl looks for `data_files` in the current directory, and not under `path`.
    return [{"path": each, **common, **reading} for each in files or [path]]


def _as_list(value: Any) -> list[Any]:
    if not value:
        return []
    return value if isinstance(value, list) else [value]


def _translate_order(translation: Translation, is_pretraining: bool) -> None:
    """Translates the order of the rows. Whatever shuffles the dataset, Axolotl's sampler then draws at random."""
    is_merged_in_order = translation.is_off("shuffle_merged_datasets")
    if is_pretraining or translation.is_on("streaming"):  # a stream has no sampler
        translation.carry("shuffle_merged_datasets", "data.shuffle", not is_merged_in_order)
    elif translation.is_on("curriculum_sampling") and not translation.get("rl"):
        is_shuffled = len(translation.settings.get("data.train", ())) > 1 and not is_merged_in_order
        translation.carry("curriculum_sampling", "data.shuffle", is_shuffled)
        translation.mark_carried("shuffle_merged_datasets", "data.shuffle")
        if is_shuffled:
            translation.mark_different("curriculum_sampling", "the datasets are shuffled every epoch, and there once")
    if is_merged_in_order and "data.eval_fraction" in translation.settings:
        translation.mark_different("val_set_size", "random rows are held out, and there the last ones")
    translation.mark_matching(
        NOT_NEEDED,
        {
            r"shuffle_(merged|before_merging)_datasets curriculum_sampling": (
                "Axolotl draws each step's rows at random all the same, as the job does"
            )
        },
    )


def _translate_targets(translation: Translation, entries: list[DatasetEntry]) -> None:
    key = "train_on_inputs"
    if sources.row_kind(translation) != "replies":
        translation.mark_not_needed(key, "it has no effect there, with this objective")
        return
    translation.carry(key, "data.targets", "all" if translation.is_on(key) else "replies")
    types = [entry.get("type") for entry in entries]
    if translation.is_on(key) and "chat_template" in types:
        translation.mark_different(key, "every token of a chat is a target, and there all but the turns' headers")
    if translation.is_on(key) and "input_output" in types:
        translation.mark_unsupported(key, "segments keep their own labels, and there all of them are targets")


def _translate_template(translation: Translation, entries: list[DatasetEntry]) -> None:
    """Chooses the job's one chat template, which is the config's, or else the first dataset's."""
    prefixes = ["", *(f"{entry.key}." for entry in entries)]
    given = {prefix: _template_at(translation, prefix) for prefix in prefixes}
    chosen = next(filter(None, given.values()), None)
    for prefix, template in given.items():
        key = f"{prefix}chat_template"
        if template != chosen and template:
            translation.mark_different(key, "a job has one chat template, and this is not the one")
            translation.mark_different(f"{key}_jinja", "a job has one chat template, and this is not the one")
        elif template == "chatml":
            translation.settings["data.chat_template"] = "chatml"
            translation.mark_different(key, sources.CHATML)
        elif template and template == translation.get(f"{key}_jinja"):
            translation.carry(f"{key}_jinja", "data.chat_template")
            translation.mark_carried(key, "data.chat_template")
        elif template:
            translation.mark_different(key, sources.OWN_TEMPLATE)
        translation.mark_not_needed(key, "the tokenizer's own template is the default")
        translation.mark_not_needed(f"{key}_jinja", "it has no effect unless chat_template is jinja")
    _translate_written_templates(translation, entries)
    if sources.row_kind(translation) == "replies" and translation.get("chat_template_kwargs"):
        translation.carry("chat_template_kwargs", "data.chat_template_args")
    translation.mark_not_needed("chat_template_kwargs", "it has no effect there")
    translation.mark_not_needed("eot_tokens", "the end-of-turn token is found in the chat template")
    if translation.get("default_system_message"):
        translation.notes.append("Axolotl puts default_system_message in no prompt. To train with it, set data.system.")
    translation.mark_not_needed("default_system_message", "Axolotl puts it in no prompt")


def _template_at(translation: Translation, prefix: str) -> Any:
    """Returns the name or the text of the template that a config or a dataset asks for, or None for the default."""
    name = translation.get(f"{prefix}chat_template")
    jinja = translation.get(f"{prefix}chat_template_jinja")
    if jinja and name in (None, "jinja"):
        return jinja
    return None if name == "tokenizer_default" else name


def _translate_written_templates(translation: Translation, entries: list[DatasetEntry]) -> None:
    """Follows the types, such as `chatml.intel`, that write out their own turns whatever the chat template is."""
    in_chatml = [entry for entry in entries if entry.writes_chatml]
    if in_chatml and len(in_chatml) == len(entries):
        translation.settings.setdefault("data.chat_template", "chatml")
    is_chatml = translation.settings.get("data.chat_template") == "chatml"
    for entry in in_chatml:
        entry.differs("type", sources.CHATML if is_chatml else "the job's chat template is used, and not ChatML")
