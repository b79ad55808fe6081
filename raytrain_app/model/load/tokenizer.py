"""Loads a model's tokenizer as a server will load its export, with the tokens that a job adds.

A family's tokenizer class in `transformers` 5 takes the vocabulary from tokenizer.json, and splits text by the
family's own rules. `transformers` 4, `tokenizers` and llama.cpp follow the file. Where the two differ, as for SmolLM2's
digits, training and the export use the generic class, which follows the file too.
"""

import json
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tokenizers import Tokenizer
from tokenizers.models import BPE
from transformers import AutoTokenizer, PreTrainedTokenizerBase, PreTrainedTokenizerFast

from raytrain_app.run.migrations.rules import follows_tokenizer_json

SETTINGS_FILE = "tokenizer_config.json"
RULES_FILE = "tokenizer.json"
GENERIC_CLASS = "PreTrainedTokenizerFast"  # the name that both transformers 4 and 5 know

_STEPS = ("normalizer", "pre_tokenizer")
_TOKEN = "<added>"
_SAMPLE_TEXTS = (
    "   12.5\n\n  7",
    " It's 1234567, HE'LL say (camelCase_name)!\r\n\r\n\tx/y...\n ",
    "Caf\u00e9 cafe\u0301 \ufb01 \u4f60\u597d\u3002\u0645\u0631\u062d\u0628\u0627\u00a0\U0001f642",
    f"a{_TOKEN}b{_TOKEN} c {_TOKEN}\nd",
)


class BaseTokenizer(NamedTuple):
    tokenizer: PreTrainedTokenizerBase
    changed_settings: dict[str, Any]  # what tokenizer_config.json needs, for `AutoTokenizer` to give this tokenizer


def load_tokenizer(
    folder: Path, added_tokens: Sequence[str], trust_remote_code: bool, tokenisation: int
) -> PreTrainedTokenizerBase:
    """Returns the tokenizer in `folder`. `tokenisation` is the version of the rules that the run began under."""
    tokenizer = load_base_tokenizer(folder, trust_remote_code, tokenisation).tokenizer
    known = tokenizer.get_added_vocab()  # adding one of these again would stop it being special
    new = [token for token in added_tokens if token not in known]
    if new:
        tokenizer.add_tokens(new)
    return tokenizer


def load_base_tokenizer(folder: Path, trust_remote_code: bool, tokenisation: int) -> BaseTokenizer:
    """Returns the tokenizer without the job's tokens."""
    of_family = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
    unchanged = BaseTokenizer(of_family, {})
    if (
        not follows_tokenizer_json(tokenisation)
        or not (folder / RULES_FILE).exists()
        or not _has_replaceable_class(of_family)
    ):
        return unchanged
    settings = read_settings(folder)
    rules = json.loads((folder / RULES_FILE).read_bytes())
    if _splits_by(of_family, rules) or _overrides_rules(settings, rules):
        return unchanged
    changes = _generic_settings(of_family, settings)
    generic = _loaded_with(folder, settings | changes, trust_remote_code)
    # For some model types, `AutoTokenizer` ignores the class that the settings name, and so would a server.
    if not _splits_by(generic, rules) or _special_ids(generic) != _special_ids(of_family):
        return unchanged
    return BaseTokenizer(generic, changes)


def read_settings(folder: Path) -> dict[str, Any]:
    file = folder / SETTINGS_FILE
    return json.loads(file.read_bytes()) if file.exists() else {}


def _has_replaceable_class(tokenizer: PreTrainedTokenizerBase) -> bool:
    """Tells whether the class is a family's own, and neither the model's code nor one that writes language codes."""
    is_of_a_family = type(tokenizer).__module__.startswith("transformers.models.")
    return is_of_a_family and isinstance(tokenizer, PreTrainedTokenizerFast) and not hasattr(tokenizer, "src_lang")


def _overrides_rules(settings: dict[str, Any], rules: dict[str, Any]) -> bool:
    """Tells whether tokenizer_config.json contradicts tokenizer.json on purpose, in a way that every release obeys."""
    in_settings_and_rules = (
        (settings.get("do_lower_case"), (rules.get("normalizer") or {}).get("lowercase")),
        (settings.get("add_prefix_space"), (rules.get("pre_tokenizer") or {}).get("add_prefix_space")),
    )
    return any(None not in (setting, rule) and setting != rule for setting, rule in in_settings_and_rules)


def _splits_by(tokenizer: PreTrainedTokenizerBase, rules: dict[str, Any]) -> bool:
    """Tells whether the tokenizer normalises and splits text as tokenizer.json does."""
    steps_only = json.loads(Tokenizer(BPE()).to_str()) | {step: rules.get(step) for step in _STEPS}
    return _pieces(tokenizer.backend_tokenizer) == _pieces(Tokenizer.from_str(json.dumps(steps_only)))


def _pieces(backend: Tokenizer) -> list[tuple[list[int], list[int | None]]]:
    """Returns the bytes that the sample texts become before any merge, and the piece that each byte belongs to."""
    bytewise = Tokenizer(BPE({f"<0x{byte:02X}>": byte for byte in range(256)}, [], byte_fallback=True))
    for step in _STEPS:
        setattr(bytewise, step, getattr(backend, step))
    bytewise.add_special_tokens([_TOKEN])
    return [(encoded.ids, encoded.word_ids) for encoded in map(bytewise.encode, _SAMPLE_TEXTS)]


def _generic_settings(of_family: PreTrainedTokenizerBase, settings: dict[str, Any]) -> dict[str, Any]:
    """Returns the settings that name the generic class, and spell out the defaults of the family's class."""
    defaults: dict[str, Any] = {name: str(token) for name, token in of_family.special_tokens_map.items()}
    defaults["model_input_names"] = list(of_family.model_input_names)
    if of_family.padding_side != PreTrainedTokenizerFast.padding_side:
        defaults["padding_side"] = of_family.padding_side
    return {"tokenizer_class": GENERIC_CLASS} | {key: value for key, value in defaults.items() if key not in settings}


def _loaded_with(folder: Path, settings: dict[str, Any], trust_remote_code: bool) -> PreTrainedTokenizerBase:
    with tempfile.TemporaryDirectory() as scratch:
        for file in folder.absolute().iterdir():
            if file.name != SETTINGS_FILE:
                Path(scratch, file.name).symlink_to(file)
        Path(scratch, SETTINGS_FILE).write_text(json.dumps(settings))
        tokenizer = AutoTokenizer.from_pretrained(scratch, trust_remote_code=trust_remote_code)
    tokenizer.name_or_path = str(folder)
    return tokenizer


def _special_ids(tokenizer: PreTrainedTokenizerBase) -> tuple[dict[str, int], list[int]]:
    """Returns the added tokens, and those that are put around any text."""
    return tokenizer.get_added_vocab(), tokenizer("").input_ids
