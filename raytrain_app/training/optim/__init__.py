"""Optimizers and the learning rate. `config/registry.py` lists the optimizers."""

from pkgutil import resolve_name
from typing import Any, Literal, Protocol

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from raytrain_app.config.registry import OPTIMIZERS
from raytrain_app.config.schema.train import OptimizerSection, optimizer_settings
from raytrain_app.model.parts import blocks

# A hidden parameter is the matrix of a linear layer inside a block, or a stack of experts' matrices.
Role = Literal["hidden", "embedding", "other"]


class Optimizer(Protocol):
    """An update rule. The back end shards, clips, saves and restores around it.

    Its constructor takes the keys of `train.optimizer` that the job sets, other than `kind`.
    """

    name: str  # for the model card

    def rule_for(self, shape: torch.Size, role: Role) -> "Optimizer":
        """Returns the rule that updates such a parameter: this one, or another that equals itself from call to call."""

    def build(self, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
        """Returns a torch optimizer. Each group has `params`, `weight_decay` and the run's `precision`.

        It gets `lr` before every step.
        """

    def initial_state(self, parameter: torch.Tensor) -> dict[str, torch.Tensor]:
        """Returns a parameter's state before the first step. These names are the checkpoint's keys."""


def optimizer_for(setting: str | OptimizerSection) -> Optimizer:
    settings = optimizer_settings(setting)
    return resolve_name(OPTIMIZERS[settings.kind])(**settings.model_dump(exclude={"kind"}, exclude_defaults=True))


def rules_by_name(optimizer: Optimizer, model: nn.Module) -> dict[str, Optimizer]:
    """Returns the rule of each trained parameter."""
    roles: dict[torch.Tensor, Role] = {}
    for block in blocks(model):
        for name, parameter in block.named_parameters():
            is_linear = isinstance(block.get_submodule(name.rpartition(".")[0]), nn.Linear | Conv1D)
            if (parameter.ndim == 2 and is_linear) or (parameter.ndim == 3 and "experts" in name):
                roles[parameter] = "hidden"
    for module in model.modules():
        if isinstance(module, nn.Embedding):
            roles[module.weight] = "embedding"
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    return {name: optimizer.rule_for(each.shape, roles.get(each, "other")) for name, each in trained.items()}


def state_bytes(optimizer: Optimizer, model: nn.Module) -> int:
    """Returns the size of the whole optimizer state, without its step counters."""
    rules = rules_by_name(optimizer, model).items()
    states = (rule.initial_state(torch.empty(model.get_parameter(name).shape, device="meta")) for name, rule in rules)
    return sum(tensor.nbytes for state in states for tensor in state.values() if tensor.ndim)
