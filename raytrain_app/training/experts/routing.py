"""What a step does about a mixture's routers: it adds the load-balancing loss, and measures the experts' load."""

from collections.abc import Sequence
from typing import Protocol, cast

import torch
import torch.distributed as dist

from raytrain_app.data.examples import Example
from raytrain_app.model.transforms.experts import fused_experts, routed_layers
from raytrain_app.objectives.outputs import OfOutputs, Outputs
from raytrain_app.objectives.step import Tally
from raytrain_app.training.worker import Worker

_LOAD = "expert_load"  # [layers, experts]: the tokens that each expert was given


class RoutedOutputs(Outputs, Protocol):
    """What a back end that trains mixtures knows of a micro-batch, once the objective has run the model."""

    def expert_load(self) -> torch.Tensor | None:
        """Returns how many tokens each expert was given, [layers, experts], if the experts are fused."""

    def balancing_losses(self) -> torch.Tensor:
        """Returns each example's load-balancing loss: [examples]."""


def with_routing(worker: Worker, loss_of: OfOutputs, step: Sequence[Example], scale: float, tally: Tally) -> OfOutputs:
    """Adds to a loss `scale` times `train.balancing_loss` times the mean of the step's examples' balancing losses."""
    coefficient = worker.job.train.balancing_loss
    if not coefficient and not fused_experts(worker.engine.model):
        return loss_of

    def loss_with_routing(outputs: RoutedOutputs) -> torch.Tensor:
        loss = loss_of(outputs)
        load = outputs.expert_load()
        if load is not None:
            tally.device_totals[_LOAD] = tally.device_totals.get(_LOAD, 0) + load
        if not coefficient:
            return loss
        losses = outputs.balancing_losses()
        is_real = outputs.examples[0].targets > 0  # a rank without examples has a stand-in
        total = losses.sum() * is_real / outputs.context_size
        tally.add("balancing_loss", total.detach().double(), len(losses) * is_real / outputs.context_size)
        return loss + total * (coefficient * scale / len(step))

    return cast(OfOutputs, loss_with_routing)  # a back end whose outputs lack these methods refuses mixtures


def load_metrics(worker: Worker, tally: Tally) -> dict[str, float]:
    """Returns how unevenly the step's tokens were spread over each layer's experts. This is a collective."""
    loads = tally.device_totals.get(_LOAD)
    if loads is None:
        return {}
    with worker.mesh.stopwatch.waiting():
        dist.all_reduce(loads)
    sizes = [experts.num_experts for experts in routed_layers(worker.engine.model)]
    layers = [load[:size] for load, size in zip(loads.cpu().double(), sizes, strict=True)]
    peaks = [float(load.max() / load.mean()) for load in layers]
    return {
        "expert_load": sum(peaks) / len(peaks),
        "expert_load_worst_layer": max(peaks),
        "idle_experts": sum(int((load == 0).sum()) for load in layers) / sum(sizes),
    }
