"""A whole model in one process, loaded as a worker loads its shard."""

import torch
from transformers import PreTrainedModel

from raytrain_app.model.load.base import Base
from raytrain_app.model.load.source import ModelSource
from raytrain_app.model.transforms import transformed
from raytrain_app.model.transforms.base import Build, Purpose
from raytrain_app.model.transforms.tuning.method import TuningMethod
from raytrain_app.parallel.sharding import allocate_parameters


@torch.no_grad()
def load_for_inference(
    source: ModelSource, method: TuningMethod, dtype: torch.dtype, device: torch.device
) -> PreTrainedModel:
    """Returns the model that a job starts from, with any adapter."""
    base = Base.of(source)
    model = base.model
    transformed(Build(Purpose.WHOLE, model, source, method, dtype))
    for parameter in model.parameters():
        if parameter.is_floating_point():
            parameter.data = parameter.data.to(dtype)
    buffers = dict(model.named_buffers(remove_duplicate=False))
    allocate_parameters(model, device)
    base.fill_buffers(buffers, device, dtype)
    for name, parameter in model.named_parameters():
        parameter.copy_(method.initial_value(base, name, parameter, slice(None)))
    return model.eval()
