"""The base of the kinds whose head gives one output for a whole example: reward models and classifiers."""

import zlib
from abc import abstractmethod
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AutoModelForSequenceClassification, PretrainedConfig, PreTrainedModel

from raytrain_app.model.images.pixels import Tensors
from raytrain_app.model.kinds.base import ModelKind


class PoolingKind(ModelKind):
    task = "SequenceClassification"
    peft_task: ClassVar[str | None] = "SEQ_CLS"
    pipeline_tag = "text-classification"

    @abstractmethod
    def head_scale(self, parameter: Tensor) -> float:
        """Returns the standard deviation of a new head's weights."""

    def auto_class(self, config: PretrainedConfig) -> type:
        return AutoModelForSequenceClassification

    def pooling_heads(self, model: PreTrainedModel) -> dict[str, nn.Module]:
        parts = {name: part for name, part in model.named_children() if part is not model.base_model}
        return {name: part for name, part in parts.items() if list(part.parameters())}

    def output_layer(self, model: PreTrainedModel) -> Any:
        heads = self.pooling_heads(model).values()
        layers = [layer for head in heads for layer in head.modules() if hasattr(layer, "weight")]
        fitting = [layer for layer in layers if getattr(layer, "out_features", None) == model.config.num_labels]
        return (fitting or layers)[-1] if layers else model.get_output_embeddings()

    def entry_module(self, model: PreTrainedModel) -> nn.Module:
        return model.base_model  # a decoder's own head would pool over the whole pack

    def new_head_weights(self, model: PreTrainedModel, seed: int) -> Tensors:
        weights = {}
        for prefix, head in self.pooling_heads(model).items():
            for name, parameter in head.named_parameters(prefix):
                generator = np.random.default_rng([seed, zlib.crc32(name.encode())])
                is_gain = parameter.ndim == 1 and name.endswith("weight")
                deviation = self.head_scale(parameter) if parameter.ndim > 1 else 0
                values = generator.normal(1 if is_gain else 0, deviation, parameter.shape)
                weights[name] = torch.from_numpy(values).float()
        return weights
