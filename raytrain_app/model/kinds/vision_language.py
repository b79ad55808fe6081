"""Vision-language models: a decoder in which the features of images take the place of some tokens' embeddings."""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, ClassVar

import numpy as np
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from transformers import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForImageTextToText,
    PretrainedConfig,
    PreTrainedModel,
)

from raytrain_app.config.schema.job import Job
from raytrain_app.data.batching.packing import Pack
from raytrain_app.data.batching.prefixes import Suffix
from raytrain_app.data.examples import Example, ImageFile, Tokens
from raytrain_app.data.images.chats import ImageChatRows
from raytrain_app.data.images.decoding import decode
from raytrain_app.errors import JobError, first_line
from raytrain_app.model.images import READING
from raytrain_app.model.images.pixels import Pixels, Tensors
from raytrain_app.model.images.processor import TYPE_IDS, Processor
from raytrain_app.model.images.trial import noise_png, with_an_image
from raytrain_app.model.kinds import output_layer
from raytrain_app.model.kinds.base import ModelKind
from raytrain_app.model.kinds.causal import Causal, DecoderCollator
from raytrain_app.model.kinds.towers import patterns_of_towers, tower_parameters
from raytrain_app.model.load.source import ModelSource
from raytrain_app.model.loss.root import ModelWithLoss
from raytrain_app.model.packed.attention.spans import Span
from raytrain_app.model.packed.micro_batch import Collator, MicroBatch
from raytrain_app.model.packed.unpacked import UnpackedCollator
from raytrain_app.model.parts import parameters_of_function
from raytrain_app.model.transforms.batch_norm import freeze_statistics
from raytrain_app.model.verify.narrowing import VOCABULARY


def own_image_inputs(config: PretrainedConfig, images: Sequence[ImageFile], input_ids: torch.Tensor) -> Tensors:
    """Returns what the model's own forward pass takes beside these tokens, as its processor would give it."""
    processor = Processor.of(config)
    return processor.chat_inputs(list(map(decode, images))) | processor.type_ids(input_ids, config.image_token_id)


class ImageChatCollator(DecoderCollator):
    def _suffixes(self, pack: Pack) -> list[Suffix]:
        def for_sharing(example: Example) -> Example:
            """An image after the last reply, as with `data.targets: all`, is in no prompt that could be shared."""
            has_late_image = example.images and self.config.image_token_id in example.input_ids[example.reply_start :]
            return replace(example, reply_start=0) if has_late_image else example

        return super()._suffixes(list(map(for_sharing, pack)))

    def _collate_suffixes(self, pack: Pack, suffixes: list[Suffix]) -> MicroBatch:
        batch = super()._collate_suffixes(pack, suffixes)
        if not any(example.images for example in pack):
            return batch
        model_class = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING.get(type(self.config), None)
        if model_class and "token_type_ids" in parameters_of_function(model_class.forward):  # as in Gemma 3
            batch.inputs["spans"].add_full_attention(list(self._image_spans(suffixes)), self.device)
        make_inputs = partial(self._image_inputs, suffixes, self._number_positions)
        return replace(batch, pending=Pixels.from_one_task(make_inputs))

    def _image_spans(self, suffixes: list[Suffix]) -> Iterator[Span]:
        """Yields a span for each run of image tokens, all of which see each other."""
        first = 0
        for suffix in suffixes:
            if _has_own_images(suffix):
                is_image = suffix.example.input_ids == self.config.image_token_id
                edges = np.flatnonzero(np.diff(is_image, prepend=False, append=False))
                for start, stop in edges.reshape(-1, 2).tolist():
                    yield Span(range(start, stop), (range(first, first + stop),))
            first += len(suffix.positions)

    def _image_inputs(self, suffixes: list[Suffix], number_positions: Callable[..., Any] | None) -> Tensors:
        examples = [suffix.example for suffix in suffixes if _has_own_images(suffix)]
        tokens = torch.from_numpy(np.concatenate([example.input_ids for example in examples])).long()[None]
        own = own_image_inputs(self.config, [image for example in examples for image in example.images], tokens)
        inputs = {name: value for name, value in own.items() if name not in TYPE_IDS}
        if number_positions:
            taken = parameters_of_function(number_positions)
            positions, _ = number_positions(tokens, **{name: value for name, value in own.items() if name in taken})
            inputs["position_ids"] = _positions_of(suffixes, positions)
        return inputs

    @cached_property
    def _number_positions(self) -> Callable[..., Any] | None:
        """The method by which a model such as Qwen3-VL gives image tokens a row and a column, if it has one."""
        with torch.device("meta"):
            model = AutoModelForImageTextToText.from_config(
                copy.deepcopy(self.config), trust_remote_code=Processor.of(self.config).trust_remote_code
            )
        return getattr(model.base_model, "get_rope_index", None)


