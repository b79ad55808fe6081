"""The model on the devices: filled one tensor at a time, then wrapped in FSDPv2."""

import copy
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch_xla
from torch import nn
from torch_xla.experimental.spmd_fully_sharded_data_parallel import SpmdFullyShardedDataParallel
from torch_xla.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from raytrain_app.backends.xla.batch_norm import TracedStatistics
from raytrain_app.backends.xla.devices import Devices
from raytrain_app.config.resolved import Execution
from raytrain_app.model.load.base import DTYPES, Base
from raytrain_app.model.parts import blocks
from raytrain_app.model.transforms import transformed
from raytrain_app.model.transforms.base import Build, Purpose
from raytrain_app.model.transforms.batch_norm import running_statistics
from raytrain_app.model.transforms.units import fsdp_units, recomputed
from raytrain_app.parallel.compat import pytree
from raytrain_app.training.spec import RunSpec


@dataclass(frozen=True)
class Trained:
    """A weight in mixed precision: the model computes with a copy of the fp32 master. In fp32 they are one tensor."""

    master: torch.Tensor
    working: nn.Parameter

    def assign(self, value_in: Callable[[torch.dtype], torch.Tensor]) -> None:
        for tensor in dict.fromkeys((self.master, self.working)):
            tensor.data = value_in(tensor.dtype)


@dataclass(frozen=True)
class Loaded:
    running: PreTrainedModel  # on the devices, and wrapped
    plain: PreTrainedModel  # on the meta device, with none of the names that wrapping adds
    trained: dict[str, Trained]
    statistics: TracedStatistics
    running_statistics: dict[str, torch.Tensor]  # those that training changes


def load(spec: RunSpec, execution: Execution, devices: Devices) -> Loaded:
    method = spec.tuning_method
    base = Base.of(spec.source)
    dtype = DTYPES[execution.precision]
    model = base.model
    model.set_attn_implementation("eager")  # SDPA's masks are chosen by reading the batch, which stops the tracing
    transformed(Build(Purpose.WHOLE, model, spec.source, method, dtype))
    units = fsdp_units(model, execution.wrap)
    layers = blocks(model)
    base.fill_buffers(dict(model.named_buffers(remove_duplicate=False)), torch.device("cpu"), dtype)
    plain = copy.deepcopy(model)

    filled = {}
    trained = {}
    for name, empty in model.named_parameters():
        value = method.initial_value(base, name, empty, slice(None))
        working = nn.Parameter(devices.weight(value.to(dtype)), empty.requires_grad)
        filled[empty] = working
        if empty.requires_grad:
            master = working if dtype == torch.float32 else devices.weight(value.float())
            trained[name] = Trained(master, working)
    for module in model.modules():  # `model.to` would untie weights
        for name, empty in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            module.register_parameter(name, filled[empty])
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, buffer.to(torch_xla.device()))

    uses_batch = spec.job.model.batch_norm == "batch"
    running = running_statistics(model) if uses_batch else {}
    if devices.is_sharded:
        _wrap(model, units, devices)
    for block in layers[recomputed(execution.recompute)]:  # FSDPv2 refuses a module whose `forward` was replaced
        block.forward = partial(_recomputing, block.forward, list(block.parameters()))
    statistics = TracedStatistics(model, uses_batch)
    torch_xla.sync()
    return Loaded(model, plain, trained, statistics, running)


def _wrap(model: nn.Module, units: list[nn.Module], devices: Devices) -> None:
    """Wraps each unit in FSDPv2, which fences its backward pass. Outputs stay sharded, so weights are gathered."""

    def shard_output(output: object, _: object) -> None:
        first = pytree.tree_flatten(output)[0][0]
        if isinstance(first, torch.Tensor) and first.ndim >= 3 and len(first) > 1:
            devices.keep_as_batch(first)

    warnings.filterwarnings("ignore", "Full backward hook is firing")  # for a unit below which nothing is trained
    parents = {child: (parent, name) for parent in model.modules() for name, child in parent.named_children()}
    for unit in units:
        parent, name = parents[unit]
        wrapped = SpmdFullyShardedDataParallel(unit, mesh=devices.mesh, shard_output=shard_output)
        setattr(parent, name, wrapped)


def _recomputing(forward: Callable[..., Any], weights: list[nn.Parameter], *args: Any, **kwargs: Any) -> Any:
    """Runs `forward` under XLA's gradient checkpointing, which fences only positional arguments.

    Without the fence the compiler would merge the two passes. The weights are passed as arguments, so that they are
    gathered again too, and so that a block is trained even though its input is frozen.
    """
    leaves, structure = pytree.tree_flatten((args, kwargs))

    def run(*flat: Any) -> Any:
        args, kwargs = pytree.tree_unflatten(list(flat[: len(leaves)]), structure)
        return forward(*args, **kwargs)

    inputs = (*leaves, *weights)
    if torch.is_grad_enabled() and any(getattr(each, "requires_grad", False) for each in inputs):
        return checkpoint(run, *inputs)
    return forward(*args, **kwargs)
