"""The FSDP2 engine, which runs this rank's shard of the model on this rank's part of a batch."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

import torch
from torch.profiler import ProfilerActivity, profile
from transformers import PreTrainedModel

from raytrain_app.backends.fsdp.cuda import kernel_faults
from raytrain_app.backends.fsdp.optimizer import FsdpOptimizer
from raytrain_app.backends.fsdp.outputs import FsdpOutputs
from raytrain_app.config.resolved import Execution
from raytrain_app.data.batching.packing import Cost, Pack, assign_to_ranks
from raytrain_app.data.examples import Example
from raytrain_app.errors import counted
from raytrain_app.generation import GeneratorSettings
from raytrain_app.generation.workers import WorkersGenerator
from raytrain_app.model.kinds import kind_of
from raytrain_app.model.load.base import DTYPES
from raytrain_app.model.loss.root import ModelWithLoss
from raytrain_app.model.packed.micro_batch import Collator, MicroBatch
from raytrain_app.model.transforms.batch_norm import StepStatistics
from raytrain_app.model.transforms.compiling import Compiler
from raytrain_app.model.transforms.tuning.method import ReadTensor
from raytrain_app.objectives.outputs import OfOutputs
from raytrain_app.parallel.mesh import Mesh
from raytrain_app.parallel.sharding import defer_gradient_sync, full_tensor, local_rows, local_shard, reshard_all
from raytrain_app.parallel.stopwatch import Stopwatch
from raytrain_app.training.engine import WriteTrace
from raytrain_app.training.optim import Optimizer

_SHOWN_COSTS = 10


@dataclass(frozen=True)
class FsdpEngine:
    measures_examples: ClassVar[bool] = True

    execution: Execution
    weight_decay: float
    mesh: Mesh
    root: ModelWithLoss
    collator: Collator
    cost: Cost
    compiler: Compiler | None = None
    teacher: ModelWithLoss | None = None
    uses_dropout: bool = True
    statistics: StepStatistics | None = None  # with `model.batch_norm: batch`
    expert_faults: dict[str, str | None] = field(default_factory=dict)  # as found at start-up
    data_stopwatch: Stopwatch = field(default_factory=lambda: Stopwatch(torch.device("cpu")))

    @property
    def model(self) -> PreTrainedModel:
        return self.root.model

    def describe(self) -> str:
        execution = self.execution
        workers = counted(self.mesh.workers, f"{execution.device} worker")
        parts = [
            f"{workers} ({self.mesh.layout.describe()})",
            execution.precision,
            f"micro_tokens {execution.micro_tokens}",
            f"recompute {execution.recompute}",
            f"threads {execution.threads}",
        ]
        if execution.reshard == "step":
            parts.append("reshard step")
        if self.collator.share_prefixes:
            parts.append("sharing prefixes")
        if self.compiler:
            parts.append("compiled")
        return ", ".join(parts)

    def packs(self, examples: Sequence[Example]) -> list[Pack]:
        """Returns this rank's packs. Every rank computes the whole assignment of examples to ranks."""
        layout = self.mesh.layout
        capacity = self.execution.micro_tokens * layout.context if self.root.packed else 1
        with self.data_stopwatch.waiting():
            rounds = assign_to_ranks(examples, layout.data, capacity, self.cost, self.collator.share_prefixes)
        return [packs[self.mesh.data_rank] for packs in rounds]

    def micro_batches(self, examples: Sequence[Example]) -> list[MicroBatch]:
        return [self._micro_batch(pack) for pack in self.packs(examples)]

    def forward_backward(self, micro_batch: MicroBatch, loss_of: OfOutputs, is_last: bool) -> torch.Tensor:
        """Runs a micro-batch. Only the last reduces gradients across replicas, unless they are offloaded."""
        execution = self.execution
        defer_gradient_sync(
            self.root,
            across_replicas=not (is_last or execution.offload),
            across_shards=not is_last and execution.reshard == "step",
            resharding=not is_last and self.mesh.layout.gathers_once(execution.reshard),
        )
        if self.root.training != self.uses_dropout:
            self.root.train(self.uses_dropout)
        if self.statistics:
            self.statistics.has_examples = micro_batch.pack[0].targets > 0
        with self.compiler.training_on(micro_batch) if self.compiler else nullcontext():
            loss = loss_of(self._outputs(micro_batch))
            loss.backward()
        return loss.detach()

    def build_optimizer(self, optimizer: Optimizer) -> FsdpOptimizer:
        precision = self.execution.precision
        return FsdpOptimizer(self.model, optimizer, self.weight_decay, precision, self.mesh, self.statistics)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        self.root.eval()
        yield
        reshard_all(self.root)

    def forward(self, pack: Pack, value_of: OfOutputs) -> torch.Tensor:
        return value_of(self._outputs(self._micro_batch(pack)))

    def generator(self, settings: GeneratorSettings) -> WorkersGenerator:
        dtype = DTYPES[self.execution.precision]
        return WorkersGenerator(self.root, self.collator, self.mesh, settings, dtype, self.execution.reshard is True)

    def weights(self) -> ReadTensor:
        state = self.model.state_dict()
        parameters = dict(self.model.named_parameters(remove_duplicate=False))

        def read(name: str, dtype: torch.dtype) -> torch.Tensor:
            if name in parameters:
                return full_tensor(state[name], self.mesh, dtype)
            return state[name].to(dtype)

        return read

    def gradient(self, name: str) -> torch.Tensor:
        parameter = self.model.get_parameter(name)
        if parameter.grad is None:  # none of the step's examples reached the parameter
            return torch.zeros_like(full_tensor(parameter, self.mesh), device="cpu")
        return full_tensor(parameter.grad, self.mesh).cpu()

    def assign(self, name: str, value: torch.Tensor) -> None:
        parameter = self.model.get_parameter(name)
        local_shard(parameter).copy_(value[local_rows(parameter, self.mesh)])

    def kernel_faults(self) -> dict[str, str | None]:
        """Tries the GPU's kernels. The CPU has only the portable attention kernel."""
        if self.mesh.device.type != "cuda" or not self.root.packed or not kind_of(self.model.config).reads_tokens:
            return self.expert_faults
        return kernel_faults(self.model.config, self.mesh, DTYPES[self.execution.precision]) | self.expert_faults

    def totals(self) -> dict[str, float]:
        return {}

    @contextmanager
    def profiling(self) -> Iterator[WriteTrace]:
        def write(file: Path) -> Iterator[str]:
            profiler.export_chrome_trace(str(file))
            return _top_costs(profiler, on_cuda)

        on_cuda = self.mesh.device.type == "cuda"
        activities = [ProfilerActivity.CPU, ProfilerActivity.CUDA] if on_cuda else [ProfilerActivity.CPU]
        with profile(activities=activities, acc_events=True) as profiler:
            yield write

    def _outputs(self, micro_batch: MicroBatch) -> FsdpOutputs:
        if micro_batch.pending:
            with self.data_stopwatch.waiting():
                micro_batch.pending.wait()
        return FsdpOutputs(self.root, micro_batch, self.teacher)

    def _micro_batch(self, pack: Pack) -> MicroBatch:
        with self.data_stopwatch.waiting():
            return self.collator(pack)


def _top_costs(profiler: profile, on_cuda: bool) -> Iterator[str]:
    costs = [
        (event.self_device_time_total if on_cuda else event.self_cpu_time_total, event.count, event.key)
        for event in profiler.key_averages()
        if not on_cuda or (event.device_type.name == "CUDA" and not event.is_user_annotation)  # kernels, each once
    ]
    total = sum(microseconds for microseconds, _, _ in costs) or 1
    for microseconds, calls, name in sorted(costs, reverse=True)[:_SHOWN_COSTS]:
        yield f"  {microseconds / total:6.1%} {microseconds / 1000:10.1f} ms {calls:7,} x  {name[:70]}"
