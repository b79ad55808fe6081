"""Torch optimizers over this rank's shards, and the copy of their state that a checkpoint is written from."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from transformers import PreTrainedModel

from raytrain_app.model.transforms.batch_norm import StepStatistics, running_statistics
from raytrain_app.parallel.compat import multiply_all, pytree, sharded_like
from raytrain_app.parallel.mesh import Mesh
from raytrain_app.parallel.sharding import as_sharded, local_shard, sum_of_squares, with_all_experts
from raytrain_app.training.engine import State, T
from raytrain_app.training.optim import Optimizer, rules_by_name

_ALIGNMENT = 64


class FsdpOptimizer:
    def __init__(
        self,
        model: PreTrainedModel,
        optimizer: Optimizer,
        weight_decay: float,
        precision: str,
        mesh: Mesh,
        statistics: StepStatistics | None = None,
    ) -> None:
        self._mesh = mesh
        self._statistics = statistics
        self._running = running_statistics(model) if statistics else {}
        rules = rules_by_name(optimizer, model)
        self._named: dict[str, Any] = {name: as_sharded(model.get_parameter(name), mesh) for name in rules}
        sharded_of = {model.get_parameter(name): sharded for name, sharded in self._named.items()}
        self._in_place = {own: sharded for own, sharded in sharded_of.items() if own is not sharded}
        self.parameters = list(self._named.values())
        self._built: list[torch.optim.Optimizer] = []
        self._rules: dict[str, tuple[Optimizer, torch.optim.Optimizer]] = {}
        for name, rule in rules.items():
            if name not in self._rules:
                kind = (rule, self._named[name].device_mesh)  # divided experts have a mesh of their own
                named = {other: p for other, p in self._named.items() if (rules[other], p.device_mesh) == kind}
                groups = [
                    {"params": [p for p in named.values() if p.ndim > 1], "weight_decay": weight_decay},
                    {"params": [p for p in named.values() if p.ndim <= 1], "weight_decay": 0.0},
                ]
                self._built.append(rule.build([group | {"precision": precision} for group in groups]))
                self._rules |= dict.fromkeys(named, (rule, self._built[-1]))
        self._buffer: torch.Tensor | None = None  # for staging: allocated by the first save, and then reused

    def sum_of_squares(self) -> torch.Tensor:
        """Returns the gradients' squared norm. Divided experts may have fewer replicas, and then count for more."""
        for own, sharded in self._in_place.items():  # an unused parameter gets zeros, as it does from FSDP
            sharded.grad = sharded_like(torch.zeros_like(own) if own.grad is None else own.grad, sharded)
            own.grad = None
        by_replicas = defaultdict(list)
        for gradient in self._gradients():
            by_replicas[gradient.device_mesh.size(0)].append(gradient)
        replicas = self._mesh.layout.replicas
        sums = [sum_of_squares(each) * (replicas / count) for count, each in by_replicas.items()]
        return torch.stack(sums).sum()

    def step(self, gradient_factor: float, learning_rate: float) -> None:
        if gradient_factor != 1:
            multiply_all([local_shard(gradient) for gradient in self._gradients()], gradient_factor)
        self._states()
        for optimizer in self._built:
            for group in optimizer.param_groups:
                group["lr"] = learning_rate
            optimizer.step()
        if self._statistics:
            self._statistics.commit()

    def zero_grad(self) -> None:
        for optimizer in self._built:
            optimizer.zero_grad()

    def state(self, copy: bool = False) -> State:
        live = {
            "model": {name: parameter.detach() for name, parameter in self._named.items()} | self._running,
            "optimizer": {name: dict(state) for name, state in self._states().items()},
        }
        live = pytree.tree_map(partial(with_all_experts, mesh=self._mesh), live)
        return self._stage(live) if copy else live

    def restore(self, fill: Callable[[State], T | None], parts: Sequence[str]) -> T | None:
        return fill({part: live for part, live in self.state().items() if part in parts})

    def _states(self) -> dict[str, dict[str, torch.Tensor]]:
        """Returns each parameter's state, and makes any that does not exist yet."""
        states = {}
        for name, parameter in self._named.items():
            rule, optimizer = self._rules[name]
            if not optimizer.state[parameter]:
                optimizer.state[parameter] = rule.initial_state(parameter)
            states[name] = optimizer.state[parameter]
        return states

    def _gradients(self) -> list[Any]:
        return [parameter.grad for parameter in self.parameters if parameter.grad is not None]

    def _stage(self, state: State) -> State:
        """Copies the state into CPU memory, pinned if the state is on a GPU. The next call overwrites the copy."""
        tensors, structure = pytree.tree_flatten(state)
        shards = [local_shard(tensor) for tensor in tensors]
        starts = [0, *accumulate(shard.nbytes + -shard.nbytes % _ALIGNMENT for shard in shards)]
        gpu = next((shard.device for shard in shards if shard.is_cuda), None)
        if self._buffer is None:
            self._buffer = torch.empty(starts[-1], dtype=torch.uint8)
            if gpu:
                _pin(self._buffer, gpu)
        copies = []
        for tensor, shard, start in zip(tensors, shards, starts, strict=False):
            # Each copy gets a storage of its own size, or torch would copy it again before writing it.
            storage = self._buffer.untyped_storage()[start : start + shard.nbytes]
            copy = torch.empty(0, dtype=shard.dtype).set_(storage).view(shard.shape)
            copy.copy_(shard, non_blocking=True)
            copies.append(sharded_like(copy, tensor))
        if gpu:
            torch.cuda.current_stream(gpu).synchronize()
        return pytree.tree_unflatten(copies, structure)


def _pin(buffer: torch.Tensor, gpu: torch.device) -> None:
    """Pins the buffer in place, since `pin_memory` would round its size up to a power of two."""
    runtime = torch.cuda.cudart()
    if int(runtime.cudaHostRegister(buffer.data_ptr(), buffer.nbytes, 0)):  # refused, so copies are only slower
        with suppress(RuntimeError):  # the next kernel reports CUDA's error, and so clears it
            torch.ones(1, device=gpu)
    else:
        weakref.finalize(buffer, runtime.cudaHostUnregister, buffer.data_ptr()).atexit = False
