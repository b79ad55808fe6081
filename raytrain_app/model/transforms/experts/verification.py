"""Tests raytrain's load-balancing loss against the model's own, on a narrow copy with random weights."""

from typing import Any

import torch
from transformers import PretrainedConfig, PreTrainedModel

from raytrain_app.data.examples import Example
from raytrain_app.errors import first_line
from raytrain_app.model.kinds import kind_of
from raytrain_app.model.loss.root import ModelWithLoss
from raytrain_app.model.verify.packing import seeded_on_one_thread, small_copy, trial_examples

_CPU = torch.device("cpu")


def why_not_balanced(config: PretrainedConfig, trust_remote_code: bool) -> str | None:
    """Returns why raytrain's load-balancing loss is not known to be the model's own, or None if it is."""
    with seeded_on_one_thread():
        try:
            model = small_copy(config, trust_remote_code)
            example = trial_examples(model.config)[0]
            expected = own_balancing_loss(model, example)
            if not isinstance(expected, torch.Tensor):
                return "this model has no load-balancing loss"
            root = ModelWithLoss(model, packed=False)
            collate = kind_of(model.config).collator(model.config, _CPU, packed=False)
            batch = collate([example])
            root.records_routers = True
            root(batch)
            is_same = torch.allclose(root.balancing_losses(batch), expected.float(), rtol=1e-5)
        except Exception as error:  # whatever the model's own code raises
            return f"this model's load-balancing loss could not be tested ({first_line(error)})"
    return None if is_same else "this model's load-balancing loss has another formula than the one raytrain knows"


def own_balancing_loss(model: PreTrainedModel, example: Example) -> Any:
    """Returns the auxiliary loss of the model's own forward pass on this example alone, if it has one."""
    tokens = torch.tensor(example.input_ids).long()[None]
    return getattr(model(input_ids=tokens, use_cache=False, output_router_logits=True), "aux_loss", None)
