"""The sharded model, built on the meta device and then filled with this rank's rows only."""

from typing import Any

import torch
from torch.distributed.fsdp import register_fsdp_forward_method

from raytrain_app.model.kinds.heads import gives_classes
from raytrain_app.model.load.base import DTYPES, Base
from raytrain_app.model.loss.classifier import root_for
from raytrain_app.model.loss.root import ModelWithLoss
from raytrain_app.model.transforms.compiling import Compiler
from raytrain_app.model.transforms.experts import divisible_experts
from raytrain_app.model.transforms.experts.forward import keep_share
from raytrain_app.model.transforms.fast_layers import patch_layers
from raytrain_app.model.transforms.quantization.choice import quantize_layers, scale_dtype_of
from raytrain_app.model.transforms.units import fsdp_units, recompute_blocks
from raytrain_app.parallel.experts import ExpertGroup
from raytrain_app.parallel.mesh import Mesh
from raytrain_app.parallel.sharding import allocate_parameters, local_rows, local_shard, shard
from raytrain_app.training.spec import RunSpec


def shard_model(model: Any, spec: RunSpec, mesh: Mesh, compiler: Compiler | None = None) -> ModelWithLoss:
    """Applies the tuning method and FSDP to a base model on the meta device.

    Trained shards are fp32 master weights, which are cast to the precision as they are gathered.
    """
    train, parallel, method = spec.job.train, spec.job.parallel, spec.tuning_method
    dtype = DTYPES[train.precision]
    quantized = method.quantized_layers(model)
    method.apply(model, dtype)
    root = root_for(model, spec.packed)
    divided = divisible_experts(model, mesh.layout.experts)
    for experts in divided:
        experts.group = ExpertGroup.of(mesh)
    root.records_routers = bool(train.balancing_loss)
    if spec.source.trains_tower:
        model.get_input_embeddings().register_forward_hook(_needing_a_gradient)
    if compiler:
        compiler.attach(root)
    recompute_blocks(model, train.recompute)
    units = fsdp_units(model, parallel.wrap)
    quantize_layers(quantized.values(), scale_dtype_of(spec.source), dtype)  # last, as `wrap` goes by the plain layers
    for experts in divided:
        keep_share(experts)
    in_place = gives_classes(model.config)  # its short steps would spend a sixth of their time on FSDP's copies
    shard(root, units, mesh, dtype, parallel.reshard is True, parallel.offload, divided, in_place)
    register_fsdp_forward_method(root, "generate")
    return root


def _needing_a_gradient(_: Any, __: Any, embeddings: torch.Tensor) -> torch.Tensor:
    """Gives a rank without images the same backward pass as the others, or its collectives would be out of order."""
    return embeddings + embeddings.new_zeros((), requires_grad=True)


def load_sharded(spec: RunSpec, mesh: Mesh, compiler: Compiler | None = None) -> ModelWithLoss:
    parallel, method = spec.job.parallel, spec.tuning_method
    base = Base.of(spec.source)
    root = shard_model(base.model, spec, mesh, compiler)
    if not compiler:  # the compiler does better with the plain layers, and would compile these once for each layer
        patch_layers(base.model, mesh.device)
        root.skip_unread_tokens()
    buffers = dict(base.model.named_buffers(remove_duplicate=False))
    allocate_parameters(root, torch.device("cpu") if parallel.offload else mesh.device)
    base.fill_buffers(buffers, mesh.device, DTYPES[spec.job.train.precision])
    divided = {each for experts in divisible_experts(base.model, mesh.layout.experts) for each in experts.parameters()}
    for name, parameter in base.model.named_parameters():
        rows = local_rows(parameter, mesh, parameter in divided)
        local_shard(parameter).copy_(method.initial_value(base, name, parameter, rows))
    return root
