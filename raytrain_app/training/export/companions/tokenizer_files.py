"""Edits an export's copies of the base's tokenizer files, so that every library gives the ids of training.

`save_pretrained` would write them in a form that `transformers` 4, and so llama.cpp's converter, can't read.
"""

import json
from pathlib import Path
from typing import Any

from transformers import AddedToken, PreTrainedTokenizerBase, PreTrainedTokenizerFast

from raytrain_app.model.load.files import ADAPTER
from raytrain_app.model.load.source import ModelSource
from raytrain_app.model.load.tokenizer import (
    GENERIC_CLASS,
    RULES_FILE,
    SETTINGS_FILE,
    load_base_tokenizer,
    read_settings,
)
from raytrain_app.training.export.companions.json_files import update_json

_TOKEN_FIELDS = ("content", "single_word", "lstrip", "rstrip", "normalized", "special")


def edit_tokenizer_files(folder: Path, source: ModelSource, tokenizer: PreTrainedTokenizerBase) -> None:
    """Makes the base's files in `folder` describe `tokenizer`, which is the one that the run trained with."""
    base = load_base_tokenizer(source.files.folder(), source.trust_remote_code, source.tokenisation)
    update_json(folder / SETTINGS_FILE, base.changed_settings)
    if (folder / ADAPTER.config).exists():
        _name_class(folder, tokenizer)
    new_ids = sorted(tokenizer.added_tokens_decoder.keys() - base.tokenizer.added_tokens_decoder.keys())
    if new_ids:
        _list_added_tokens(folder, tokenizer, new_ids)
    if new_ids and (folder / RULES_FILE).exists():
        _add_to_rules(folder / RULES_FILE, tokenizer)
    config = source.config()
    if source.kind.head != "tokens":
        _set_pad_token(folder, tokenizer, getattr(config.get_text_config(), "pad_token_id", None))


def _name_class(folder: Path, tokenizer: PreTrainedTokenizerBase) -> None:
    """Names the tokenizer's class if the base leaves that to its config.json, which an adapter lacks."""
    if "tokenizer_class" not in read_settings(folder):
        name = GENERIC_CLASS if type(tokenizer) is PreTrainedTokenizerFast else type(tokenizer).__name__
        inputs = list(tokenizer.model_input_names)
        update_json(folder / SETTINGS_FILE, {"tokenizer_class": name, "model_input_names": inputs})


def _list_added_tokens(folder: Path, tokenizer: PreTrainedTokenizerBase, new_ids: list[int]) -> None:
    """Lists the tokens outside tokenizer.json, which a base may lack and llama.cpp skips for SentencePiece."""
    added = tokenizer.added_tokens_decoder
    update_json(folder / "added_tokens.json", {added[token_id].content: token_id for token_id in new_ids})
    listed = read_settings(folder).get("added_tokens_decoder")
    if listed is not None:  # adding this key would stop transformers from reading special_tokens_map.json
        new = {str(token_id): _described(added[token_id]) for token_id in new_ids}
        update_json(folder / SETTINGS_FILE, {"added_tokens_decoder": listed | new})


def _add_to_rules(file: Path, tokenizer: PreTrainedTokenizerBase) -> None:
    """Adds the new tokens to tokenizer.json. Ids are given out in order, so those that only other files list go too."""
    rules = json.loads(file.read_bytes())
    added = {key: {"id": key} | _described(token) for key, token in tokenizer.added_tokens_decoder.items()}
    added |= {token["id"]: token for token in rules.get("added_tokens") or ()}
    rules["added_tokens"] = [added[token_id] for token_id in sorted(added)]
    file.write_text(json.dumps(rules, ensure_ascii=False, indent=2), encoding="utf-8")


def _set_pad_token(folder: Path, tokenizer: PreTrainedTokenizerBase, pad_id: int | None) -> None:
    """Makes the tokenizer pad with the token that the model's head skips."""
    token = tokenizer.added_tokens_decoder.get(pad_id)
    if token is None or pad_id == tokenizer.pad_token_id:  # naming an ordinary token would change how texts are split
        return
    # On the left, pads would move the text's positions.
    update_json(folder / SETTINGS_FILE, {"pad_token": token.content, "padding_side": "right"})
    if (folder / "special_tokens_map.json").exists():
        update_json(folder / "special_tokens_map.json", {"pad_token": token.content})


def _described(token: AddedToken) -> dict[str, Any]:
    return {name: getattr(token, name) for name in _TOKEN_FIELDS}
