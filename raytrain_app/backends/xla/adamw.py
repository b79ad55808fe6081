"""AdamW as one graph that is the same at every step.

torch's AdamW traces the rate and bias corrections as constants or, if `capturable`, divides by a rate that may be 0.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch_xla

from raytrain_app.backends.xla.clock import Clock
from raytrain_app.backends.xla.devices import Devices
from raytrain_app.backends.xla.loading import Loaded
from raytrain_app.config.schema.train import TrainSection, optimizer_settings
from raytrain_app.training.engine import State, T

_MOMENTS = ("exp_avg", "exp_avg_sq")


class TracedAdamW:
    def __init__(self, loaded: Loaded, train: TrainSection, devices: Devices, clock: Clock) -> None:
        def zeros() -> dict[str, torch.Tensor]:
            return {name: devices.weight(torch.zeros(weight.master.shape)) for name, weight in trained.items()}

        trained = loaded.trained
        self.trained = trained
        self._loaded = loaded
        self._weight_decay = train.weight_decay
        self._devices = devices
        self._clock = clock
        self._settings = optimizer_settings(train.optimizer)
        # The gradients always exist, in fp32, so a step's first micro-batch has the same graph as the rest.
        self.gradients = zeros()
        self.moments = {kind: zeros() for kind in _MOMENTS}
        self._steps = 0

    @torch.no_grad()
    def collect(self) -> None:
        """Adds the last backward pass's gradients to the fp32 sums."""
        for name, weight in self.trained.items():
            if weight.working.grad is not None:
                self.gradients[name] += weight.working.grad.float()
                weight.working.grad = None

    @torch.no_grad()
    def sum_of_squares(self) -> torch.Tensor:
        """Sums by rows, then in float64 on the host, since one long fp32 sum loses the fourth digit.

        Every host gets the sum over all devices, and the loop adds up what the workers return.
        """
        with self._clock.tracing():
            rows = [gradient.square().sum(-1) for gradient in self.gradients.values()]
            sums = torch.stack([row_sums.sum() for row_sums in rows])
        torch_xla.sync()
        return sums.cpu().double().sum() / self._devices.share.hosts

    @torch.no_grad()
    def step(self, gradient_factor: float, learning_rate: float) -> None:
        self._steps += 1
        betas = self._settings.betas
        first, second = (1 - beta**self._steps for beta in betas)
        numbers = [
            gradient_factor,
            1 - learning_rate * self._weight_decay,
            learning_rate / first,
            math.sqrt(second),
        ]
        with self._clock.tracing():
            factor, decay, rate, correction = torch.tensor(numbers).to(torch_xla.device())
            for name, weight in self.trained.items():
                gradient = self.gradients[name] * factor
                mean, square = (self.moments[kind][name] for kind in _MOMENTS)
                mean.mul_(betas[0]).add_(gradient * (1 - betas[0]))
                square.mul_(betas[1]).add_(gradient * gradient * (1 - betas[1]))
                if weight.master.ndim > 1:
                    weight.master.mul_(decay)
                weight.master.sub_(rate * mean / (square.sqrt() / correction + self._settings.eps))
                if weight.working is not weight.master:
                    weight.working.copy_(weight.master.to(weight.working.dtype))
            self._loaded.statistics.commit()

    def zero_grad(self) -> None:
        """Zeroes the gradients, and ends the update's graph."""
        with self._clock.tracing():
            for gradient in self.gradients.values():
                self._devices.keep_as_weight(gradient.zero_())
        torch_xla.sync()

    def state(self, copy: bool = False) -> State:
        """Returns a copy of this host's part of the state."""
        return self._state(self._devices.part, ("model", "optimizer"))

    @torch.no_grad()
    def restore(self, fill: Callable[[State], T | None], parts: Sequence[str]) -> T | None:
        state = self._state(self._devices.empty_part, parts)
        found = fill(state)
        if found is None:
            return None
        for name, value in state.get("model", {}).items():
            if name in self._loaded.running_statistics:
                self._loaded.running_statistics[name].copy_(value.to(torch_xla.device()))
                continue
            self.trained[name].assign(partial(self._devices.weight_of, value))
        for name, values in state.get("optimizer", {}).items():
            self._steps = max(self._steps, int(values["step"]))
            for kind in _MOMENTS:
                self.moments[kind][name] = self._devices.weight_of(values[kind], torch.float32)
        torch_xla.sync()
        return found

    def _state(self, on_host: Callable[[torch.Tensor], torch.Tensor], parts: Sequence[str]) -> State:
        def of_optimizer(name: str) -> State:
            moments = {kind: on_host(self.moments[kind][name]) for kind in _MOMENTS}
            return {"step": torch.tensor(float(self._steps)), **moments}

        makers: State = {"model": lambda name: on_host(self.trained[name].master), "optimizer": of_optimizer}
        state = {part: {name: makers[part](name) for name in self.trained} for part in parts}
        state["model"] |= {name: value.cpu() for name, value in self._loaded.running_statistics.items()}
        return state
