"""The files beside an export's weights: its tokenizer, processor, chat templates and stop tokens."""

import shutil
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from raytrain_app.config.schema.data import DataSection
from raytrain_app.model.load.files.folder import ADAPTER, COMPANION_FILES, matching
from raytrain_app.model.load.source import ModelSource
from raytrain_app.training.export.companions.base_files import needed_files
from raytrain_app.training.export.companions.chat_files import write_response_template, write_template
from raytrain_app.training.export.companions.decoding import without_decoding_rules
from raytrain_app.training.export.companions.json_files import write_json
from raytrain_app.training.export.companions.tokenizer_files import edit_tokenizer_files


def write_companions(folder: Path, source: ModelSource, data: DataSection, stop_ids: Iterable[int]) -> None:
    """Copies the base's files and changes only what the run changed, so that older libraries still read them."""
    origin = source.files.folder()
    kind = source.kind
    tokenizer = source.tokenizer()
    is_adapter = (folder / ADAPTER.config).exists()
    candidates = matching(source.files.small, COMPANION_FILES)
    settings = {} if is_adapter else source.settings
    vocabulary = getattr(tokenizer, "vocab_files_names", {}).values()
    for name in needed_files(candidates, lambda name: (origin / name).read_bytes(), settings, vocabulary):
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(origin / name, folder / name)
    for name, content in kind.extra_files(source, is_adapter).items():
        write_json(folder / name, content)
    if tokenizer is not None:
        edit_tokenizer_files(folder, source, tokenizer)
    is_asked_for = bool(data.chat_template or data.chat_template_args)
    has_chats = tokenizer is not None and (is_asked_for or kind.rows.uses_own_template)
    if has_chats:
        write_template(folder, source, data, tokenizer)
    if kind.head == "classes":
        return
    stops = source.stop_ids(stop_ids)
    _write_generation_settings(folder, source, stops)
    if has_chats and kind.head == "tokens":
        write_response_template(folder, data, replace(source.vocabulary(tokenizer), stop_ids=tuple(stops)))


def _write_generation_settings(folder: Path, source: ModelSource, stops: list[int]) -> None:
    settings = without_decoding_rules(source.generation_settings())
    if stops:
        settings["eos_token_id"] = stops if len(stops) > 1 else stops[0]
    settings.pop("_from_model_config", None)  # or config.json's end token would win
    write_json(folder / "generation_config.json", settings)
