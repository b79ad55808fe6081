"""The XLA engine for decoders that pack: rows of fixed length, and generation with a static cache."""

from collections.abc import Callable, Sequence

import numpy as np
import torch

from raytrain_app.backends.xla.attention import Cache, Pass, RowAttention
from raytrain_app.backends.xla.devices import Devices
from raytrain_app.backends.xla.engines.micro_batches import XlaMicroBatch
from raytrain_app.backends.xla.engines.padded import XlaEngine
from raytrain_app.backends.xla.engines.rows import PackedRows, RowShapes
from raytrain_app.backends.xla.engines.shapes import Arrays, Shapes
from raytrain_app.backends.xla.loading import Loaded
from raytrain_app.config.resolved import Execution, ResolvedJob
from raytrain_app.data.batching.packing import Pack
from raytrain_app.data.examples import Example

_WARM_UP_STEPS = 2  # a graph's first run may change how its results are sharded, and its second then compiles too


class PackedEngine(XlaEngine):
    def __init__(
        self,
        job: ResolvedJob,
        execution: Execution,
        devices: Devices,
        loaded: Loaded,
        shapes: Shapes,
        rows: RowShapes,
        faults: dict[str, str | None],
    ) -> None:
        super().__init__(job, execution, devices, loaded, shapes)
        self._rows = rows
        self._faults = faults
        self._attention = RowAttention(loaded.running, devices, uses_flash=faults == {"flash": None})
        self._steps = 0

    def describe(self) -> str:
        shapes = " and ".join(f"{rows} x {length}" for rows, length in self._rows.shapes)
        kernel = "flash" if self._attention.uses_flash else "blockwise"
        return f"{super().describe()}, packed in {shapes}, {kernel} attention"

    def kernel_faults(self) -> dict[str, str | None]:
        return self._faults

    def packs(self, examples: Sequence[Example]) -> list[Pack]:
        return [*self._packed_rows(examples)]

    def micro_batches(self, examples: Sequence[Example]) -> list[XlaMicroBatch]:
        """Adds empty micro-batches to the first steps, so that no later step has a shape to compile."""
        packs = self._packed_rows(examples)
        self._steps += 1
        if self._steps <= _WARM_UP_STEPS:
            used = {pack.shape for pack in packs}
            packs += [PackedRows(shape) for shape in self._rows.shapes if shape not in used]
        return [self._micro_batch(pack) for pack in packs]

    def _packed_rows(self, examples: Sequence[Example]) -> list[PackedRows]:
        with self.data_stopwatch.waiting():
            return self._rows.packs(examples)

    def _inputs(self, pack: Pack) -> tuple[dict[str, torch.Tensor], np.ndarray]:
        assert isinstance(pack, PackedRows)
        arrays = pack.arrays(self._devices.share.rows(pack.shape[0]))
        targets = arrays.pop("targets")
        self._padded_tokens += targets.size
        tensors = self._to_devices(arrays)
        self._attention.current = Pass(tensors.pop("segments"))
        return tensors, targets

    def _decoder(self, inputs: Arrays, positions: np.ndarray) -> Callable[[], list[int]]:
        """Reads the prompts once. After that, a forward pass has one token in each row, and always the same shapes."""
        tokens = inputs["input_ids"]
        cache = Cache()

        def next_tokens() -> list[int]:
            if cache:
                given = {"input_ids": np.take_along_axis(tokens, positions, 1), "position_ids": positions.copy()}
                tensors = self._to_devices(given)
                scored = np.zeros_like(positions)
                current = Pass(positions=tensors["position_ids"], earlier=iter(cache.copy()), cache=cache)
            else:
                given = {"input_ids": tokens, "position_ids": np.indices(tokens.shape)[1]}
                tensors = self._to_devices(given)
                scored = positions
                current = Pass(self._devices.batch(np.zeros_like(tokens)), cache=cache)
            cache.clear()
            self._attention.current = current
            chosen = self._likeliest(tensors, scored)
            self._attention.current = Pass()
            for key, value in cache:
                self._devices.keep_as_batch(key)
                self._devices.keep_as_batch(value)
            return self._read(chosen)

        return next_tokens
