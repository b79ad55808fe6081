"""Shrinks a config by what its keys are called, so that a copy of the model can be tried in seconds."""

import copy
import math
import re
from collections.abc import Collection, Iterator
from enum import IntEnum

from transformers import PretrainedConfig

from raytrain_app.model.kinds import kind_of

VOCABULARY = 96
_HEADS = 4
_HIDDEN = 64
_EXPERTS = 8
_FIRST_LAYERS = 8
_TOWER_LAYERS = 2
_EXPERT_COUNTS = re.compile(r"^(moe_)?n(um)?_(routed_|local_)?experts$")
_CEILINGS = {
    r"vocab_size": VOCABULARY,
    r"_token_id$": 1,
    r"intermediate_size|^hidden_dim$|ffn_dim|ffn_hidden_size|^d_ff$|^n_inner$|_lora_rank$": 16,
    # Shorter than the rows, so that a window which exists only in the model's mask shows.
    r"(^|_)(sliding_window|window_size|chunk_size|floor_scale|index_topk)$": 5,
    r"soft_?cap": 0.5,
    r"^initializer_range$": 0.03,
}
# Other sizes may depend on these, so a model that does not run with them gets another try without.
_FURTHER_CEILINGS = {
    r"^num_experts_per_tok(en)?$|^(moe_|top_k_)(top_?k|k|experts)$|^n_groups?$|^mamba_n_?groups$": 2,
    r"^topk_group$": 1,
    r"state_size$|d_state$|^linear_.*head_dim$|^moe_latent_size$": 16,
    r"^linear_num_key_heads$": 2,
    r"^linear_num_(value_)?heads$": 4,
}
# These are in proportion to the hidden size.
_WIDTHS = re.compile(
    r"^mamba_(n_heads|num_heads|d_ssm)$|^n_mamba_heads$|^lru_width$|^(cross_)?attention_hidden_size$|^embedding_size$"
)


class ShrinkLevel(IntEnum):
    """How far a config is shrunk. Each level includes those below it, and is less likely to give a model that runs."""

    HEADS = 0  # the number of attention heads, and `_CEILINGS`
    INNER_SIZES = 1  # the sizes that others may depend on, and the towers' depth
    HIDDEN_SIZE = 2


def narrow_configs(config: PretrainedConfig, expert_parts: int = 1) -> Iterator[PretrainedConfig]:
    """Yields narrow copies, the smallest first. They keep every layer, and the head size, on which much else depends.

    Their experts can be divided into `expert_parts`, if the model's can.
    """
    kind = kind_of(config)
    for level in sorted(ShrinkLevel, reverse=True):
        narrow = _narrowed(config, level, math.lcm(_EXPERTS, expert_parts), kind.sizes_kept_in_trials)
        kind.finish_narrow_config(narrow, config, shrink_depth=level >= ShrinkLevel.INNER_SIZES)
        yield narrow


def shallow(config: PretrainedConfig, layers: int = _FIRST_LAYERS) -> PretrainedConfig | None:
    """Returns the config with its first layers only, or None if it has no more."""
    config = copy.deepcopy(config)
    text = config if config.is_encoder_decoder else config.get_text_config()
    return config if _cut_layers(text, layers) else None


def _cut_layers(config: PretrainedConfig, kept: int) -> bool:
    key = next((key for key in ("num_hidden_layers", "depth") if key in vars(config)), "")
    layers = vars(config).get(key)
    if not isinstance(layers, int) or layers <= kept:
        return False
    by_layer = {name: value for name, value in vars(config).items() if isinstance(value, list) and len(value) == layers}
    vars(config).update({name: value[:kept] for name, value in by_layer.items()})
    setattr(config, key, kept)
    return True


def _narrowed(config: PretrainedConfig, level: ShrinkLevel, experts: int, kept: Collection[str]) -> PretrainedConfig:
    config = copy.deepcopy(config)
    config.architectures = None
    for name in config.sub_configs:
        part = getattr(config, name)
        if part is not None:
            setattr(config, name, _narrowed(part, level, experts, kept))
            if level >= ShrinkLevel.INNER_SIZES and re.search("vision|audio", name):  # packing leaves a tower as it is
                _cut_layers(getattr(config, name), _TOWER_LAYERS)
    if hasattr(getattr(config, "vision_config", None), "out_hidden_size"):
        config.vision_config.out_hidden_size = config.get_text_config().hidden_size
    _narrow_hidden_size(config, level)
    ceilings = dict(_CEILINGS)
    if level >= ShrinkLevel.INNER_SIZES:
        ceilings |= _FURTHER_CEILINGS | {_EXPERT_COUNTS.pattern: experts}
    for name, value in list(vars(config).items()):
        for pattern, ceiling in ceilings.items():
            if type(value) in (int, float) and value > ceiling and re.search(pattern, name) and name not in kept:
                setattr(config, name, ceiling)
    return config


def _narrow_hidden_size(config: PretrainedConfig, level: ShrinkLevel) -> None:
    if "num_attention_heads" in (getattr(config, "per_layer_attributes", None) or ()):
        return
    heads = getattr(config, "num_attention_heads", None)
    hidden = getattr(config, "hidden_size", None)
    if not isinstance(hidden, int):
        return
    narrow = hidden
    if isinstance(heads, int) and heads > _HEADS:
        key_heads = getattr(config, "num_key_value_heads", None)
        if key_heads:
            config.num_key_value_heads = _HEADS if key_heads == heads else min(key_heads, 2)
        config.num_attention_heads = _HEADS
        narrow = hidden // heads * _HEADS
        if vars(config).get("decoder_attention_heads") == heads:
            config.decoder_attention_heads = _HEADS
    heads_follow_hidden_size = heads is not None and not vars(config).get("head_dim")
    if level == ShrinkLevel.HIDDEN_SIZE and not heads_follow_hidden_size:
        narrow = min(narrow, _HIDDEN)
    config.hidden_size = narrow
    if level == ShrinkLevel.HEADS:
        return
    for name, value in list(vars(config).items()):
        if isinstance(value, int) and (_WIDTHS.search(name) or (name == "num_heads" and heads is None)):
            setattr(config, name, max(1, value * narrow // hidden))