def _has_own_images(suffix: Suffix) -> bool:
    """Tells whether the suffix holds its example's images. Otherwise they are all in its shared prefix, if any."""
    return bool(suffix.example.images) and not suffix.shared


def _positions_of(suffixes: list[Suffix], numbered: torch.Tensor) -> torch.Tensor:
    """Returns the pack's positions. numbered: [axes, 1, tokens], of the examples with own images as one sequence."""
    lengths = [len(suffix.positions) for suffix in suffixes if _has_own_images(suffix)]
    by_example = iter(numbered.split(lengths, dim=-1))
    shift = numbered.new_zeros(())  # by which the latest images have moved the text after them
    parts = []
    for suffix in suffixes:
        indices = torch.arange(suffix.shared, suffix.positions.stop).expand(*numbered.shape[:-1], -1)
        if _has_own_images(suffix):
            own = next(by_example)
            positions = own - own[..., :1]
            shift = (positions - indices)[..., -1:]
        else:
            positions = indices + shift if suffix.example.images else indices
        parts.append(positions)
    return torch.cat(parts, dim=-1)


class UnpackedImageChatCollator(UnpackedCollator):
    def _collate(self, pack: Pack) -> MicroBatch:
        batch = super()._collate(pack)
        images = [image for example in pack for image in example.images]
        if not images:
            return batch
        tokens = pad_sequence([torch.tensor(example.input_ids).long() for example in pack], batch_first=True)
        make_inputs = partial(own_image_inputs, self.config, images, tokens)
        return replace(batch, pending=Pixels.from_one_task(make_inputs))


class VisionLanguageWithLoss(ModelWithLoss):
    def __init__(self, model: PreTrainedModel, packed: bool) -> None:
        super().__init__(model, packed)
        freeze_statistics(model)

    def generate(self, **inputs: Any) -> torch.Tensor:
        if "pixel_values" in inputs:
            inputs["pixel_values"] = inputs["pixel_values"].to(output_layer(self.model).weight.dtype)
        return super().generate(**inputs)


