"""The XLA engine. Each micro-batch is one graph, which the devices run while Python traces the next."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from itertools import chain

import numpy as np
import torch
import torch.nn.functional as F
import torch_xla
from torch import nn

from raytrain_app.backends.xla.adamw import TracedAdamW
from raytrain_app.backends.xla.clock import Clock
from raytrain_app.backends.xla.devices import Devices
from raytrain_app.backends.xla.engines.micro_batches import TokenLossOutputs, XlaMicroBatch
from raytrain_app.backends.xla.engines.shapes import Arrays, Shapes
from raytrain_app.backends.xla.loading import Loaded
from raytrain_app.config.resolved import Execution, ResolvedJob
from raytrain_app.data.batching.packing import Pack
from raytrain_app.data.examples import IGNORED, Example
from raytrain_app.errors import JobError, counted
from raytrain_app.generation import Completion, Generator, GeneratorSettings, ReplyRequest
from raytrain_app.generation.padded import PaddedGenerator, padded_batch_size
from raytrain_app.model.loss.distribution import Decoding
from raytrain_app.model.transforms.tuning.method import ReadTensor
from raytrain_app.objectives.outputs import OfOutputs
from raytrain_app.parallel.mesh import all_gather_objects, on_rank_zero
from raytrain_app.parallel.stopwatch import Stopwatch
from raytrain_app.training.engine import WriteTrace
from raytrain_app.training.optim import Optimizer


class XlaEngine:
    measures_examples = False

    def __init__(
        self, job: ResolvedJob, execution: Execution, devices: Devices, loaded: Loaded, shapes: Shapes
    ) -> None:
        self._job = job
        self._execution = execution
        self._devices = devices
        self._shapes = shapes
        self.loaded = loaded
        self.model = loaded.plain
        self.data_stopwatch = Stopwatch(torch.device("cpu"))
        self._clock = Clock()
        self._padded_tokens = 0

    def describe(self) -> str:
        execution = self._execution
        devices = self._devices
        replicas = devices.count // devices.share.shards
        if not devices.is_sharded:
            layout = "data parallel"
        elif replicas > 1:
            layout = f"FSDPv2 in {replicas} replicas"
        else:
            layout = "FSDPv2"
        workers = counted(devices.share.hosts, "xla worker")
        device_count = counted(devices.count, f"{devices.kind} device")
        return (
            f"{workers} ({device_count}; {layout}), "
            f"{execution.precision}, micro_tokens {execution.micro_tokens}, recompute {execution.recompute}"
        )

    def kernel_faults(self) -> dict[str, str | None]:
        return {}

    def packs(self, examples: Sequence[Example]) -> list[Pack]:
        with self.data_stopwatch.waiting():
            return self._shapes.packs(examples)

    def micro_batches(self, examples: Sequence[Example]) -> list[XlaMicroBatch]:
        return [self._micro_batch(pack) for pack in self.packs(examples)]

    def forward_backward(self, micro_batch: XlaMicroBatch, loss_of: OfOutputs, is_last: bool) -> torch.Tensor:
        # The loop seeds torch's generator by rank, and the graph takes one seed on all hosts.
        torch_xla.manual_seed(on_rank_zero(lambda: int(torch.randint(1 << 31, ()))))
        self.loaded.running.train()
        loss = micro_batch.run(loss_of)
        with self._clock.tracing():
            loss.backward()
            self._adamw.collect()
            loss = self._own_part(loss.detach())
        torch_xla.sync()
        return loss

    def build_optimizer(self, optimizer: Optimizer) -> TracedAdamW:
        self._adamw = TracedAdamW(self.loaded, self._job.train, self._devices, self._clock)
        return self._adamw

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        self.loaded.running.eval()
        yield

    def forward(self, pack: Pack, value_of: OfOutputs) -> torch.Tensor:
        loss = self._own_part(self._micro_batch(pack).run(value_of))
        torch_xla.sync()
        return loss

    def generator(self, settings: GeneratorSettings) -> Generator:
        batch_size = padded_batch_size(self.model, settings)
        generate = partial(self._generate_batch, settings.stop_ids, batch_size)
        return PaddedGenerator(generate, self.model.config, batch_size)

    def _generate_batch(
        self,
        stop_ids: list[int],
        batch_size: int,
        requests: Sequence[ReplyRequest],
        max_new_tokens: int,
        decoding: Decoding,
    ) -> list[Completion]:
        """Generates all hosts' replies together, since they run one graph, and returns this host's."""
        if decoding.temperature:
            raise JobError("sampling.temperature: the XLA back end decodes only greedily; use 0, or another device.")
        share = self._devices.share
        by_host = all_gather_objects([request.prompt for request in requests])
        prompts = list(chain(*by_host))
        batch_size *= share.hosts
        inputs, growing, last = self._shapes.for_generation(self.model.config, prompts, batch_size, max_new_tokens)
        replies: list[list[int]] = [[] for _ in prompts]
        active = list(range(len(prompts)))
        next_tokens = self._decoder(inputs, last)
        while active:
            chosen = next_tokens()
            for row in active:
                replies[row].append(chosen[row])
            active = [row for row in active if chosen[row] not in stop_ids and len(replies[row]) < max_new_tokens]
            for row in active:
                last[row] += 1
                growing[row, last[row]] = chosen[row]
        first = sum(map(len, by_host[: share.host]))
        return [Completion.of(reply, [], stop_ids) for reply in replies[first : first + len(requests)]]

    def weights(self) -> ReadTensor:
        # A tied weight is trained under the first of its names.
        first_names = {parameter: name for name, parameter in self.model.named_parameters()}
        named = self.model.named_parameters(remove_duplicate=False)
        masters = {name: self.loaded.trained[first_names[p]].master for name, p in named if p.requires_grad}
        running = {name: value.cpu() for name, value in self.loaded.running_statistics.items()}
        buffers = self.model.state_dict() | running

        def read(name: str, dtype: torch.dtype) -> torch.Tensor:
            tensor = self._whole(masters[name]) if name in masters else buffers[name]
            return tensor.to(dtype)

        return read

    def gradient(self, name: str) -> torch.Tensor:
        return self._whole(self._adamw.gradients[name])

    def assign(self, name: str, value: torch.Tensor) -> None:
        self.loaded.trained[name].assign(lambda dtype: self._devices.weight(value.to(dtype)))

    def totals(self) -> dict[str, float]:
        return self._clock.totals() | {"padded_tokens": self._padded_tokens}

    def profiling(self) -> AbstractContextManager[WriteTrace]:
        return self._clock.profiling()

    def _micro_batch(self, pack: Pack) -> XlaMicroBatch:
        return XlaMicroBatch(pack, TokenLossOutputs(partial(self._summed_loss, pack)))

    def _own_part(self, value: torch.Tensor) -> torch.Tensor:
        """Divides a loss by the number of hosts, since each has the whole batch's and the loop sums over ranks.

        A tensor with a value for each row is left as it is.
        """
        return value if value.ndim else value / self._devices.share.hosts

    def _whole(self, weight: torch.Tensor) -> torch.Tensor:
        return self._devices.whole(self._devices.part(weight))

    def _inputs(self, pack: Pack) -> tuple[dict[str, torch.Tensor], np.ndarray]:
        """Returns the model's inputs, on the devices, and the target (or IGNORED) of each position that it scores."""
        inputs, targets = self._shapes.padded(pack)
        self._padded_tokens += inputs["input_ids"].size
        if "labels" in inputs:  # the decoder's tokens of an encoder-decoder
            self._padded_tokens += targets.size
        return self._to_devices(inputs), targets

    def _summed_loss(self, pack: Pack, scale: float) -> torch.Tensor:
        with self.data_stopwatch.waiting():
            tensors, targets = self._inputs(pack)
            # The scale is passed as data, since as a constant some of its values would compile a new graph.
            scales = self._devices.batch(np.where(targets == IGNORED, 0, scale).astype(np.float32))
            target_ids = self._devices.batch(targets.clip(0))
        with self._clock.tracing():
            logits = self.loaded.running(**tensors, use_cache=False).logits
            self._devices.keep_as_batch(logits)
            losses = F.cross_entropy(logits.flatten(0, 1).float(), target_ids.flatten(), reduction="none")
            return (losses * scales.flatten()).sum()

    def _decoder(self, inputs: Arrays, positions: np.ndarray) -> Callable[[], list[int]]:
        """Returns a function that chooses each row's next token, from arrays that the caller keeps up to date.

        It runs a whole forward pass, since the model's own cache grows, and would be compiled at each length.
        """
        return lambda: self._read(self._likeliest(self._to_devices(inputs), positions))

    def _likeliest(self, inputs: dict[str, torch.Tensor], positions: np.ndarray) -> torch.Tensor:
        """Returns the likeliest token after each row's position. The head sees only those positions."""

        def select_positions(_: nn.Module, hidden: tuple[torch.Tensor]) -> torch.Tensor:
            return hidden[0].gather(1, indices[:, :, None].expand(-1, -1, hidden[0].shape[-1]))

        model = self.loaded.running
        indices = self._devices.batch(positions)
        with model.get_output_embeddings().register_forward_pre_hook(select_positions):
            return model(**inputs, use_cache=False).logits[:, 0].argmax(-1)

    def _read(self, chosen: torch.Tensor) -> list[int]:
        torch_xla.sync()
        return chosen.tolist()

    def _to_devices(self, inputs: Arrays) -> dict[str, torch.Tensor]:
        return {name: self._devices.batch(array) for name, array in inputs.items()}
