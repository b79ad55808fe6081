"""LoRA through `peft`: how adapters are added, how they start, and how they are saved."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from raytrain_app.config.schema.model import LoraSection
from raytrain_app.errors import JobError, first_line
from raytrain_app.model.bitsandbytes_import import bitsandbytes
from raytrain_app.model.kinds import output_layer, pooling_heads
from raytrain_app.model.load.base import Base
from raytrain_app.model.load.files import ADAPTER
from raytrain_app.model.load.source import ModelSource
from raytrain_app.model.transforms.experts.adapters import (
    adapted_experts,
    add_adapters,
    check_same_experts,
    from_peft_layout,
    in_peft_layout,
    initial_adapter,
    is_adapted_matrix,
    is_expert_adapter,
    merged_experts,
    peft_name,
)
from raytrain_app.model.transforms.tuning.adapter_files import (
    MAGNITUDE,
    TOKENS,
    A,
    B,
    read_parameter,
    read_token_rows,
    saved_name,
)
from raytrain_app.model.transforms.tuning.bypassing import keep_adapters_in_use
from raytrain_app.model.transforms.tuning.continuing import (
    check_has_its_tokens,
    check_same_layers,
    check_same_settings,
    check_same_whole_modules,
    refuse_variants,
)
from raytrain_app.model.transforms.tuning.lora_config import peft_config, saved_config, scale_of
from raytrain_app.model.transforms.tuning.merging import is_changed, merged
from raytrain_app.model.transforms.tuning.method import Adapter, ReadTensor, TunedWeights
from raytrain_app.model.transforms.tuning.whole_modules import parameters_of, whole_modules


@dataclass
class Lora:
    settings: LoraSection
    source: ModelSource
    seed: int

    default_learning_rate = 2e-4

    def check(self, model: PreTrainedModel) -> None:
        if self.source.adapter:
            self._check_continues(model, self.source.adapter.read_json(ADAPTER.config))
        self.apply(model, torch.float32)

    def can_train_tokens(self, model: PreTrainedModel) -> bool:
        """Tells whether this base model's embeddings or head are frozen, and peft can train single rows of them."""
        ends = {model.get_input_embeddings().weight, output_layer(model).weight}
        return not ends <= self._trained_whole(model) and not _is_wrongly_tied(model)

    def layers_in_4_bits(self, model: PreTrainedModel) -> dict[str, nn.Module]:
        return {}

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
        keep_adapters_in_use(model)

    def initial_value(self, base: Base, name: str, parameter: torch.Tensor, rows: slice) -> torch.Tensor:
        if is_expert_adapter(name):
            return self._expert_adapter(base, name, parameter, rows)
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
        return base.weights.read(base_name(name), rows)

    def tuned_weights(self, base: Base, model: PreTrainedModel, read_trained: ReadTensor) -> TunedWeights:
        names = {parameter: name for name, parameter in model.named_parameters() if parameter.requires_grad}
        trained = {name: read_trained(name, torch.float32).cpu() for name in names.values()}
        every_name = model.named_parameters(remove_duplicate=False)
        with_ties = {name: trained[names[parameter]] for name, parameter in every_name if parameter in names}
        config = peft_config(base.model, self.settings, self.source)
        read_frozen = self._frozen_weights(base)

        def read(name: str, dtype: torch.dtype) -> torch.Tensor:
            weight = read_frozen(name)
            if is_adapted_matrix(name, with_ties):
                scaling = scale_of(config.lora_alpha, config.r, config.use_rslora)
                return merged_experts(name, weight, with_ties, scaling, base.model).to(dtype)
            return merged(name, weight, with_ties, config, base.model).to(dtype)

        def changes(name: str) -> bool:
            return is_adapted_matrix(name, with_ties) or is_changed(name, with_ties, base.model)

        saved = dict(trained)
        for module_name, module in whole_modules(base.model, self.settings.also_train).items():
            for name in module.state_dict(prefix=f"{module_name}.").keys() - trained.keys():
                saved[name] = read(name, torch.float32).clone()  # peft also wants the tied names and the buffers
        tensors = {saved_name(name, self.source): tensor for name, tensor in in_peft_layout(base.model, saved).items()}
        whole = {saved_name(name, self.source): name for name in with_ties if name in base.weights.origins}
        adapter = Adapter(tensors, saved_config(base.model, self.settings, self.source), whole)
        return TunedWeights(read, changes, is_collective=False, adapter=adapter)

    def _check_continues(self, model: PreTrainedModel, earlier: dict[str, Any]) -> None:
        """Raises `JobError` unless the adapter in `init_from`, whose config is `earlier`, has this job's form."""
        refuse_variants(earlier)
        check_same_whole_modules(self.source, model, self.settings, earlier)
        check_same_experts(self.source, model, self.settings, earlier.get("target_parameters") or [])
        check_same_settings(self.settings, earlier)
        check_has_its_tokens(self.source)
        check_same_layers(self.source, model, self.settings, earlier.get("target_modules") or [])

    def _frozen_weights(self, base: Base) -> Callable[[str], torch.Tensor]:
        """Returns a reader of the base weights that the adapter was trained on, by name."""
        return base.weights.read  # from the files, since half precision may have rounded the workers' frozen copy

    def _frozen_rows(
        self, layer: nn.Module, read: Callable[[slice], torch.Tensor], start: int, stop: int
    ) -> torch.Tensor:
        """Returns some rows of a base layer's weight, as the layer computes with them. `read` gives [outputs, in]."""
        return read(slice(start, stop))

    def _expert_adapter(self, base: Base, name: str, parameter: torch.Tensor, rows: slice) -> torch.Tensor:
        if self.source.adapter:
            stored = read_parameter(peft_name(base.model, name), self.source)
            return from_peft_layout(base.model, name, stored)[rows]
        experts = base.model.get_submodule(base_name(name).rpartition(".")[0])
        return initial_adapter(name, parameter.shape, range(experts.num_experts)[rows], self.seed)

    def _token_rows(self, base: Base, name: str) -> torch.Tensor:
        """Returns the first values of the tokens that train: the starting adapter's, or else the base's."""
        table = name.removesuffix(TOKENS) + ".weight"
        earlier = read_token_rows(name, self.source)
        rows = [
            earlier[token] if token in earlier else base.weights.read(table, slice(token, token + 1))[0]
            for token in self.source.trained_ids
        ]
        return torch.stack([row.float() for row in rows])

    def _row_norms(self, base: Base, layer_name: str, rows: slice) -> torch.Tensor:
        """Returns the length of some outputs' weights, which is where DoRA's magnitudes start."""
        layer = base.model.get_submodule(layer_name)

        def read(outputs: slice) -> torch.Tensor:
            name = f"{layer_name}.weight"
            return base.weights.read(name).T[outputs] if layer.fan_in_fan_out else base.weights.read(name, outputs)

        start, stop, _ = rows.indices(layer.out_features)
        frozen = self._frozen_rows(layer.base_layer, read, start, stop)
        return torch.linalg.vector_norm(frozen, dim=1, dtype=torch.float64)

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


def base_name(name: str) -> str:
    """Returns a parameter's name without the wrappers that peft puts around its layer."""
    return name.replace(".token_adapter", "").replace(".base_layer", "")


def _is_wrongly_tied(model: PreTrainedModel) -> bool:
    """Tells whether the config ties the head to the embeddings, though the checkpoint has a head of its own."""
    head = model.get_output_embeddings()
    has_own_head = head is not None and head.weight is not model.get_input_embeddings().weight
    return has_own_head and getattr(model.config, "tie_word_embeddings", False)
