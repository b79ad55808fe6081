"""A pack of examples as one worker's input to one forward pass."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from raytrain_app.data.examples import IGNORED, Example, Tokens
from raytrain_app.data.packing import Pack
from raytrain_app.model.attention.relative_bias import PairSpans
from raytrain_app.model.attention.spans import Spans
from raytrain_app.parallel.context import Peers
from raytrain_app.parallel.slices import Slices


@dataclass(frozen=True)
class MicroBatch:
    inputs: dict[str, Any]  # the model's keyword arguments; tokens are [1, slice tokens]
    scored: torch.Tensor  # [targets]: the positions whose next token is a target
    targets: torch.Tensor  # [targets]


@dataclass(frozen=True)
class Collator:
    config: Any
    device: torch.device
    packed: bool = True  # if not, a pack is one example, and the model gets it as it would from anyone
    peers: Peers = field(default_factory=Peers)
    fused: bool = False

    def __call__(self, pack: Pack) -> MicroBatch:
        # A rank with nothing to do still has to join every collective.
        pack = pack or [Example(np.zeros(2, np.int32), np.full(2, IGNORED, np.int32))]
        inputs, next_tokens = self._pair(pack) if self.config.is_encoder_decoder else self._decoder(pack)
        scored = np.flatnonzero(next_tokens != IGNORED)
        return MicroBatch(inputs, self._tensor(scored), self._tensor(next_tokens[scored]))

    def _decoder(self, pack: Pack) -> tuple[dict[str, Any], np.ndarray]:
        slices = Slices.of([len(example.input_ids) for example in pack], self.peers.count)
        inputs: dict[str, Any] = {"input_ids": self._row(slices, [example.input_ids for example in pack])}
        if self.packed:
            inputs["position_ids"] = self._row(slices, [np.arange(len(example.input_ids)) for example in pack])
            inputs["spans"] = self._spans(slices, slices, causal=True)
        # Shifted within each example and before the split, so no target crosses a join or is lost at a cut.
        shifted = [np.append(example.labels[1:], IGNORED) for example in pack]
        return inputs, self._held(slices, shifted, IGNORED)

    def _pair(self, pack: Pack) -> tuple[dict[str, Any], np.ndarray]:
        source = Slices.of([len(example.input_ids) for example in pack], self.peers.count)
        target = Slices.of([len(example.labels) for example in pack], self.peers.count)
        labels = [example.labels for example in pack]
        inputs: dict[str, Any] = {"input_ids": self._row(source, [example.input_ids for example in pack])}
        if self.packed:
            inputs["decoder_input_ids"] = self._row(target, [self._decoder_input(each) for each in labels])
            inputs["spans"] = PairSpans(
                source=self._spans(source, source, causal=False),
                target=self._spans(target, target, causal=True),
                cross=self._spans(target, source, causal=False),
            )
        else:
            inputs["labels"] = self._row(target, labels)  # from which the model makes its decoder's input
        return inputs, self._held(target, labels, IGNORED)

    def _decoder_input(self, labels: Tokens) -> np.ndarray:
        earlier = np.where(labels == IGNORED, self.config.pad_token_id, labels)[:-1]
        return np.append(self.config.decoder_start_token_id, earlier)

    def _spans(self, queries: Slices, keys: Slices, causal: bool) -> Spans:
        return Spans(queries, keys, causal, self.peers, self.device, self.fused)

    def _held(self, slices: Slices, by_example: list[np.ndarray], filler: int) -> np.ndarray:
        return np.concatenate([*by_example, [filler]])[slices.indices(self.peers.held)]

    def _row(self, slices: Slices, by_example: list[np.ndarray]) -> torch.Tensor:
        return self._tensor(self._held(slices, by_example, 0)).unsqueeze(0)

    def _tensor(self, values: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(values).to(self.device, torch.long, non_blocking=True)
