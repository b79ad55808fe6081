"""Setting a process up for its GPU, and finding out which kernels it can trust."""

import os

import torch
from transformers import PretrainedConfig

from raytrain_app.model.packed.attention import fused, verification
from raytrain_app.model.transforms.experts import has_experts
from raytrain_app.model.transforms.experts.verification import grouped_fault
from raytrain_app.parallel import compat
from raytrain_app.parallel.mesh import Mesh, all_gather_objects


def configure_cuda() -> None:
    # Every pack has a new shape. cuDNN would plan its attention anew for each, and the allocator's blocks would
    # fragment, with memory planned to 90%.
    torch.backends.cuda.enable_cudnn_sdp(False)
    given = os.environ.get("PYTORCH_CUDA_ALLOC_CONF") or os.environ.get("PYTORCH_ALLOC_CONF") or ""
    if "expandable_segments" not in given and "backend" not in given:
        compat.set_allocator_settings(f"{given},expandable_segments:True".lstrip(","))


def kernel_faults(config: PretrainedConfig, mesh: Mesh, dtype: torch.dtype) -> dict[str, str | None]:
    """Tries the attention kernels. This is a collective."""
    return on_every_rank(local_faults(config, mesh.device, dtype), mesh)


def expert_faults(config: PretrainedConfig, device: torch.device, dtype: torch.dtype) -> dict[str, str | None]:
    """Tries the grouped matmul, if the model has experts."""
    return {"grouped": grouped_fault(device, dtype)} if has_experts(config) else {}


def on_every_rank(own_faults: dict[str, str | None], mesh: Mesh) -> dict[str, str | None]:
    """Maps each kernel that applies on every rank to its first fault, or to None if it works. This is a collective."""
    by_rank = all_gather_objects(own_faults, mesh.host_group)
    names = [name for name in by_rank[0] if all(name in faults for faults in by_rank)]
    return {name: next(filter(None, (faults[name] for faults in by_rank)), None) for name in names}


def local_faults(config: PretrainedConfig, device: torch.device, dtype: torch.dtype) -> dict[str, str | None]:
    head_dim = verification.head_dim_of(config)
    faults = {}
    has_varlen = compat.HAS_VARLEN_ATTENTION and device.type == "cuda"
    has_flash = has_varlen and torch.cuda.get_device_capability(device)[0] >= 8  # Ampere or later
    if has_flash and dtype.itemsize == 2 and fused.fits(head_dim):
        faults["flash"] = verification.flash_fault(device, dtype, head_dim)
        if not faults["flash"]:
            faults["flash_sinks"] = verification.flash_sinks_fault(device, dtype, head_dim)
    faults["bucketed"] = verification.bucketed_fault(device, dtype, head_dim)
    return faults
