"""Refuses QLoRA where it would change the values of a base that is published in bitsandbytes 4-bit.

QLoRA dequantises such a base and quantises it again. That gives back the base's codes only for NF4 in blocks of 64.
Otherwise the adapter would be trained on other weights than those of the base that it names.
"""

import math
from collections.abc import Collection, Mapping

from raytrain_app.errors import JobError
from raytrain_app.model.compat import match_keys
from raytrain_app.model.load.building import meta_model
from raytrain_app.model.load.source import ModelSource
from raytrain_app.model.transforms.quantization.choice import quantized_weights
from raytrain_app.model.transforms.quantization.headers import TensorSize, tensor_sizes
from raytrain_app.model.transforms.quantization.nf4 import BLOCK
from raytrain_app.model.transforms.quantization.published import BNB_4BIT, BNB_PARTS, BNB_STATE, format_of
from raytrain_app.model.transforms.tuning.method import TuningMethod

_ADVICE = "remove model.quantize to train on the base's own values in 16 bits, or set model.path to the 16-bit model."


def quantized_base_note(source: ModelSource, is_qlora: bool) -> str | None:
    """Returns what the user should know about training on a base that is published quantised, if anything."""
    if not source.quantization:
        return None
    is_fp4 = _is_published_in_fp4(source)
    if is_qlora and is_fp4:
        return "This model is stored in FP4, which QLoRA rounds to NF4. Only a run that has begun may go on that way."
    if is_qlora:
        return None
    note = f"This model is stored in {format_of(source.quantization)}, and is dequantised as it loads."
    return note if is_fp4 else f"{note} For QLoRA, set model.quantize: nf4 beside model.lora."


def refuse_changed_4bit_base(source: ModelSource, method: TuningMethod) -> None:
    """Raises `JobError` if `method` would round the weights of a 4-bit base to other values. It reads no weights.

    Call it only for a new run. A run that began on the changed values has to continue on them.
    """
    if format_of(source.quantization) != BNB_4BIT:
        return
    model = meta_model(source.config(), source.trust_remote_code)
    names = quantized_weights(method.layers_in_4_bits(model))
    if not names:
        return
    if _is_published_in_fp4(source):
        raise _refusal(source, "is published in FP4")

    sizes = tensor_sizes(source.files)
    origins = match_keys(model, _weight_keys(sizes))
    keys = [key for name in names if name in origins for key in origins[name].all_keys]
    for key in keys:
        difference = _difference_from_nf4(key, sizes)
        if difference:
            raise _refusal(source, f"has {key} {difference}")


def _is_published_in_fp4(source: ModelSource) -> bool:
    settings = source.quantization or {}
    return format_of(settings) == BNB_4BIT and settings.get("bnb_4bit_quant_type", "fp4") == "fp4"


def _weight_keys(keys: Collection[str]) -> list[str]:
    """Leaves out the keys of the scales and settings that bitsandbytes stores beside a weight."""
    return [key for key in keys if BNB_STATE not in key and key.rpartition(".")[2] not in BNB_PARTS]


def _difference_from_nf4(key: str, sizes: Mapping[str, TensorSize]) -> str | None:
    """Describes how a weight is stored, unless that is how QLoRA holds it. The config does not record a block size."""
    scales = sizes.get(f"{key}.absmax")
    if scales is None:
        return "unquantised"
    if f"{key}{BNB_STATE}nf4" not in sizes:
        return "in FP4"
    values = 2 * sizes[key].bytes
    if scales.elements != math.ceil(values / BLOCK):
        block = 2 ** math.ceil(math.log2(values / scales.elements))  # the last block may be cut short
        return f"in blocks of {block}"
    return None


def _refusal(source: ModelSource, difference: str) -> JobError:
    return JobError(
        f"model.quantize: {source.files.location} {difference}, and QLoRA uses NF4 in blocks of {BLOCK}, so the "
        f"adapter would be trained on other weights than its base has; {_ADVICE}"
    )
