"""The sharded model, built on the meta device and then filled with this rank's rows only."""

import torch
from transformers import PreTrainedModel

from raytrain_app.config.resolved import Execution
from raytrain_app.model.load.base import DTYPES, Base
from raytrain_app.model.loss.root import ModelWithLoss
from raytrain_app.model.transforms import transformed
from raytrain_app.model.transforms.base import Build, Purpose, Sharding
from raytrain_app.model.transforms.compiling import Compiler
from raytrain_app.model.transforms.experts import loop_over_other_experts
from raytrain_app.model.transforms.fast_layers import patch_layers
from raytrain_app.parallel.mesh import Mesh
from raytrain_app.parallel.sharding import allocate_parameters, fill_from_shards, local_rows
from raytrain_app.training.spec import RunSpec


def shard_model(
    model: PreTrainedModel, spec: RunSpec, execution: Execution, mesh: Mesh, compiler: Compiler | None = None
) -> Build:
    """Applies every transform to a base model on the meta device."""
    sharding = Sharding(execution, mesh, spec.packed, bool(spec.job.train.balancing_loss), compiler)
    dtype = DTYPES[execution.precision]
    return transformed(Build(Purpose.SHARDED, model, spec.source, spec.tuning_method, dtype, sharding))


def load_sharded(spec: RunSpec, execution: Execution, mesh: Mesh, compiler: Compiler | None = None) -> ModelWithLoss:
    base = Base.of(spec.source)
    build = shard_model(base.model, spec, execution, mesh, compiler)
    root = build.root
    assert root
    if mesh.device.type == "cuda":
        loop_over_other_experts(base.model)
    if not compiler:  # the compiler does better with the plain layers, and would compile these once for each layer
        patch_layers(base.model, mesh.device)
        root.skip_unread_tokens()

    buffers = dict(base.model.named_buffers(remove_duplicate=False))
    allocate_parameters(root, torch.device("cpu") if execution.offload else mesh.device)
    base.fill_buffers(buffers, mesh.device, build.dtype)
    divided = {parameter for module in build.divided for parameter in module.parameters()}
    for name, parameter in base.model.named_parameters():
        rows = local_rows(parameter, mesh, parameter in divided)
        fill_from_shards(parameter, build.method.initial_value(base, name, parameter, rows), mesh, parameter in divided)
    return root
