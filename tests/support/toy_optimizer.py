"""A whole optimizer in one file: SGD with momentum."""

import torch

from raytrain_app.config.registry import OPTIMIZERS

OPTIMIZERS["momentum"] = f"{__name__}:Momentum"


class Momentum:
    name = "SGD with momentum"

    def rule_for(self, shape, role):
        return self

    def build(self, groups):
        return torch.optim.SGD(groups, momentum=0.9)

    def initial_state(self, parameter):
        return {"momentum_buffer": torch.zeros_like(parameter)}
