"""Tests the grouped matmul on a device, and raytrain's load-balancing loss against the model's own."""

from typing import Any

import torch
from transformers import PretrainedConfig, PreTrainedModel

from raytrain_app.data.examples import Example
from raytrain_app.errors import first_line
from raytrain_app.model.kinds import kind_of
from raytrain_app.model.loss.root import ModelWithLoss
from raytrain_app.model.transforms.experts.products import grouped_linear
from raytrain_app.model.verify.packing import seeded_on_one_thread, small_copy, trial_examples

_CPU = torch.device("cpu")
_ROWS_BY_EXPERT = (0, 37, 1, 0, 0, 150, 16, 0)
_SIZES = (64, 96)  # of an expert's matrix
_TOLERANCE = 0.03  # relative; bf16 rounding gives under 0.01
_RESULTS = ("output", "input gradient", "weight gradient")


def grouped_fault(device: torch.device, dtype: torch.dtype) -> str | None:
    """Returns why the grouped matmul can't be trusted on this device, or None if it can. Some experts get no rows."""
    try:
        with torch.enable_grad():
            return _grouped_difference(device, dtype, False) or _grouped_difference(device, dtype, True)
    except Exception as error:  # another release's kernel may not even take our arguments
        return first_line(error)


def _grouped_difference(device: torch.device, dtype: torch.dtype, is_in_by_out: bool) -> str | None:
    generator = torch.Generator().manual_seed(0)
    total = sum(_ROWS_BY_EXPERT)
    inner, outer = _SIZES if is_in_by_out else _SIZES[::-1]
    shapes = ((total, inner), (len(_ROWS_BY_EXPERT), *_SIZES), (total, outer))
    rows, weights, upstream = (torch.randn(shape, generator=generator).to(device, dtype) for shape in shapes)
    inputs = (rows.requires_grad_(), weights.requires_grad_())
    ends = torch.tensor(_ROWS_BY_EXPERT, device=device).cumsum(0, dtype=torch.int32)
    actual = grouped_linear(rows, weights, ends, is_in_by_out)
    matrices = weights if is_in_by_out else weights.mT
    by_expert = zip(rows.split(_ROWS_BY_EXPERT), matrices, strict=True)
    expected = torch.cat([own.float() @ matrix.float() for own, matrix in by_expert]).to(dtype)
    results = [(output, *torch.autograd.grad(output, inputs, upstream)) for output in (actual, expected)]
    for what, tested, reference in zip(_RESULTS, *results, strict=True):
        if not (tested - reference).float().norm() <= _TOLERANCE * reference.float().norm():
            return f"its {what} differs from a loop's"
    return None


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
