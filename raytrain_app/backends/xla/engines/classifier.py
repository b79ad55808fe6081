"""The XLA engine for classifiers. Each example has a row, and rows without a label fill the batch up."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from raytrain_app.backends.xla.engines.padded import XlaEngine
from raytrain_app.backends.xla.engines.shapes import Arrays, pad_rows
from raytrain_app.data.batching.packing import Pack
from raytrain_app.data.examples import Example
from raytrain_app.data.tokenize.class_rows import ClassExample
from raytrain_app.model.images.pixels import Pixels
from raytrain_app.model.images.processor import Processor
from raytrain_app.model.kinds import kind_of
from raytrain_app.model.load.base import DTYPES
from raytrain_app.model.parts import arguments_of


@dataclass(frozen=True)
class _Batch:
    examples: Pack  # with the rows that fill it up
    inputs: Arrays | Pixels


class ClassifierEngine(XlaEngine):
    def micro_batches(self, examples: Sequence[Example]) -> list[Any]:
        return [self._batch(pack) for pack in self.packs(examples)]

    def _batch(self, pack: Pack) -> _Batch:
        config, (rows, length) = self.model.config, self._shapes.shape_of(pack)
        examples = [*pack, *[ClassExample.without_targets()] * (rows - len(pack))]
        self._padded_tokens += rows * length
        if not kind_of(config).reads_tokens:
            own, blank = self._devices.share.rows(rows), ClassExample.without_targets()
            decoded = [example if row in own else blank for row, example in enumerate(examples)]
            return _Batch(examples, Pixels.of_rows(Processor.of(config), decoded, self._job.data.augment))
        tokens = [example.input_ids for example in examples]
        input_ids = pad_rows(tokens, rows, length, config.get_text_config().pad_token_id)
        mask = pad_rows(list(map(np.ones_like, tokens)), rows, length, 0)
        return _Batch(examples, {"input_ids": input_ids, "attention_mask": mask})

    def _outputs(self, given: Any) -> Any:
        batch = given if isinstance(given, _Batch) else self._batch(given)
        return SimpleNamespace(
            examples=batch.examples, context_size=1, pooled_logits=partial(self._pooled_logits, batch)
        )

    def _pooled_logits(self, batch: _Batch) -> torch.Tensor:
        model, dtype = self.loaded.running, DTYPES[self._job.train.precision]
        with self.data_stopwatch.waiting():
            arrays = batch.inputs
            if isinstance(arrays, Pixels):
                arrays = {name: value.numpy() for name, value in arrays.wait().items()}
            inputs = self._to_devices(arrays)
            is_real = np.array([example.targets for example in batch.examples], np.float32)
            self.loaded.statistics.is_real = self._devices.batch(is_real)
        with self._clock.tracing():
            inputs = {name: value.to(dtype) if value.is_floating_point() else value for name, value in inputs.items()}
            logits = model(**inputs, **({"use_cache": False} if "use_cache" in arguments_of(model) else {})).logits
            self._devices.keep_as_batch(logits)
            return logits.float()
