"""The model that a run starts from."""

from dataclasses import dataclass

import torch
from transformers import PreTrainedModel

from raytrain_app.model.kinds import output_layer
from raytrain_app.model.load.building import empty_model, meta_model
from raytrain_app.model.load.source import ModelSource
from raytrain_app.model.load.weight_files import WeightFiles
from raytrain_app.model.load.weights import Weights

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Base:
    """The base model's structure on the meta device, and its weights on disk."""

    model: PreTrainedModel
    weights: Weights
    source: ModelSource

    @classmethod
    def of(cls, source: ModelSource) -> "Base":
        config = source.config()
        dtype = config.dtype if config.dtype in DTYPES.values() else torch.bfloat16  # building the model changes it
        model = empty_model(config, source.trust_remote_code)
        files = WeightFiles.of(source, model, dtype)
        last = set(output_layer(model).parameters()) if source.has_new_classes else set()
        replaced = [name for name, parameter in model.named_parameters() if parameter in last]
        head = source.kind.new_head_weights(model, source.seed)
        return cls(model, Weights(files, model, bool(source.added_ids), head, replaced), source)

    def fill_buffers(self, computed: dict[str, torch.Tensor], device: torch.device, dtype: torch.dtype) -> None:
        """Sets each buffer to its stored value, or else to the value that the model computed for it.

        A computed buffer gets the dtype that it has in a model built in `dtype`: a table of positions follows the
        model, and RoPE's frequencies stay in fp32.
        """
        built = self.model
        if dtype != torch.float32:
            built = meta_model(self.source.config(), self.source.trust_remote_code, dtype)
        dtypes = {name: buffer.dtype for name, buffer in built.named_buffers(remove_duplicate=False)}
        for name, buffer in computed.items():
            if name in self.weights.origins:
                buffer = self.weights.read(name).to(buffer.dtype, copy=True)
            elif buffer.is_meta:  # peft's spare copy of the rows it trains, which only unmerging reads
                buffer = torch.zeros_like(buffer, device="cpu")
            else:
                buffer = buffer.to(dtypes.get(name, buffer.dtype))
            owner, _, attribute = name.rpartition(".")
            setattr(self.model.get_submodule(owner), attribute, buffer.to(device))
