"""Writes the current weights as the files that a server loads: a plain LoRA adapter, or else the whole model."""

import json
import zlib
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import torch
from safetensors.torch import save
from transformers import PreTrainedModel

from raytrain_app.config.schema.server import can_be_an_adapter
from raytrain_app.model.load.base import DTYPES, Base
from raytrain_app.model.load.files import ADAPTER, MODEL
from raytrain_app.model.transforms.tuning import tuning_method_for
from raytrain_app.model.transforms.tuning.lora_config import as_plain_lora
from raytrain_app.model.transforms.tuning.method import ReadTensor, TunedWeights
from raytrain_app.training.export.rounding import loses_bits, rounded
from raytrain_app.training.export.safetensors_writer import write_model
from raytrain_app.training.worker import Worker


class WeightsWriter:
    """Takes the weights from the workers' shards if they train, and otherwise from the model's files."""

    def __init__(self, worker: Worker, may_be_an_adapter: bool) -> None:
        self._worker = worker
        spec = worker.spec
        self._method = tuning_method_for(spec.job, spec.source)
        # A server starts on model.path. An earlier stage may differ from that too little for any test to tell.
        has_servers_base = spec.source.adapter is not None or not spec.job.model.init_from
        is_plain = can_be_an_adapter(spec.job.model) and not spec.source.trained_ids
        self.is_adapter = may_be_an_adapter and is_plain and has_servers_base

    def write(self, folder: Path) -> int:
        """Writes on rank 0, while the other ranks `help`. Returns a checksum of whole weights, as bf16 holds them."""
        weights = self._tuned_weights()
        if self.is_adapter:
            assert weights.adapter
            (folder / ADAPTER.weights).write_bytes(save(weights.adapter.tensors, metadata={"format": "pt"}))
            as_plain_lora(weights.adapter.config).save_pretrained(folder)
            return 0
        checksum = 0

        def read(name: str, dtype: torch.dtype) -> torch.Tensor:
            nonlocal checksum
            tensor = self._read(weights, name, dtype).cpu()
            checksum = zlib.crc32(tensor.bfloat16().reshape(-1).view(torch.uint8).numpy().data, checksum)
            return tensor

        shapes = self._base.model.state_dict()
        plan = dict(self._stored_tensors(lambda name, dtype: shapes[name].to("meta", dtype), is_plan=True))
        tensors = self._stored_tensors(read)
        try:
            write_model(folder, plan, tensors)
        finally:
            for _ in tensors:  # if the disk is full, the other ranks still expect every gather
                pass
        (folder / MODEL.config).write_text(json.dumps(self._worker.spec.source.settings))
        return checksum

    def help(self) -> None:
        """Joins the gathers of rank 0's `write`."""
        if self._worker.spec.train is None or self._worker.mesh.rank not in self._worker.mesh.layout.first_replica:
            return
        weights = self._tuned_weights()
        if weights.is_collective:
            for first_name, dtype in self._dtypes.items():
                for name in self._base.weights.origins[first_name].names:
                    gathered = weights.read(name, self._dtype_to_read(weights, name, dtype))
                    gathered.flatten()[:1].cpu()  # waits, so that the gathers don't pile up

    @cached_property
    def _base(self) -> Base:
        return Base.of(self._worker.spec.source)

    @cached_property
    def _dtypes(self) -> dict[str, torch.dtype]:
        """The checkpoint's dtype for each group of weights that it stores together, by the group's first name."""
        weights = self._base.weights
        return {origin.names[0]: weights.stored[origin.first_key].dtype for origin in weights.origins.values()}

    def _tuned_weights(self) -> TunedWeights:
        worker = self._worker
        if worker.spec.train is None:
            return self._method.tuned_weights(self._base, *self._from_files())
        return self._method.tuned_weights(self._base, worker.engine.model, worker.engine.weights())

    def _from_files(self) -> tuple[PreTrainedModel, ReadTensor]:
        """Returns the model on the meta device, with any adapter, and a reader of the values that it would load."""
        start = Base.of(self._worker.spec.source)
        self._method.apply(start.model, torch.float32)
        tensors = start.model.state_dict(keep_vars=True)

        def read(name: str, dtype: torch.dtype) -> torch.Tensor:
            return self._method.initial_value(start, name, tensors[name], slice(None)).to(dtype)

        return start.model, read

    def _read(self, weights: TunedWeights, name: str, dtype: torch.dtype) -> torch.Tensor:
        tensor = weights.read(name, self._dtype_to_read(weights, name, dtype))
        return tensor if tensor.dtype == dtype else rounded(tensor, dtype, self._worker.job.seed, name)

    def _dtype_to_read(self, weights: TunedWeights, name: str, dtype: torch.dtype) -> torch.dtype:
        """Returns fp32 for a weight that is to be rounded stochastically, since the nearest value loses small updates.

        Only workers that train whole weights in this dtype compute with the nearest values themselves.
        """
        workers_round_alike = not weights.adapter and DTYPES.get(self._worker.job.train.precision) == dtype
        return torch.float32 if loses_bits(dtype) and weights.is_changed(name) and not workers_round_alike else dtype

    def _stored_tensors(self, read: ReadTensor, is_plan: bool = False) -> Iterator[tuple[str, torch.Tensor]]:
        """Yields the tensors under the checkpoint's own keys, with those that only the server builds, as a tower."""
        weights = self._base.weights
        for first_name, dtype in self._dtypes.items():
            origin = weights.origins[first_name]
            yield from origin.revert(self._base.model, {name: read(name, dtype) for name in origin.names}).items()
        for key in weights.unused:
            yield key, weights.stored[key] if is_plan else weights.read_key(key)
