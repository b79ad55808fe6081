"""The files beside an export's weights: its tokenizer, processor, chat templates and stop tokens."""

import json
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from raytrain_app.data.chat.choice import choose_template
from raytrain_app.job.schema import DataSection
from raytrain_app.model.files.folder import COMPANION_FILES, TEMPLATES_FOLDER, matching
from raytrain_app.model.heads import gives_classes
from raytrain_app.model.source import ModelSource


def write_companions(folder: Path, source: ModelSource, data: DataSection, stop_ids: Iterable[int]) -> None:
    """Copies the base's files where the job left them unchanged, so that older libraries still read them."""
    origin = source.files.folder()
    for name in matching(source.files.small, COMPANION_FILES):
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(origin / name, folder / name)
    if source.added_tokens and (tokenizer := source.tokenizer()):
        _write_tokenizer(folder, tokenizer, source.added_ids)
    if data.chat_template or data.chat_template_args:
        _write_template(folder, choose_template(data, source.tokenizer()) or "")
    for name, changed in source.processor.changed_files().items() if source.processor else ():
        write_json(folder / name, changed)
    if gives_classes(source.config()):
        return
    settings = source.generation_settings()
    if stops := source.stop_ids(stop_ids):
        settings["eos_token_id"] = stops if len(stops) > 1 else stops[0]
    settings.pop("_from_model_config", None)  # or config.json's end token would win
    write_json(folder / "generation_config.json", settings)


def write_json(path: Path, settings: dict[str, Any]) -> None:
    path.write_text(json.dumps(settings, indent=2) + "\n")


def _write_tokenizer(folder: Path, tokenizer: Any, added_ids: Iterable[int]) -> None:
    """Saves the tokenizer, and lists added tokens outside tokenizer.json, which llama.cpp skips for SentencePiece."""
    tokenizer.save_pretrained(folder)
    added = dict(sorted(tokenizer.added_tokens_decoder.items()))
    fields = ("content", "lstrip", "normalized", "rstrip", "single_word", "special")
    described = {token_id: {name: getattr(token, name) for name in fields} for token_id, token in added.items()}
    _update_json(folder / "tokenizer_config.json", {"added_tokens_decoder": described})
    _update_json(folder / "added_tokens.json", {added[token_id].content: token_id for token_id in added_ids})


def _write_template(folder: Path, template: str) -> None:
    """Writes the template in both places that libraries look, and removes those that would be chosen over it."""
    for rival in ("chat_template.json", f"{TEMPLATES_FOLDER}/default.jinja", f"{TEMPLATES_FOLDER}/tool_use.jinja"):
        (folder / rival).unlink(missing_ok=True)
    (folder / "chat_template.jinja").write_text(template, encoding="utf-8")
    _update_json(folder / "tokenizer_config.json", {"chat_template": template})


def _update_json(path: Path, changes: dict[str, Any]) -> None:
    earlier = json.loads(path.read_bytes()) if path.exists() else {}
    write_json(path, earlier | changes)