class KindWithTower(ModelKind):
    """What a decoder that is shown images needs, whatever its head is."""

    packed_collator: ClassVar[type[Collator]] = ImageChatCollator
    unpacked_collator = UnpackedImageChatCollator
    cannot_split = "the model puts an image's features into the whole of its example"
    cannot_compile = "this model reads images"
    # Whether an image's tokens fit in a window decides how they attend, and a tower's windows follow its patches.
    sizes_kept_in_trials = ("sliding_window", "window_size")

    def notes(self, job: Job, source: ModelSource) -> list[str]:
        if source.trains_tower:
            return []
        trained = patterns_of_towers(source, job.model.lora.also_train) if job.model.lora else []
        if trained:
            return [f"Of the vision tower and its projector, only this trains: {', '.join(trained)}."]
        return ["The vision tower and its projector are frozen. To train them too, set model.vision: train."]

    def trainable_tokens(self, source: ModelSource, token_ids: Iterable[int]) -> set[int]:
        return set(token_ids) - {source.config().image_token_id}  # an image's features take its place

    def skippable_parameters(self, model: PreTrainedModel) -> set[torch.nn.Parameter]:
        return tower_parameters(model)  # a rank without images skips the tower

    def attention_setting(self, name: str) -> dict[str, str]:
        return {"text_config": name}  # the tower keeps its own

    def prepare_to_train(self, model: PreTrainedModel, source: ModelSource) -> None:
        if any(parameter.requires_grad for parameter in tower_parameters(model)):
            model.get_input_embeddings().register_forward_hook(_needing_a_gradient)

    def configs_to_try(self, config: PretrainedConfig) -> list[tuple[PretrainedConfig, bool]]:
        """Tries images on the first layers only, since they change nothing in the later ones."""
        text_only = copy.deepcopy(config)
        delattr(text_only, READING)
        return [(config, True), (text_only, False)]

    def tower_example(self, config: PretrainedConfig, example: Example) -> Example:
        return with_an_image(config, example, noise_png(56, 56))

    def own_inputs(self, config: PretrainedConfig, example: Example) -> dict[str, Any]:
        inputs = super().own_inputs(config, example)
        if example.images:
            inputs |= own_image_inputs(config, example.images, inputs["input_ids"])
        return inputs


class VisionLanguage(KindWithTower, Causal):
    rows = ImageChatRows
    root = VisionLanguageWithLoss
    task = "ImageTextToText"
    has_peft_auto_class = False
    pipeline_tag = "image-text-to-text"

    def matches(self, config: PretrainedConfig) -> bool:
        return hasattr(config, READING)

    def auto_class(self, config: PretrainedConfig) -> type:
        return AutoModelForImageTextToText

    def inseparable_tokens(self, config: PretrainedConfig, prompt: Sequence[int]) -> int:
        """Counts through the token after the last image, since the later positions follow from that token's."""
        if not getattr(prompt, "images", ()):
            return 0
        return int(np.flatnonzero(np.array(prompt) == config.image_token_id)[-1]) + 2

    def input_only_tokens(self, config: PretrainedConfig) -> tuple[int, ...]:
        return (config.image_token_id,)

    def prompt_inputs(
        self, config: PretrainedConfig, prompts: Sequence[Sequence[int]], input_ids: torch.Tensor
    ) -> Tensors:
        images = [image for prompt in prompts for image in getattr(prompt, "images", ())]
        return own_image_inputs(config, images, input_ids) if images else {}

    def trial_examples(self, narrow_model: PreTrainedModel, examples: list[Example]) -> list[Example]:
        """Readies the narrow copy for images, and puts an image into each example but the first. Two share theirs."""
        narrow = narrow_model.config
        narrow.image_token_id = VOCABULARY - 1
        for parameter in tower_parameters(narrow_model):
            parameter.requires_grad = False
        first, *later = examples
        later = [with_an_image(narrow, example, noise_png(224, 56 + 28 * at, at)) for at, example in enumerate(later)]
        try:
            with torch.no_grad():
                self.own_logits(narrow_model, later[0])
        except ValueError as error:
            if Processor.of(narrow).changes == "{}":
                raise
            raise JobError(
                f"model.processor: the model refuses what the processor then makes ({first_line(error)}); "
                "change the image's size and its number of tokens together."
            ) from None
        return [first, *later, _with_another_reply(later[0], first.input_ids[-5:])]


def _with_another_reply(example: Example, reply: Tokens) -> Example:
    input_ids = np.append(example.input_ids[: example.reply_start], reply)
    return replace(example, input_ids=input_ids, labels=np.append(example.labels[: example.reply_start], reply))


def _needing_a_gradient(_: nn.Module, __: object, embeddings: torch.Tensor) -> torch.Tensor:
    """Gives a rank without images the same backward pass as the others, or its collectives would be out of order."""
    return embeddings + embeddings.new_zeros((), requires_grad=True)
