"""The reference: one process, plain `transformers` with eager attention, fp32, one unpadded example at a time."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from raytrain_app.data.examples import Example
from raytrain_app.job.schema import LoraSection
from raytrain_app.model import probe
from raytrain_app.model.building import auto_class
from raytrain_app.model.files import Files
from raytrain_app.model.quantization.library import bitsandbytes

_FP16_SCALE = 1024


def load(files: Files, config: Any, trust_remote_code: bool) -> Any:
    files.weight_paths()  # fetches them, if they are not on this node
    options = {"dtype": torch.float32, "attn_implementation": "eager", "trust_remote_code": trust_remote_code}
    return auto_class(config).from_pretrained(files.folder(), use_kernels=False, **options).eval()


def quantize(model: Any, layers: Iterable[str], dtype: torch.dtype) -> None:
    """Replaces each layer's weight by what bitsandbytes' own round trip through NF4 makes of it."""
    for layer in map(model.get_submodule, layers):
        weight = layer.weight.data.T if isinstance(layer, Conv1D) else layer.weight.data
        rounded = weight.to(dtype).float().contiguous()
        codes, state = bitsandbytes().quantize_4bit(rounded, blocksize=64, quant_type="nf4")
        weight.copy_(bitsandbytes().dequantize_4bit(codes, state))


def add_adapters(model: Any, lora: LoraSection, weights: Mapping[str, torch.Tensor]) -> None:
    """Adds peft's own LoRA layers to the modules that `weights` names, and loads `weights` into them."""
    from peft import LoraConfig, inject_adapter_in_model

    layers = [name.partition(".lora_A")[0] for name in weights if ".lora_A" in name]
    options = {"use_dora": lora.dora, "use_rslora": lora.rslora}
    options["fan_in_fan_out"] = isinstance(model.get_submodule(layers[0]), Conv1D)
    inject_adapter_in_model(LoraConfig(r=lora.rank, lora_alpha=lora.alpha, target_modules=layers, **options), model)
    model.load_state_dict(weights, strict=False)


def mean_loss(model: Any, examples: Sequence[Example]) -> torch.Tensor:
    total = torch.stack([probe.own_loss(model, example) for example in examples]).sum()
    return total / sum(example.targets for example in examples)


def loss_and_gradients(
    model: Any, examples: Sequence[Example], autocast: torch.dtype | None = None
) -> tuple[float, dict[str, torch.Tensor]]:
    scale = _FP16_SCALE if autocast == torch.float16 else 1
    with torch.autocast("cpu", autocast, enabled=autocast is not None):
        loss = mean_loss(model, examples)
    return loss.item(), {name: each / scale for name, each in probe.gradients_of(model, loss * scale).items()}
