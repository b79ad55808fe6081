"""The fallback for a model that can't be packed: each forward pass has one example or one preference pair."""

import numpy as np

from raytrain_app.data.batching.packing import Pack
from raytrain_app.data.examples import IGNORED, Tokens
from raytrain_app.model.packed.micro_batch import Collator, MicroBatch
from raytrain_app.parallel.slices import Slices


class UnpackedCollator(Collator):
    def _collate(self, pack: Pack) -> MicroBatch:
        """Gives each example a row, padded on the right, where no causal position sees the padding."""
        given = [example.model_inputs() for example in pack]
        rows = {name: _padded([each[name] for each in given], IGNORED if name == "labels" else 0) for name in given[0]}
        if self.config.is_encoder_decoder and len(pack) > 1:
            rows["attention_mask"] = _padded([np.ones_like(example.input_ids) for example in pack], 0)
        lengths = [len(example.next_tokens()) for example in pack]
        slices = Slices.of([max(lengths)] * len(pack), ranks=1)
        places = [row.start + np.arange(length) for row, length in zip(slices.examples, lengths, strict=True)]
        inputs = {name: self._tensor(each) for name, each in rows.items()}
        return self._with_targets(inputs, pack, slices, places)


def _padded(rows: list[Tokens], filler: int) -> np.ndarray:
    longest = max(map(len, rows))
    return np.stack([np.pad(row, (0, longest - len(row)), constant_values=filler) for row in rows])
