"""Image classifiers, such as ResNet and ViT."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np
from torch import Tensor
from transformers import AutoModelForImageClassification, PretrainedConfig, PreTrainedModel

from raytrain_app.config.schema.data import DataSection
from raytrain_app.config.schema.job import Job
from raytrain_app.data.batching.packing import Pack
from raytrain_app.data.examples import Example
from raytrain_app.data.images.class_rows import ImageClassRows
from raytrain_app.errors import JobError, first_line
from raytrain_app.model.images.pixels import Pixels
from raytrain_app.model.images.processor import Processor
from raytrain_app.model.kinds.backbones import is_built_for
from raytrain_app.model.kinds.base import NO_BATCH_NORM
from raytrain_app.model.kinds.classifiers.base import Classifier, PoolingCollator
from raytrain_app.model.kinds.classifiers.root import ClassifierWithLoss
from raytrain_app.model.load.building import meta_model
from raytrain_app.model.load.source import ModelSource
from raytrain_app.model.packed.micro_batch import MicroBatch
from raytrain_app.model.transforms.batch_norm import batch_norm_layers, freeze_statistics
from raytrain_app.parallel.slices import Slices


class ImageCollator(PoolingCollator):
    def _collate(self, pack: Pack) -> MicroBatch:
        pinned = self.device.type == "cuda"
        pixels = Pixels.of_rows(Processor.of(self.config), pack, self.augment, pinned)
        rows = np.arange(len(pack))[:, None]
        batch = self._with_targets({}, pack, Slices.of([1] * len(pack), ranks=1), list(rows))
        return replace(batch, pending=pixels)


class ImageClassifierWithLoss(ClassifierWithLoss):
    def __init__(self, model: PreTrainedModel, packed: bool) -> None:
        super().__init__(model, packed)
        freeze_statistics(model)


class ImageClassifier(Classifier):
    rows = ImageClassRows
    packed_collator = ImageCollator
    root = ImageClassifierWithLoss
    reads_tokens = False
    cannot_split = "an image goes through the model whole"
    cannot_compile = "this model reads images"
    sizes_kept_in_trials = ("sliding_window", "window_size")  # its windows follow its patches
    task = "ImageClassification"
    peft_task = None
    has_peft_auto_class = False
    pipeline_tag = "image-classification"

    def matches(self, config: PretrainedConfig) -> bool:
        return is_built_for(config, "ImageClassification")

    def check_lengths(self, data: DataSection) -> None:
        if data.max_length != "auto" or data.max_target_length != "auto":
            raise JobError("data.max_length: an image has no length; to change its size, set model.processor.")

    def check(self, job: Job, source: ModelSource, model: PreTrainedModel) -> None:
        if job.model.batch_norm == "batch" and not batch_norm_layers(model):
            raise JobError(NO_BATCH_NORM)
        if job.data.is_set_anywhere("text_pair"):
            raise JobError("data.text_pair: an image model reads no text; remove it, or give a text model.")
        blank = Processor.of(model.config).blank_inputs()
        inputs = {name: value[None].to("meta") for name, value in blank.items()}
        try:
            model.eval()(**inputs)
        except ValueError as error:
            raise JobError(
                f"model.processor: {first_line(error)}; give the size that the model was built for."
            ) from None
        except (RuntimeError, NotImplementedError):  # not every model runs on the meta device
            pass

    def default_batch_norm(self, job: Job, source: ModelSource) -> Literal["frozen", "batch"]:
        """Random weights come with no statistics to freeze, so they are trained with the batch's."""
        if job.model.weights != "random":
            return "frozen"
        model = meta_model(source.config(), source.trust_remote_code)
        return "batch" if batch_norm_layers(model) else "frozen"

    def fixed_tokens(self, config: PretrainedConfig) -> int:
        return Processor.of(config).tokens_per_image()

    def auto_class(self, config: PretrainedConfig) -> type:
        return AutoModelForImageClassification

    def configs_to_try(self, config: PretrainedConfig) -> list[tuple[PretrainedConfig, bool]]:
        return []  # its examples are the rows of an ordinary batch

    def finish_narrow_config(self, narrow: PretrainedConfig, config: PretrainedConfig, shrink_depth: bool) -> None:
        super().finish_narrow_config(narrow, config, shrink_depth)
        if shrink_depth and isinstance(getattr(narrow, "depths", None), list | tuple):
            narrow.depths = [1] * len(narrow.depths)  # of a ResNet's stages

    def own_inputs(self, config: PretrainedConfig, example: Example) -> dict[str, Any]:
        return Pixels.of_rows(Processor.of(config), [example], ()).wait()

    def own_pooled_logits(self, model: PreTrainedModel, examples: Sequence[Example]) -> Tensor:
        if not model.training:
            return super().own_pooled_logits(model, examples)
        # Batch normalisation takes the step as one batch.
        return model(**Pixels.of_rows(Processor.of(model.config), examples, ()).wait()).logits.float()
