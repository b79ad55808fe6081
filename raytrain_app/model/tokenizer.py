"""Loads a model's tokenizer, with the tokens that a job adds."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer


def load_tokenizer(folder: Path, added_tokens: Sequence[str], trust_remote_code: bool, tokenisation: int) -> Any:
    """Returns the tokenizer in `folder`. `tokenisation` is the version of the rules that the run began under."""
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
    known = tokenizer.get_added_vocab()  # adding one of these again would stop it being special
    if new := [token for token in added_tokens if token not in known]:
        tokenizer.add_tokens(new)
    return tokenizer
