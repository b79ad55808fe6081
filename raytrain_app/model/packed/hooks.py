"""Makes a `transformers` model read packs: through span attention, true positions, and whole examples for mixers."""

import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel

from raytrain_app.model.compat import attention_of, set_attention
from raytrain_app.model.packed.attention import SPAN_ATTENTION
from raytrain_app.model.packed.attention.relative_bias import bias_by_offset
from raytrain_app.model.packed.attention.routing import EncoderDecoderSpans, route_spans
from raytrain_app.model.packed.attention.windows import mark_windows
from raytrain_app.model.packed.cache.states import StatefulBatches
from raytrain_app.model.packed.micro_batch import CachedPass, MicroBatch
from raytrain_app.model.packed.mixers import MixerForward
from raytrain_app.model.packed.mixers.sequences import Sequences
from raytrain_app.model.packed.positions import (
    counting_layers,
    give_positions,
    position_tables,
    self_counting_embeddings,
)
from raytrain_app.model.parts import attention_layers, mixers


class Packing:
    """Holds what the hooks need of the running pack, since a model does not pass keyword arguments to every part.

    A pack stays current until the next begins, because gradient checkpointing runs its blocks again.
    """

    def __init__(self, model: PreTrainedModel) -> None:
        self._model = model
        self._own_attention = attention_of(model)
        self._has_attention = bool(attention_layers(model))
        self._sequences: Sequences | StatefulBatches | None = None
        self._positions: dict[str, Tensor | None] = {}
        self._spans: Callable[[], Any] = lambda: None
        self._use_attention(SPAN_ATTENTION)
        for layer in attention_layers(model):
            layer.running_spans = lambda: self._spans()
        mark_windows(model)
        has_encoder = model.config.is_encoder_decoder
        give_positions(model.get_decoder(), lambda: self._positions.get("target"), is_given_them=not has_encoder)
        if has_encoder:
            give_positions(model.get_encoder(), lambda: self._positions.get("source"), is_given_them=False)
            bias_by_offset(model)
            route_spans(model)
        for mixer in mixers(model):
            mixer.forward = MixerForward(mixer, lambda: self._sequences)
        for embeddings in self_counting_embeddings(model):
            embeddings.forward = MixerForward(embeddings, lambda: self._sequences, without="position_ids")

    def begin(self, batch: MicroBatch | CachedPass) -> None:
        spans = batch.inputs["spans"]
        stacks = vars(spans) if isinstance(spans, EncoderDecoderSpans) else {"target": spans}
        self._positions = {name: each.positions for name, each in stacks.items()}
        self._spans = weakref.ref(spans)  # their masks are freed with the batch
        self._sequences = batch.sequences

    def generate(self, **inputs: Any) -> Tensor:
        """Generates with the model's own attention, which supports its cache and padding."""
        self._sequences = None
        self._positions = {}
        self._use_attention(self._own_attention)
        try:
            return self._model.generate(**inputs)
        finally:
            self._use_attention(SPAN_ATTENTION)

    def _use_attention(self, name: str) -> None:
        if self._has_attention:
            set_attention(self._model, name)


def is_sensitive_to_left_padding(model: PreTrainedModel) -> bool:
    """Tells whether padding in front of a prompt might change the reply, through a mixer's state or a position."""
    if model.config.is_encoder_decoder:
        return False
    decoder = model.get_decoder()
    return any([*mixers(model), *position_tables(decoder), *counting_layers(decoder), *self_counting_embeddings(model)])
