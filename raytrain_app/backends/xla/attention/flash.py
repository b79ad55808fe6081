"""`torch_xla`'s Pallas flash attention kernel, which runs only on TPUs, and its trial at start-up."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from raytrain_app.backends.xla.attention import blockwise
from raytrain_app.backends.xla.devices import Devices
from raytrain_app.errors import first_line
from raytrain_app.model.packed.attention.spans import Scoring

_TRIAL_SEGMENTS = (150, 3, 468, 19)  # longer than one of the kernel's blocks, and not a multiple of any
_TOLERANCE = 0.03  # relative; bf16 rounding gives under 0.01, and a misplaced mask over 0.3
_RESULTS = ("output", "query gradient", "key gradient", "value gradient")


def serves(query: Tensor, value: Tensor, rows: int, scoring: Scoring) -> bool:
    """Tells whether the kernel can express this attention. `rows` are those of one device."""
    length, head_dim = query.shape[2:]
    is_plain = not (scoring.cap or scoring.dropout) and scoring.sinks is None
    sees_whole_row = (scoring.window or length) >= length
    takes_heads = value.shape[3] == head_dim and (head_dim <= 128 or head_dim % 128 == 0)
    return is_plain and sees_whole_row and takes_heads and (rows == 1 or rows % 2 == 0)


def attend(query: Tensor, key: Tensor, value: Tensor, segments: Tensor, scoring: Scoring, devices: Devices) -> Tensor:
    from torch_xla.experimental.custom_kernel import flash_attention  # it imports JAX

    heads, length = query.shape[1:3]
    # Each of the kernel's blocks, of up to 1,024 tokens, must divide the row. No real query sees the keys after it.
    next_power_of_two = 1 << (length - 1).bit_length()
    padded_length = 1024 * math.ceil(length / 1024) if length > 512 else max(128, next_power_of_two)
    padding = padded_length - length
    padded = [F.pad(blockwise.with_all_heads(each, heads), (0, 0, 0, padding)) for each in (query, key, value)]
    segments = F.pad(segments.int(), (0, padding))
    spread = {"partition_spec": devices.by_rows(4), "mesh": devices.mesh} if devices.count > 1 else {}
    return flash_attention(*padded, True, segments, segments, scoring.scale, **spread)[:, :, :length]


def fault(devices: Devices, head_dim: int) -> str | None:
    """Returns why the kernel can't be trusted on these devices, or None if it can. This is a collective."""
    generator = np.random.default_rng(0)
    scoring = Scoring(head_dim**-0.5)
    segments = np.repeat(np.arange(len(_TRIAL_SEGMENTS)), _TRIAL_SEGMENTS)
    shapes = ((devices.count, heads, len(segments), head_dim) for heads in (4, 2, 2, 4))
    *inputs, upstream = (devices.batch(generator.standard_normal(shape, np.float32)).bfloat16() for shape in shapes)
    query, key, value = (each.requires_grad_() for each in inputs)
    ids = devices.batch(np.tile(segments, (devices.count, 1)))
    try:
        with torch.enable_grad():
            actual = attend(query, key, value, ids, scoring, devices)
            expected = blockwise.attend(query.float(), key.float(), value.float(), ids, scoring).bfloat16()
            results = [(output, *torch.autograd.grad(output, inputs, upstream)) for output in (actual, expected)]
        in_fp32 = ((tested.float(), reference.float()) for tested, reference in zip(*results, strict=True))
        errors = torch.stack([(tested - reference).norm() / reference.norm() for tested, reference in in_fp32]).tolist()
    except Exception as error:  # JAX may be missing, or of another release than the kernel's
        return first_line(error)
    wrong = (what for what, error in zip(_RESULTS, errors, strict=True) if not error <= _TOLERANCE)
    return next((f"its {what} differs from the blockwise kernel's" for what in wrong), None)
