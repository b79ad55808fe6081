"""Measures, in a dry run, the bytes of the rows that each block sends to its experts."""

from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from raytrain_app.model.transforms.experts import fused_experts, is_given_every_token
from raytrain_app.model.transforms.experts.group import RunExperts
from raytrain_app.planning.estimates.dry_run import Record

ROUTED = "routed"  # the figure's name


@dataclass(frozen=True)
class _MeasuringGroup:
    """Stands in for an `ExpertGroup`, and records the rows in place of sending them."""

    record: Record

    def run(self, rows: Tensor, counts: Tensor, run_local: RunExperts) -> Tensor:
        self.record(ROUTED, rows.nbytes)
        return run_local(rows, counts)


def watch_experts(model: PreTrainedModel, record: Record, stack: ExitStack) -> None:
    def choose_first_experts(experts: Any, args: tuple[Tensor]) -> Tensor:
        """Makes the first experts' rows non-zero. Placeholder weights zero them all, as if no expert were chosen."""
        rows = args[0]
        chosen = model.config.get_text_config().num_experts_per_tok
        is_chosen = torch.arange(len(rows)) < len(rows) // experts.num_experts * chosen
        return rows + is_chosen[:, None]

    for experts in fused_experts(model).values():
        experts.group = _MeasuringGroup(record)
        if is_given_every_token(experts):
            stack.enter_context(experts.register_forward_pre_hook(choose_first_experts))
