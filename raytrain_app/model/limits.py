"""The longest example that a model can take."""

from dataclasses import dataclass
from typing import Literal

from transformers import PretrainedConfig

from raytrain_app.model.kinds import kind_of

UNLIMITED = 1 << 20


@dataclass(frozen=True)
class PositionLimit:
    """A limit in tokens. A `usual` limit may be exceeded; the others may not, for the reason in `why`."""

    tokens: int
    kind: Literal["usual", "learned", "rescaled"]
    why: str


def position_limit(config: PretrainedConfig) -> PositionLimit:
    config = config.get_text_config()
    positions = getattr(config, "max_position_embeddings", None) or 0
    rope = getattr(config, "rope_parameters", None) or {}
    for parameters in [rope, *(by_layer for by_layer in rope.values() if isinstance(by_layer, dict))]:
        kind = parameters.get("rope_type", "")
        if "dynamic" in kind or kind == "longrope":
            tokens = parameters["original_max_position_embeddings"] if kind == "longrope" else positions
            why = f"past {tokens} tokens, {kind} RoPE rescales by the longest example in a pack"
            return PositionLimit(tokens, "rescaled", why)
    if positions > 0 and not rope:
        positions -= kind_of(config).reserved_positions(config)
        return PositionLimit(positions, "learned", f"the model has {positions} positions")
    tokens = positions if rope else getattr(config, "n_positions", None)
    return PositionLimit(tokens or UNLIMITED, "usual", "the model's own length")
