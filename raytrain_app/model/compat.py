"""The shim for the private interfaces of `transformers` and `peft`, such as reading one converted tensor."""

import copy
import inspect
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from transformers import PretrainedConfig, PreTrainedModel, ProcessorMixin
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)

from raytrain_app.model.kinds import kind_of

in_natural_order = partial(sorted, key=dot_natural_key)  # layers.2 comes before layers.10
_ALL = slice(None)


@dataclass
class StoredWeight:
    """The checkpoint tensors behind some parameters: a single tensor, or several that a converter combines."""

    converter: WeightConverter | None
    keys: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))  # by the pattern they match
    names: list[str] = field(default_factory=list)

    @property
    def first_key(self) -> str:
        return self.all_keys[0]

    @property
    def all_keys(self) -> list[str]:
        """Returns every key. Without a converter, they are the tied names under which one tensor is stored."""
        return [key for keys in self.keys.values() for key in keys]

    @property
    def stacks_module_list(self) -> bool:
        """Tells whether row i comes from the i-th tensor of each pattern alone, so the others need not be read."""
        if self.converter is None or any(len(keys) == 1 for keys in self.keys.values()):
            return False
        first, *rest = self.converter.operations
        stacks = isinstance(first, MergeModulelist) and first.dim == 0
        return stacks and all(isinstance(operation, Concatenate) and operation.dim > 0 for operation in rest)

    def convert(
        self, config: PretrainedConfig, read: Callable[[str], torch.Tensor], members: slice = _ALL
    ) -> dict[str, torch.Tensor]:
        """Reads the checkpoint's tensors, and returns them as the model's parameters."""
        if self.converter is None:
            return {self.names[0]: read(self.first_key)}
        converter = copy.deepcopy(self.converter)
        for pattern, keys in self.keys.items():
            for key in keys[members]:
                converter.add_tensor(self.names[0], key, pattern, read(key))
        converted = converter.convert(self.names[0], config=config)
        return {name: value[0] if isinstance(value, list) else value for name, value in converted.items()}

    def revert(self, model: PreTrainedModel, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Returns the model's parameters in the checkpoint's own layout, under its own keys."""
        if self.converter is None:
            return dict.fromkeys(self.all_keys, tensors[self.names[0]])
        reverted = revert_weight_conversion(model, tensors)
        if reverted.keys() == set(self.all_keys):
            return reverted
        # transformers does not put back a prefix that it dropped or added. The keys share it, so they sort alike.
        keys = zip(in_natural_order(self.all_keys), in_natural_order(reverted), strict=True)
        return {stored_key: reverted[key] for stored_key, key in keys}


def keys_read_by(model: PreTrainedModel, keys: Iterable[str]) -> set[str]:
    """Returns the checkpoint keys that `model` has a place for."""
    return {key for origin in match_keys(model, keys).values() for key in origin.all_keys}


def match_keys(model: PreTrainedModel, keys: Iterable[str]) -> dict[str, StoredWeight]:
    """Groups checkpoint keys by the first parameter or buffer that they fill."""
    state = model.state_dict()
    transforms = get_model_conversion_mapping(model)
    renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
    converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    found: dict[str, StoredWeight] = {}
    for key in in_natural_order(keys):
        name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, state)
        if name not in state and key in state:
            name = key
            pattern = None
        if name in state:
            origin = found.setdefault(name, StoredWeight(by_pattern.get(pattern)))
            origin.keys[pattern or key].append(key)
    return found


def computed_parameters(model: PreTrainedModel, stored: Collection[str]) -> dict[str, torch.Tensor]:
    """Returns the frozen parameters that a checkpoint may leave out, such as Marian's sinusoidal positions.

    `transformers` has no public way to initialise one module, so this calls the method that `from_pretrained` does.
    """
    optional = [*(model._keys_to_ignore_on_load_missing or ()), *(model._keys_to_ignore_on_save or ())]
    computed = {}
    for name, parameter in model.named_parameters():
        if name in stored or parameter.requires_grad:
            continue
        if any(re.search(regex, name) for regex in optional):
            owner, _, attribute = name.rpartition(".")
            module = copy.deepcopy(model.get_submodule(owner)).to_empty(device="cpu")
            model._init_weights(module)
            computed[name] = getattr(module, attribute).detach()
    return computed


def is_refused_by_peft(model: PreTrainedModel, layer: str) -> bool:
    """Tells whether peft refuses an adapter on this layer, as it does where Mamba's fused kernel would bypass it."""
    from peft import LoraConfig
    from peft.tuners.tuners_utils import _check_lora_target_modules_mamba

    try:
        _check_lora_target_modules_mamba(LoraConfig(), model, layer.rpartition(".")[2])
    except ValueError:
        return True
    return False


def keep_kernels_off_the_cpu(model: PreTrainedModel) -> None:
    """Makes the model's code use plain torch for CPU tensors, where a package of GPU kernels is installed.

    Later releases of `transformers` do so themselves. 5.17 gives every tensor to `fla`, `mamba_ssm` or `causal_conv1d`,
    so the trials on the CPU would fail.
    """
    for code in {sys.modules[type(module).__module__] for module in model.modules()}:
        if "use_kernel_func_from_hub_with_fallback" not in vars(code):
            continue
        for name, function in list(vars(code).items()):
            plain = _plain_function_behind(function)
            if plain:
                setattr(code, name, partial(_call_by_device, plain, function))


def _plain_function_behind(function: object) -> Callable[..., Any] | None:
    """Returns the torch code of a function that goes to an installed kernel whatever the device."""
    if isinstance(function, torch.nn.Module):  # as the `kernels` package wraps it
        function = _closure_of(type(function).forward).get("func")
    closure = _closure_of(function)
    ignores_device = closure.get("is_new_implementation") and "supported_devices" not in closure
    return closure["torch_function"] if ignores_device else None


def _closure_of(function: object) -> dict[str, Any]:
    if not inspect.isfunction(function):
        return {}
    cells = function.__closure__ or ()
    return {name: cell.cell_contents for name, cell in zip(function.__code__.co_freevars, cells, strict=True)}


def _call_by_device(on_cpu: Callable[..., Any], elsewhere: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    first = next(each for each in (*args, *kwargs.values()) if isinstance(each, torch.Tensor))
    return (on_cpu if first.is_cpu else elsewhere)(*args, **kwargs)


def attention_of(model: PreTrainedModel) -> str:
    return model.config._attn_implementation


def set_attention(model: PreTrainedModel, name: str) -> None:
    """Sets the attention of T5's two stacks too, whose own copies of the config transformers 5.17 leaves alone."""
    model.set_attn_implementation(kind_of(model.config).attention_setting(name))
    for part in model.base_model.children():
        config: Any = getattr(part, "config", None)
        if type(config) is type(model.config) and attention_of(part) != attention_of(model):
            config._attn_implementation = attention_of(model)


def without_video(processor_class: type[ProcessorMixin]) -> type[ProcessorMixin]:
    """Returns a processor class that leaves out its video processor, which can't be loaded without torchvision."""
    kept = [name for name in processor_class.get_attributes() if "video" not in name]
    members = {"get_attributes": classmethod(lambda _: kept), "__module__": processor_class.__module__}
    return type(processor_class.__name__, (processor_class,), members)
