"""LoRA and QLoRA through `peft`: how adapters are added, how they start, and how they are saved."""

import zlib
from dataclasses import dataclass
from functools import cached_property, partial
from importlib.util import find_spec

import numpy as np
import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from raytrain_app.config.schema.model import LoraSection
from raytrain_app.errors import JobError, first_line
from raytrain_app.model.kinds import output_layer, pooling_heads
from raytrain_app.model.load.base import Base
from raytrain_app.model.load.source import ModelSource
from raytrain_app.model.transforms.experts.adapters import (
    adapted_experts,
    add_adapters,
    from_peft_layout,
    in_peft_layout,
    initial_adapter,
    is_expert_adapter,
    peft_name,
)
from raytrain_app.model.transforms.experts.nf4 import initial_bytes
from raytrain_app.model.transforms.quantization.choice import quantizable_layers, quantized_weights, scale_dtype_of
from raytrain_app.model.transforms.quantization.library import bitsandbytes
from raytrain_app.model.transforms.quantization.nf4 import BLOCK, Nf4Linear, as_quantized
from raytrain_app.model.transforms.tuning.adapter_files import (
    MAGNITUDE,
    TOKENS,
    A,
    B,
    read_parameter,
    read_token_rows,
    saved_name,
)
from raytrain_app.model.transforms.tuning.continuing import check_continues
from raytrain_app.model.transforms.tuning.lora_config import peft_config, saved_config
from raytrain_app.model.transforms.tuning.merging import is_changed, merged
from raytrain_app.model.transforms.tuning.method import Adapter, ReadTensor, TunedWeights
from raytrain_app.model.transforms.tuning.whole_modules import parameters_of, whole_modules


