"""How much memory a device has, and how fast it can multiply."""

import re
import resource
import sys
import time
from dataclasses import dataclass
from functools import cache

import torch

from raytrain_app.config.tpus import CHIPS
from raytrain_app.errors import JobError, suggest
from raytrain_app.parallel.compat import cpu_capabilities
from raytrain_app.planning.host_memory import free_host_memory

_GIB = 1 << 30
_CUDA_OWN_BYTES = 3 << 29  # the CUDA context and NCCL's buffers, which torch's allocator never sees
_USABLE = 0.9  # the rest is for fragmentation, and for the estimate's error

# GiB that a program sees, and the maker's dense TFLOP/s in half precision and in fp32. The usual size comes first.
_GPUS = {
    "T4": (15, 65, 8.1),
    "V100-16GB": (16, 125, 15.7),
    "V100-32GB": (32, 125, 15.7),
    "A10": (22, 125, 31.2),
    "A10G": (22, 70, 35),
    "L4": (22, 121, 30.3),
    "L40": (44, 181, 90.5),
    "L40S": (44, 362, 91.6),
    "RTX3090": (24, 71, 35.6),
    "RTX4090": (24, 165, 82.6),
    "A6000": (47, 155, 38.7),
    "A100-80GB": (79, 312, 19.5),
    "A100-40GB": (39, 312, 19.5),
    "H100-80GB": (79, 989, 67),
    "H100-PCIe": (79, 756, 51),
    "H100-NVL": (93, 835, 60),
    "H200": (140, 989, 67),
    "B200": (178, 2250, 75),
}
_WITH_GROUPED_KERNEL = ("H100", "H200", "B200")  # the known GPUs of compute capability 9 or 10
_UNITS = {"M": 10**6, "G": 10**9, "T": 10**12, "MI": 1 << 20, "GI": _GIB, "TI": 1 << 40}


@dataclass(frozen=True)
class Device:
    name: str
    memory: int  # for one worker
    kind: str | None = None  # cpu, cuda or xla, if the name says
    has_bf16: bool = True

    @property
    def lacks_grouped_kernel(self) -> bool:
        """Tells whether this is a GPU on which torch's grouped matmul is known to be a loop, even in bf16."""
        name = _known_gpu(self.name)
        return name is not None and not name.startswith(_WITH_GROUPED_KERNEL)

    def room(self, kind: str) -> int:
        """Returns the largest memory estimate that counts as fitting on this device."""
        return usable(self.memory - _CUDA_OWN_BYTES if kind == "cuda" else self.memory)


def usable(memory: float) -> int:
    return max(0, int(memory * _USABLE))


def named_device(text: str) -> Device:
    """Parses `--device`, which is the name of a GPU or a TPU, or an amount of memory."""
    tpu = re.sub(r"^tpu[ _-]?", "", text.strip().lower())
    if tpu in CHIPS:
        return Device(tpu, CHIPS[tpu].memory, "xla")
    size = re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?([MGT]I?)B?", text.strip().upper())
    if size:
        return Device(text.strip(), int(float(size[1]) * _UNITS[size[2]]))
    name = _known_gpu(text)
    if name:
        has_bf16 = not name.startswith(("T4", "V100"))
        stated = re.search(r"(?<![A-Z\d])(\d{2,3}) ?GI?B?\b", text.upper())
        if stated and not 0.9 < _GPUS[name][0] / int(stated[1]) < 1.1:
            return Device(text.strip(), int(0.98 * int(stated[1]) * _GIB), "cuda", has_bf16)
        return Device(name, _GPUS[name][0] * _GIB, "cuda", has_bf16)
    raise JobError(f"--device: {text} is not a known GPU, nor a size such as 24GiB; {suggest(text, [*_GPUS, *CHIPS])}")


def known_device(text: str | None) -> str | None:
    """Returns `text` if it names a GPU that can be planned for."""
    return text if text and _known_gpu(text) else None


def _known_gpu(text: str) -> str | None:
    """Returns the key of `_GPUS` that `text` names. A driver's spelling, such as `NVIDIA A100-SXM4-40GB`, works too."""
    words = re.findall(r"[A-Z\d]+", re.sub(r"RTX[ _-]*(?=\d)", "RTX", text.upper()))
    sizes = [re.fullmatch(r"(\d+)(G|GIB)?", word) for word in words]
    words += [f"{size[1]}GB" for size in sizes if size]
    variants = [name for name in _GPUS if name.split("-")[0] in words]
    return max(variants, key=lambda name: name.upper().split("-")[-1] in words, default=None)


def has_fast_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return bool(cpu_capabilities().get("amx_bf16"))  # without matrix units, bf16 is slower than fp32


def peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def free_memory(device: torch.device) -> int:
    """Returns the bytes free now. For the CPU, that is what the node's workers share."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - _CUDA_OWN_BYTES // 2
    return free_host_memory()


def unused_memory(device: torch.device) -> int:
    """Returns the bytes that this process could still allocate."""
    return free_memory(device) - (torch.cuda.memory_allocated(device) if device.type == "cuda" else 0)


@cache
def peak_flops(device: torch.device, dtype: torch.dtype, threads: int) -> float:
    """Returns the maker's figure for a known GPU, or else measures it. `threads` is only a key of the cache."""
    return rated_flops(device, dtype) or measured_flops(device, dtype)


def rated_flops(device: torch.device, dtype: torch.dtype) -> float | None:
    """Returns the maker's FLOP/s for dense matrix products, or None for an unknown device."""
    return rated_flops_of(torch.cuda.get_device_name(device), dtype) if device.type == "cuda" else None


def rated_flops_of(gpu: str, dtype: torch.dtype) -> float | None:
    if gpu in CHIPS:  # a TPU multiplies fp32 numbers in six passes of bf16
        return CHIPS[gpu].flops / (6 if dtype == torch.float32 else 1)
    name = _known_gpu(gpu)
    if not name:
        return None
    _, in_half_precision, in_fp32 = _GPUS[name]
    return 1e12 * (in_fp32 if dtype == torch.float32 else in_half_precision)


def measured_flops(device: torch.device, dtype: torch.dtype) -> float:
    size = 8192 if device.type == "cuda" else 768
    matrix = torch.ones(size, size, dtype=dtype, device=device)
    product = torch.empty_like(matrix)  # faulting in a new one each time would cost a fifth of the speed
    seconds: list[float] = []
    while sum(seconds) < 0.5:
        started = time.perf_counter()
        torch.mm(matrix, matrix, out=product)[0, 0].item()  # reading it waits for a GPU
        seconds.append(time.perf_counter() - started)
    return 2 * size**3 / min(seconds)
