"""Stochastic rounding to 16 bits, which keeps updates that are smaller than the gap between two 16-bit numbers.

Rounding to nearest would put such a weight back on the base's value. Here it goes up or down at random, with odds that
keep its mean. The random bits depend only on the seed, the tensor's name and the position, and so on no layout.
"""

import math
import zlib

import numpy as np
import torch

_DROPPED_BITS = {torch.bfloat16: 16, torch.float16: 13}  # of fp32's mantissa
_CHUNK = 1 << 20  # elements; a multiple of the four that each 64-bit draw serves


def loses_bits(dtype: torch.dtype) -> bool:
    return dtype in _DROPPED_BITS


def rounded(tensor: torch.Tensor, dtype: torch.dtype, seed: int, name: str) -> torch.Tensor:
    """Returns a finite fp32 tensor in `dtype`, on the CPU. A value that `dtype` holds exactly is unchanged."""
    low_bits = (1 << _DROPPED_BITS[dtype]) - 1
    # numpy keeps the raw stream of a bit generator the same in every release, which it does not do for distributions.
    generator = np.random.PCG64([seed, zlib.crc32(name.encode())])
    result = torch.empty(tensor.shape, dtype=dtype)
    for values, target in zip(tensor.reshape(-1).split(_CHUNK), result.view(-1).split(_CHUNK), strict=True):
        draws = generator.random_raw(math.ceil(len(values) / 4))
        noise = draws.view("<u2")[: len(values)] & low_bits
        bits = values.cpu().view(torch.int32) + torch.from_numpy(noise.astype(np.int32))
        target.copy_(bits.bitwise_and_(~low_bits).view(torch.float32))
    return result
