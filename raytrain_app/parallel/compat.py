"""The shim for torch: its private interfaces, and what differs between the releases that pyproject.toml allows."""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, suppress
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.tensor import DTensor
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

pytree = _pytree
multiply_all = torch._foreach_mul_
onednn_linear: Any = getattr(torch.ops.mkldnn, "_linear_pointwise", None)  # otherwise only torch's compiler reaches it
grouped_mm: Any = getattr(nn.functional, "grouped_mm", None)  # since torch 2.10

_VARLEN = "torch.nn.attention.varlen"
_varlen: Any = import_module(_VARLEN) if find_spec(_VARLEN) else None
_varlen_attn: Any = getattr(_varlen, "varlen_attn", None)
_VARLEN_OPTIONS = set(inspect.signature(_varlen_attn).parameters) if _varlen_attn else set()
HAS_VARLEN_ATTENTION = "window_size" in _VARLEN_OPTIONS
_SHARDS_INTEGERS = torch.__version__ >= "2.13"


def all_gather(output: torch.Tensor, local: torch.Tensor, group: dist.ProcessGroup | None = None) -> None:
    """All-gathers into one tensor. torch 2.13 renames this collective and the next, and deprecates the old names."""
    collective = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    collective(output, local, group=group)


def reduce_scatter(output: torch.Tensor, whole: torch.Tensor, group: dist.ProcessGroup | None = None) -> None:
    collective = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
    collective(output, whole, group=group)


def varlen_attention(
    query: torch.Tensor, key: torch.Tensor, *args: Any, with_log_sum: bool = False, **options: Any
) -> Any:
    """Calls flash attention. For grouped heads, torch 2.13 needs `enable_gqa`, which 2.11 does not take or need."""
    if with_log_sum:
        options["return_aux"] = _varlen.AuxRequest(lse=True)
    if "enable_gqa" in _VARLEN_OPTIONS:
        options["enable_gqa"] = key.shape[1] != query.shape[1]
    return _varlen_attn(query, key, *args, **options)


def cpu_capabilities() -> dict[str, Any]:
    """Returns what torch knows of the CPU. Older releases report nothing, so they get settings that suit any CPU."""
    return dict(getattr(torch.cpu, "get_capabilities", dict)())


def set_allocator_settings(settings: str) -> None:
    """Changes what PYTORCH_CUDA_ALLOC_CONF sets, in a process that may have read that variable already."""
    apply = getattr(torch._C, "_accelerator_setAllocatorSettings", None) or torch.cuda.memory._set_allocator_settings
    apply(settings)


def fully_shard(module: nn.Module, **options: Any) -> None:
    """Calls FSDP's `fully_shard`, for a module that may have frozen parameters of bytes.

    Older releases make each sharded parameter require a gradient at first, and cast bytes to the precision.
    """
    if _SHARDS_INTEGERS:
        fsdp.fully_shard(module, **options)
        return
    defaults = nn.Parameter.__new__.__defaults__
    nn.Parameter.__new__.__defaults__ = (None, False)  # FSDP sets `requires_grad` afterwards
    try:
        fsdp.fully_shard(module, **options)
    finally:
        nn.Parameter.__new__.__defaults__ = defaults
    for parameter in (each for group in parameter_groups(module) for each in group.fsdp_params):
        if not parameter.sharded_param.is_floating_point():
            parameter.init_dtype_attrs = partial(_without_casting, parameter.init_dtype_attrs)


def _without_casting(init_dtype_attrs: Callable[[Any], None], policy: Any) -> None:
    init_dtype_attrs(fsdp.MixedPrecisionPolicy())


def parameter_groups(unit: Any) -> list[Any]:
    """Returns FSDP's private record of a unit's parameters. Before 2.13 a unit has one group at most."""
    state = unit._get_fsdp_state()
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    return [group for group in groups if group is not None]


def wrap_collectives(unit: Any, wrapper: Callable[[Any], Any]) -> None:
    """Wraps the methods in which an FSDP unit communicates. Should they be renamed, they stay unwrapped."""
    with suppress(AttributeError):
        for group in parameter_groups(unit):
            for name in ("unshard", "wait_for_unshard", "post_backward", "finalize_backward"):
                setattr(group, name, wrapper(getattr(group, name)))


def sharded_like(shard: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    """Gives a shard the placement of `tensor`. The public `from_local` would move it to the mesh's device."""
    return DTensor(shard, tensor._spec, requires_grad=False) if isinstance(tensor, DTensor) else shard


def reduce_unused_parameters(unit: Any) -> None:
    """Makes a unit reduce a zero gradient for each trained parameter that the backward pass did not reach."""
    if hasattr(unit, "set_reduce_scatter_unused_params"):
        unit.set_reduce_scatter_unused_params(True, recurse=False)
        return
    for group in parameter_groups(unit):
        group.post_backward = partial(_fill_and_reduce, group, group.post_backward)


def _fill_and_reduce(group: Any, post_backward: Callable[..., None], *args: Any) -> None:
    for parameter in group.fsdp_params:
        gathered = getattr(parameter, "_unsharded_param", None)
        if gathered is not None and gathered.requires_grad and gathered.grad is None:
            gathered.grad = torch.zeros_like(gathered)
    post_backward(*args)


def compile_errors() -> tuple[type[Exception], ...]:
    return torch._dynamo.exc.TorchDynamoException, torch._dynamo.exc.FailOnRecompileLimitHit


def compiler_settings() -> AbstractContextManager[Any]:
    """Applies the settings of torch.compile that have no public name, skipping any that this release lacks."""
    wanted: dict[str, dict[str, Any]] = {
        # All kinds of block may share one `forward`. Scales and dropout rates are constants.
        "torch._dynamo.config": {"recompile_limit": 64, "specialize_float": True},
        # Two sizes that happen to be equal in the first pack must not be taken to be equal in all.
        "torch.fx.experimental._config": {"use_duck_shape": False},
        # A backward pass that can't be compiled then fails in the forward pass, where eager code can take over.
        "torch._functorch.config": {"force_non_lazy_backward_lowering": True},
    }
    stack = ExitStack()
    for name, settings in wanted.items():
        config = import_module(name)
        stack.enter_context(config.patch({key: value for key, value in settings.items() if hasattr(config, key)}))
    return stack
