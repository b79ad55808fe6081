"""The real sharding and step code as one rank of many, on fake tensors, with what it holds and sends counted."""

import weakref
from collections import Counter
from dataclasses import dataclass
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from raytrain_app.backends.fsdp.engine import FsdpEngine
from raytrain_app.backends.fsdp.loading import shard_model
from raytrain_app.config.resolved import Execution
from raytrain_app.model.kinds import kind_of
from raytrain_app.model.load.building import empty_model
from raytrain_app.model.load.source import resolve_source
from raytrain_app.model.loss.chunked import CHUNK_LOGITS, FROZEN_CHUNK_LOGITS
from raytrain_app.model.transforms.units import cost_of
from raytrain_app.objectives.sft.objective import Supervised
from raytrain_app.parallel.context import ContextParallelGroup
from raytrain_app.parallel.layout import Layout
from raytrain_app.parallel.mesh import Mesh
from raytrain_app.parallel.sharding import local_shard
from raytrain_app.training.loop import accumulate_gradients
from raytrain_app.training.optim.adamw import AdamW
from raytrain_app.training.spec import RunSpec
from raytrain_app.training.worker import Worker


class Ledger(TorchDispatchMode):
    """Follows every storage that an operation returns, and each collective's bytes as a ring would send them."""

    def __init__(self):
        super().__init__()
        self.sizes, self.held, self.peak, self.sent = {}, 0, 0, Counter()

    def note(self, storage):
        if (key := id(storage)) not in self.sizes:
            weakref.finalize(storage, self.forget, key)
        self.held += storage.nbytes() - self.sizes.get(key, 0)
        self.sizes[key], self.peak = storage.nbytes(), max(self.peak, self.held)

    def forget(self, key):
        self.held -= self.sizes.pop(key)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(kind is not FakeTensor and kind is not torch.Tensor for kind in types):
            return NotImplemented  # a DTensor comes back here as its local tensors
        result = func(*args, **kwargs or {})
        for leaf in tree_leaves(result):
            if isinstance(leaf, FakeTensor) and leaf.fake_mode is self.fake and leaf.device.type == "cpu":
                self.note(leaf.untyped_storage())
        return result

    def counting(self, name, passes=1):
        real = getattr(dist, name)

        def collective(*args, **kwargs):
            whole = max(leaf.nbytes for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor))
            size = kwargs["group"].size()
            self.sent[name] += passes * whole * (size - 1) / size
            return real(*args, **kwargs)

        return patch.object(dist, name, collective)


@dataclass
class Simulated:
    peak: int
    state: dict  # bytes, by part
    sent: int


def simulate(job, examples):
    """One step with the optimizer's state in place, as every step but the first has it."""
    source, _ = resolve_source(job.model, weights=False)
    workers, ledger, resize = job.parallel.workers, Ledger(), torch.UntypedStorage.resize_
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=workers)
    try:
        layout = Layout.of([rank // 8 for rank in range(workers)], job.parallel.context, job.parallel.shard)
        with patch.object(dist.ProcessGroup, "set_timeout"):  # a fake group has none
            mesh = Mesh.of(layout, torch.device("cpu"))
        model = empty_model(source.config(), False)
        spec = RunSpec(job, None, None, source, Supervised(job), AdamW(), True, examples, None, (), ())
        execution = Execution.of(job, workers=workers, device="cpu", precision=job.train.precision)
        root = shard_model(model, spec, execution, mesh).root
        context = ContextParallelGroup(layout.context, (0,), mesh.context_group)
        collator = kind_of(model.config).collator(model.config, mesh.device, context=context)
        engine = FsdpEngine(execution, 0.0, mesh, root, collator, cost_of(model))
        worker = Worker(spec, execution, None, mesh, engine, [], None)
        ledger.fake = FakeTensorMode(allow_non_fake_inputs=True)
        with (
            ledger.fake,
            ledger,
            patch.dict(CHUNK_LOGITS, cpu=CHUNK_LOGITS["cuda"]),
            patch.dict(FROZEN_CHUNK_LOGITS, cpu=FROZEN_CHUNK_LOGITS["cuda"]),
            patch.object(torch.UntypedStorage, "resize_", lambda it, size: ledger.note(resize(it, size))),
            patch("raytrain_app.parallel.context.object_of", return_value=context),  # a fake handle has no value
            ledger.counting("all_gather_single"),
            ledger.counting("reduce_scatter_single"),
            ledger.counting("all_reduce", passes=2),
        ):
            root.to_empty(device="cpu")
            adamw = engine.build_optimizer(spec.optimizer)
            moments = [each[name] for each in adamw.state()["optimizer"].values() for name in each if "avg" in name]
            accumulate_gradients(worker, examples, 1)
            parts = {
                "parameters": root.parameters(),
                "gradients": [parameter.grad for parameter in adamw.parameters],
                "optimizer": moments,
            }
            state = {name: sum(local_shard(tensor).nbytes for tensor in tensors) for name, tensors in parts.items()}
        return Simulated(ledger.peak, state, sum(ledger.sent.values()))
    finally:
        dist.destroy_process_group()
