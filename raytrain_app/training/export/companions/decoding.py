"""Removes the generation settings that would make a server's greedy reply differ from the one that the run scored.

Sampling settings stay, because a request overrides them with a temperature of 0. So do the lists of banned tokens,
which keep a sampler away from tokens that are not text.
"""

from collections.abc import Mapping
from typing import Any

_PENALTIES = (
    "repetition_penalty",
    "encoder_repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
    "no_repeat_ngram_size",
    "encoder_no_repeat_ngram_size",
    "sequence_bias",
    "guidance_scale",
)
_LENGTH_RULES = ("min_length", "min_new_tokens", "exponential_decay_length_penalty")
_FORCED_TOKENS = ("forced_bos_token_id", "forced_eos_token_id", "forced_decoder_ids", "force_words_ids")
_SEARCH = (
    "num_beams",
    "num_beam_groups",
    "num_return_sequences",
    "diversity_penalty",
    "length_penalty",
    "early_stopping",
    "penalty_alpha",
    "dola_layers",
)
_DECODING_RULES = frozenset(_PENALTIES + _LENGTH_RULES + _FORCED_TOKENS + _SEARCH)


def without_decoding_rules(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the contents of a generation_config.json without its penalties, forced tokens and beam search."""
    return {key: value for key, value in settings.items() if key not in _DECODING_RULES}
