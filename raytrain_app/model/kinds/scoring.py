"""Reward models: either kind of backbone, with a head that gives one score."""

from typing import Any

from transformers import AutoModelForSequenceClassification

from raytrain_app.data.tokenize.encoder import RowEncoder
from raytrain_app.data.tokenize.reward_rows import ScoredDecoderRows, ScoredEncoderDecoderRows
from raytrain_app.model.kinds.causal import Decoder
from raytrain_app.model.kinds.encoder_decoder import EncoderDecoder


class _Scoring:
    task = "SequenceClassification"
    peft_task: str | None = "SEQ_CLS"
    pipeline_tag: str | None = "text-classification"

    def auto_class(self, config: Any) -> Any:
        return AutoModelForSequenceClassification


class ScoringDecoder(_Scoring, Decoder):
    rows: type[RowEncoder] = ScoredDecoderRows


class ScoringEncoderDecoder(_Scoring, EncoderDecoder):
    rows: type[RowEncoder] = ScoredEncoderDecoderRows
