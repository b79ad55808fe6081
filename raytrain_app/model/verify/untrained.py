"""Finds tokens whose embeddings were never trained. LoRA freezes embeddings, so it can't teach their use."""

from collections.abc import Sequence

import torch

from raytrain_app.model.load.base import Base

# Rows that got no gradient of their own stay at zero or move as one. In SmolLM2-135M the turn tokens lie within
# 0.02 of a typical row's length from another row; once trained, in SmolLM2-135M-Instruct, 0.12.
_NEAR = 0.06
_ROWS_AT_ONCE = 1024


def untrained_tokens(base: Base, tokens: Sequence[int]) -> list[int]:
    """Returns those of the tokens whose row in the embeddings or the head is close to zero or to another row."""
    ends = (base.model.get_input_embeddings(), base.model.get_output_embeddings())
    tables = {name: p for name, p in base.model.named_parameters() if any(p is end.weight for end in ends if end)}
    if not tokens:
        return []
    flagged = torch.zeros(len(tokens), dtype=torch.bool)
    for name, table in tables.items():
        rows = torch.cat([base.weights.read(name, slice(token, token + 1)) for token in tokens]).float()
        nearest = rows.norm(dim=1)
        lengths = []
        for start in range(0, len(table), _ROWS_AT_ONCE):
            others = base.weights.read(name, slice(start, start + _ROWS_AT_ONCE)).float()
            is_itself = torch.tensor(tokens)[:, None] == torch.arange(start, start + len(others))
            nearest = nearest.minimum(torch.cdist(rows, others).masked_fill(is_itself, torch.inf).amin(1))
            lengths.append(others.norm(dim=1))
        flagged |= nearest < _NEAR * torch.cat(lengths).median()
    return [token for token, is_flagged in zip(tokens, flagged.tolist(), strict=True) if is_flagged]
