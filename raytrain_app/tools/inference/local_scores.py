"""Predictions of a model that generates nothing, in one process."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from raytrain_app.data.batching.packing import Cost, assign_to_ranks
from raytrain_app.data.examples import Example
from raytrain_app.data.rows import Row
from raytrain_app.data.tokenize.chunks import Chunk
from raytrain_app.data.tokenize.stats import DataStats
from raytrain_app.errors import JobError
from raytrain_app.model.loss.root import ModelWithLoss
from raytrain_app.model.packed.micro_batch import Collator, MicroBatch
from raytrain_app.objectives.base import Columns, TrainedModel, objective_for
from raytrain_app.objectives.outputs import OfOutputs, Outputs
from raytrain_app.prepare.data import chunk_encoder
from raytrain_app.prepare.used_model.finished import FinishedRun
from raytrain_app.tools.inference.local_model import LocalModel, row_in

_MICRO_TOKENS = 2048  # unless the job sets them


class LocalScorer:
    """Reads prompts as `predict` reads rows, and gives each the columns that the run's objective predicts."""

    def __init__(self, model: LocalModel, run: FinishedRun) -> None:
        job = model.job.derived(data={"bad_rows": "skip"})  # so that `encode` words the error
        config = model.source.config()
        kind = model.source.kind
        self._reads_tokens = kind.reads_tokens
        self._objective = objective_for(job)
        self._forms = self._objective.input_forms(run.form)
        chunks = chunk_encoder(job, config, model.encoder.vocabulary, run.started)
        self._chunks = replace(chunks, encode_row=self._objective.encode_input, accounting=None, long_texts="overlong")
        tokens = _MICRO_TOKENS if job.train.micro_tokens == "auto" else job.train.micro_tokens
        collator = kind.collator(config, model.device, model.root.packed)
        self._model = _ModelInProcess(model.root, collator, tokens if model.root.packed else 1)

    def encode(self, text: str, place: str, stats: DataStats) -> tuple[dict[str, Any], list[Example]]:
        """Returns the row that a prompt stands for, and its examples. Adds to `stats` what the user should know."""
        row = row_in(text)
        if row is None:
            row = {self._column_of_bare_text(place): text}
        chunk = Chunk([Row(place, row, len(text))], self._forms)
        own = DataStats(rows=1)
        ((examples, _),) = self._chunks.examples_by_row(chunk, own)
        if own.bad:
            raise JobError(own.bad[0])
        if not examples:
            raise JobError(f"{own.overlong[0]}; shorten it, or add data.overlong=truncate.")
        stats.add(own)
        return row, examples

    def predict(self, rows: Sequence[Sequence[Example]]) -> list[Columns]:
        columns = self._objective.predict(cast(TrainedModel, self._model), dict(enumerate(rows)))
        return [columns[number] for number in range(len(rows))]

    def _column_of_bare_text(self, place: str) -> str:
        """Returns the one column that the model reads: its text, or the path of its image."""
        data = self._forms.data
        if not self._reads_tokens:
            return data.image.strip("{ }") if data.image else self._chunks.encoder.image_columns[0]
        names = list(self._forms.text.fields) if data.text else ["text"]
        if data.prompt or data.messages or len(names) != 1:
            raise JobError(f"{place}: the run reads several columns; give a JSON object with those of a training row.")
        return names[0]


@dataclass(frozen=True)
class _PooledOutputs:
    """The part of `Outputs` that a model with a pooling head has."""

    root: ModelWithLoss
    batch: MicroBatch
    context_size: int = 1

    @property
    def examples(self) -> Sequence[Example]:
        return self.batch.pack

    def pooled_logits(self) -> Tensor:
        if self.batch.pending:
            self.batch.pending.wait()
        return self.root.pooled_logits(self.batch)


@dataclass(frozen=True)
class _ModelInProcess:
    """The part of `TrainedModel` that a model with a pooling head has."""

    root: ModelWithLoss
    collator: Collator
    micro_tokens: int

    @torch.no_grad()
    def measure(self, examples: Sequence[Example], values_of: OfOutputs) -> NDArray[np.float64]:
        found: dict[Example, object] = {}
        for (pack,) in assign_to_ranks(examples, 1, self.micro_tokens, Cost()):
            outputs = cast(Outputs, _PooledOutputs(self.root, self.collator(pack)))
            found.update(zip(pack, values_of(outputs).tolist(), strict=False))
        return np.array([found[example] for example in examples])