@dataclass
class Lora:
    settings: LoraSection
    source: ModelSource
    seed: int
    is_quantized: bool = False

    default_learning_rate = 2e-4

    def check(self, model: PreTrainedModel) -> None:
        if self.is_quantized and not self.layers_in_4_bits(model):
            raise JobError(
                "model.quantize: only plain nn.Linear layers can be quantised, and none is frozen; use null."
            )
        if self.source.adapter:
            check_continues(self.source, model, self.settings)
        self.apply(model, torch.float32)

    def can_train_tokens(self, model: PreTrainedModel) -> bool:
        """Tells whether this base model's embeddings or head are frozen, and peft can train single rows of them."""
        ends = {model.get_input_embeddings().weight, output_layer(model).weight}
        return not ends <= self._trained_whole(model) and not _is_wrongly_tied(model)

    def layers_in_4_bits(self, model: PreTrainedModel) -> dict[str, nn.Module]:
        if not self.is_quantized:
            return {}
        return quantizable_layers(model, self.source, self._trained_whole(model)) | adapted_experts(
            model, self.settings
        )

    def apply(self, model: PreTrainedModel, frozen_dtype: torch.dtype) -> None:
        from peft import inject_adapter_in_model

        if find_spec("bitsandbytes"):  # peft is about to import it
            bitsandbytes()
        layers = {name for name, module in model.named_modules() if isinstance(module, nn.Linear | Conv1D)}
        whole = self._trained_whole(model)
        config = peft_config(model, self.settings, self.source)
        with_adapters = adapted_experts(model, self.settings)
        if config.trainable_token_indices:
            self._check_added_tokens(model)
        try:
            inject_adapter_in_model(config, model, low_cpu_mem_usage=True)
        except ValueError as error:
            raise JobError(f"model.lora.targets: {first_line(error)}; list the layers to adapt.") from None
        for name, parameter in model.named_parameters():
            layer = name.removesuffix(A).removesuffix(B).removesuffix(MAGNITUDE)
            if parameter in whole:
                parameter.requires_grad = True
            elif not parameter.requires_grad:
                parameter.data = parameter.data.to(frozen_dtype)
            elif not name.endswith(TOKENS) and layer not in layers:
                raise JobError(f"model.lora.targets: peft adds {name}, which can't be merged; list other layers.")
            elif name.endswith(MAGNITUDE):
                from raytrain_app.model.transforms.tuning.dora import Dora

                model.get_submodule(layer).lora_variant["default"] = Dora()
        for experts in with_adapters.values():
            add_adapters(experts, self.settings)

    def initial_value(self, base: Base, name: str, parameter: torch.Tensor, rows: slice) -> torch.Tensor:
        owner, _, attribute = name.replace(".token_adapter", "").replace(".base_layer", "").rpartition(".")
        if parameter.dtype == torch.uint8:
            layer = base.model.get_submodule(name.rpartition(".")[0])
            if isinstance(layer, Nf4Linear):
                return layer.initial_value(attribute, partial(base.weights.read, f"{owner}.weight"), rows)
            return initial_bytes(layer, attribute, lambda matrix: base.weights.read(f"{owner}.{matrix}", rows))
        if is_expert_adapter(name) and self.source.adapter:
            return from_peft_layout(base.model, name, read_parameter(peft_name(base.model, name), self.source))[rows]
        if is_expert_adapter(name):
            members = range(base.model.get_submodule(owner).num_experts)[rows]
            return initial_adapter(name, parameter.shape, members, self.seed)
        is_in_head = name.startswith(tuple(f"{head}." for head in pooling_heads(base.model)))
        is_new_head = is_in_head and not self.source.has_a_scoring_adapter
        if name.endswith(TOKENS):
            return self._token_rows(base, name)[rows]
        if parameter.requires_grad and self.source.adapter and not is_new_head:
            value = read_parameter(name, self.source)
            if self.source.added_ids and len(value) < len(parameter):  # a whole table, before this job's new tokens
                value = torch.cat([value, base.weights.read(name, slice(len(value), None)).to(value.dtype)])
            return value[rows]
        if name.endswith(MAGNITUDE):
            return self._row_norms(base, name.removesuffix(MAGNITUDE), rows)
        if name.endswith(B):
            return torch.zeros(parameter.shape)[rows]
        if name.endswith(A):  # drawn whole, from peft's distribution, with a seed of its own
            bound = parameter.shape[1] ** -0.5
            generator = np.random.default_rng([self.seed, zlib.crc32(name.encode())])
            return torch.from_numpy(generator.uniform(-bound, bound, parameter.shape))[rows]
        return base.weights.read(f"{owner}.{attribute}".lstrip("."), rows)

    def tuned_weights(self, base: Base, model: PreTrainedModel, read_trained: ReadTensor) -> TunedWeights:
        names = {parameter: name for name, parameter in model.named_parameters() if parameter.requires_grad}
        trained = {name: read_trained(name, torch.float32).cpu() for name in names.values()}
        every_name = model.named_parameters(remove_duplicate=False)
        with_ties = {name: trained[names[parameter]] for name, parameter in every_name if parameter in names}
        config = peft_config(base.model, self.settings, self.source)
        quantized = quantized_weights(self.layers_in_4_bits(base.model))

        def read(name: str, dtype: torch.dtype) -> torch.Tensor:
            # The base weight comes from its file, since half precision may have rounded the workers' frozen copy.
            weight = base.weights.read(name)
            if isinstance(quantized.get(name), Conv1D):
                weight = as_quantized(weight.T, self._scale_dtype).T
            elif name in quantized and weight.ndim == 3:
                weight = torch.stack([as_quantized(matrix, self._scale_dtype) for matrix in weight])
            elif name in quantized:
                weight = as_quantized(weight, self._scale_dtype)
            return merged(name, weight, with_ties, config, base.model).to(dtype)

        saved = dict(trained)
        for module_name, module in whole_modules(base.model, self.settings.also_train).items():
            for name in module.state_dict(prefix=f"{module_name}.").keys() - trained.keys():
                saved[name] = read(name, torch.float32).clone()  # peft also wants the tied names and the buffers
        tensors = {saved_name(name, self.source): tensor for name, tensor in in_peft_layout(base.model, saved).items()}
        whole = {saved_name(name, self.source): name for name in with_ties if name in base.weights.origins}
        adapter = Adapter(tensors, saved_config(base.model, self.settings, self.source), whole)
        changes = partial(is_changed, adapter=with_ties, model=base.model)
        return TunedWeights(read, changes, is_collective=False, adapter=adapter)

    def _token_rows(self, base: Base, name: str) -> torch.Tensor:
        """Returns the first values of the tokens that train: the starting adapter's, or else the base's."""
        table, earlier = name.removesuffix(TOKENS) + ".weight", read_token_rows(name, self.source)
        rows = [
            earlier[token] if token in earlier else base.weights.read(table, slice(token, token + 1))[0]
            for token in self.source.trained_ids
        ]
        return torch.stack([row.float() for row in rows])

    def _row_norms(self, base: Base, layer_name: str, rows: slice) -> torch.Tensor:
        """Returns the length of some outputs' weights, which is where DoRA's magnitudes start."""
        layer, weight = base.model.get_submodule(layer_name), base.weights.read(f"{layer_name}.weight")
        weight = weight.T if layer.fan_in_fan_out else weight
        start, stop, _ = rows.indices(len(weight))
        if isinstance(layer.base_layer, Nf4Linear) and start < stop:
            first = start - start % BLOCK  # every BLOCK-th row begins with a new block
            weight = as_quantized(weight[first : stop + BLOCK], self._scale_dtype)
            start, stop = start - first, stop - first
        return torch.linalg.vector_norm(weight[start:stop], dim=1, dtype=torch.float64)

    @cached_property
    def _scale_dtype(self) -> torch.dtype:
        return scale_dtype_of(self.source)

    def _trained_whole(self, model: PreTrainedModel) -> set[nn.Parameter]:
        return parameters_of(whole_modules(model, self.settings.also_train))

    def _check_added_tokens(self, model: PreTrainedModel) -> None:
        if _is_wrongly_tied(model):
            key = "model.add_tokens" if self.source.added_ids else "model.lora.train_tokens"
            raise JobError(
                f"{key}: peft would tie this model's head to its embeddings, though they differ (as in "
                "Flan-T5); train every weight with model.lora: null, or list no tokens."
            )
        if model.config.model_type == "marian" and model.config.vocab_size > self.source.base_config().vocab_size:
            raise JobError(
                "model.add_tokens: peft can't load an adapter with new tokens for Marian, whose embeddings change "
                "names when they are resized; train every weight with model.lora: null, or add no tokens."
            )


def _is_wrongly_tied(model: PreTrainedModel) -> bool:
    """Tells whether the config ties the head to the embeddings, though the checkpoint has a head of its own."""
    head = model.get_output_embeddings()
    has_own_head = head is not None and head.weight is not model.get_input_embeddings().weight
    return has_own_head and getattr(model.config, "tie_word_embeddings", False)
