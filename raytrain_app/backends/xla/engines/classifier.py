"""The XLA engine for classifiers. Each example has a row, and rows without a label fill the batch up."""

from functools import partial

import numpy as np
import torch

from raytrain_app.backends.xla.engines.micro_batches import PooledOutputs, XlaMicroBatch
from raytrain_app.backends.xla.engines.padded import XlaEngine
from raytrain_app.backends.xla.engines.shapes import Arrays, pad_rows
from raytrain_app.data.batching.packing import Pack
from raytrain_app.data.tokenize.class_rows import ClassExample, token_types_of
from raytrain_app.model.images.pixels import Pixels
from raytrain_app.model.images.processor import Processor
from raytrain_app.model.kinds import kind_of
from raytrain_app.model.load.base import DTYPES
from raytrain_app.model.parts import arguments_of


class ClassifierEngine(XlaEngine):
    def _micro_batch(self, pack: Pack) -> XlaMicroBatch:
        rows, length = self._shapes.shape_of(pack)
        examples = [*pack, *[ClassExample.without_targets()] * (rows - len(pack))]
        self._padded_tokens += rows * length
        inputs = self._host_inputs(examples, rows, length)
        return XlaMicroBatch(pack, PooledOutputs(examples, partial(self._pooled_logits, examples, inputs)))

    def _host_inputs(self, examples: Pack, rows: int, length: int) -> Arrays | Pixels:
        """Returns the padded tokens, or else starts to decode the images of this host's rows."""
        config = self.model.config
        if not kind_of(config).reads_tokens:
            own = self._devices.share.rows(rows)
            blank = ClassExample.without_targets()
            decoded = [example if row in own else blank for row, example in enumerate(examples)]
            return Pixels.of_rows(Processor.of(config), decoded, self._job.data.augment)
        tokens = [example.input_ids for example in examples]
        input_ids = pad_rows(tokens, rows, length, config.get_text_config().pad_token_id)
        mask = pad_rows(list(map(np.ones_like, tokens)), rows, length, 0)
        inputs = {"input_ids": input_ids, "attention_mask": mask}
        if any(example.token_type_ids is not None for example in examples):
            inputs["token_type_ids"] = pad_rows(list(map(token_types_of, examples)), rows, length, 0)
        return inputs

    def _pooled_logits(self, examples: Pack, arrays: Arrays | Pixels) -> torch.Tensor:
        model = self.loaded.running
        dtype = DTYPES[self._execution.precision]
        with self.data_stopwatch.waiting():
            if isinstance(arrays, Pixels):
                arrays = {name: value.numpy() for name, value in arrays.wait().items()}
            inputs = self._to_devices(arrays)
            is_real = np.array([example.targets for example in examples], np.float32)
            self.loaded.statistics.is_real = self._devices.batch(is_real)
        with self._clock.tracing():
            inputs = {name: value.to(dtype) if value.is_floating_point() else value for name, value in inputs.items()}
            options = {"use_cache": False} if "use_cache" in arguments_of(model) else {}
            logits = model(**inputs, **options).logits
            self._devices.keep_as_batch(logits)
            return logits.float()
