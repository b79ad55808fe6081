"""Architectures: all that differs between kinds of model. `architecture_of` chooses one from the model's config."""

from typing import Any, Protocol

import torch

from raytrain_app.data.tokenize.encoder import RowEncoder
from raytrain_app.model.images import sees_images
from raytrain_app.model.kinds.causal import Decoder
from raytrain_app.model.kinds.classifiers import (
    DecoderClassifier,
    EncoderClassifier,
    ImageClassifier,
    is_an_encoder,
)
from raytrain_app.model.kinds.encoder_decoder import EncoderDecoder
from raytrain_app.model.kinds.heads import classifies_images, gives_classes, gives_scores
from raytrain_app.model.kinds.scoring import ScoringDecoder, ScoringEncoderDecoder
from raytrain_app.model.kinds.vision_language import VisionLanguage
from raytrain_app.model.packed.micro_batch import Collator


class Architecture(Protocol):
    rows: type[RowEncoder]
    packed_collator: type[Collator]
    unpacked_collator: type[Collator]
    can_share_prefixes: bool
    cannot_split: str | None  # why context parallelism can't split an example
    padding_side: str  # of a batch of prompts
    task: str  # as in AutoModelFor{task}
    peft_task: str | None
    pipeline_tag: str | None  # for the model card

    def auto_class(self, config: Any) -> Any:
        """Returns the `transformers` class that builds this config with its head."""

    def check_masking(self, model: Any, tokens: torch.Tensor) -> None:
        """Raises `JobError` if the model would see its own targets. tokens: [1, length]."""

    def prompt_positions(self, prompt_tokens: int) -> int:
        """Returns how many of the decoder's positions a prompt takes up."""

    def new_tokens(self, generated: torch.Tensor, prompt_tokens: int) -> torch.Tensor:
        """Returns the replies within what `generate` returned: [prompts, length]."""


def architecture_of(config: Any) -> Architecture:
    if classifies_images(config):
        return ImageClassifier()
    if gives_classes(config):
        return EncoderClassifier() if is_an_encoder(config) else DecoderClassifier()
    if sees_images(config):
        return VisionLanguage()
    if gives_scores(config):
        return ScoringEncoderDecoder() if config.is_encoder_decoder else ScoringDecoder()
    return EncoderDecoder() if config.is_encoder_decoder else Decoder()


def collator_for(config: Any, device: torch.device, packed: bool = True, **options: Any) -> Collator:
    """Returns the collator for a model. `options` are the optional fields of `Collator`."""
    architecture = architecture_of(config)
    collator = architecture.packed_collator if packed else architecture.unpacked_collator
    return collator(config, architecture.rows.example_class, device, **options)
