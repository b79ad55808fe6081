"""Layers whose parent reads their weight without calling them. An adapter on such a layer gets no gradient."""

from functools import partial

import torch
from torch import nn

from raytrain_app.errors import JobError
from raytrain_app.model.parts import mixers

_READ_BY_FUSED_KERNELS = ("out_proj", "x_proj")  # of mamba-ssm, which a mixer uses only in training mode


def bypassed_layers(model: nn.Module) -> set[str]:
    """Returns the names of the layers that are bypassed on any device."""
    bypassed = {getattr(mixer, "dt_proj", None) for mixer in _state_space_mixers(model)}
    bypassed |= {module.out_proj for module in model.modules() if isinstance(module, nn.MultiheadAttention)}
    return {name for name, module in model.named_modules() if module in bypassed}


def keep_adapters_in_use(model: nn.Module) -> None:
    """Makes each state-space mixer call its adapted layers, and raise `JobError` in its first pass if it does not."""
    names = {module: name for name, module in model.named_modules()}
    for mixer in _state_space_mixers(model):
        adapted = {name: layer for name, layer in mixer.named_children() if hasattr(layer, "lora_A")}
        adapted.pop("dt_proj", None)  # only a run that has begun with that adapter still has it
        if not adapted.keys().isdisjoint(_READ_BY_FUSED_KERNELS):
            mixer.register_forward_pre_hook(_leave_training_mode)
        uncalled = {names[layer] for layer in adapted.values()}
        for layer in adapted.values():
            layer.register_forward_pre_hook(partial(_note_call, uncalled, names[layer]))
        mixer.register_forward_hook(partial(_refuse_uncalled, uncalled))


def _state_space_mixers(model: nn.Module) -> list[nn.Module]:
    return [mixer for mixer in mixers(model) if hasattr(mixer, "conv1d")]


def _leave_training_mode(mixer: nn.Module, _: object) -> None:
    """The mixer then runs its kernels one by one. Its layers keep their own mode, and so their dropout."""
    mixer.training = False


def _note_call(uncalled: set[str], name: str, *_: object) -> None:
    if torch.is_grad_enabled():
        uncalled.discard(name)


def _refuse_uncalled(uncalled: set[str], *_: object) -> None:
    if uncalled and torch.is_grad_enabled():
        raise bypass_error(min(uncalled))


def bypass_error(layer: str) -> JobError:
    return JobError(
        f"model.lora.targets: the model reads the weight of {layer} without calling that layer, so its adapter would "
        f"never train; list the targets without {layer.rpartition('.')[2]}."
    )
