"""Checks of a job against its model, which need no weights."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from raytrain_app.config.schema.job import Job, ParallelSection, listed, traits_of, updated
from raytrain_app.config.schema.objective import objective_settings
from raytrain_app.errors import JobError, either, first_line
from raytrain_app.model.images import has_vision_tower
from raytrain_app.model.kinds import architecture_of
from raytrain_app.model.kinds.heads import classifies_images, gives_scores, score_heads
from raytrain_app.model.load.building import has_experts, meta_model
from raytrain_app.model.load.frozen import FrozenModel
from raytrain_app.model.load.source import ModelSource
from raytrain_app.model.transforms.batch_norm import batch_norm_layers, choose_batch_norm
from raytrain_app.model.transforms.experts import fused_experts
from raytrain_app.model.transforms.quantization.requantizing import quantized_base_note
from raytrain_app.model.transforms.tuning import tuning_method_for
from raytrain_app.model.transforms.units import fsdp_units
from raytrain_app.model.verify.packing import why_not_balanced, why_not_packable
from raytrain_app.planning.estimates.footprint import Footprint, trace
from raytrain_app.training.optim import optimizer_for, state_bytes

_COST_OF_UNPACKED = (
    "The result is the same, but each pass takes one example and holds all of its logits, and there is no context "
    "parallelism, prefix sharing or compilation. With short examples, expect a GPU to be idle most of the time."
)


def check_against_model(job: Job, source: ModelSource, is_trained: bool = True) -> None:
    try:
        model = meta_model(source.config(), source.trust_remote_code)
    except Exception as error:  # whatever the model's constructor raises
        kinds = "use another family" if traits_of(job).head == "classes" else "use a decoder or an encoder-decoder"
        raise JobError(
            f"model.path: can't build {source.files.location} as {traits_of(job).model_name} ({first_line(error)}); "
            f"{kinds}, and check model.config."
        ) from None
    if not is_trained:
        return
    _check_expert_groups(job.parallel.experts, model)
    _check_image_settings(job, source, model)
    if job.train.balancing_loss and (fault := why_not_balanced(source.config(), source.trust_remote_code)):
        raise JobError(f"train.balancing_loss: {fault}; use 0.")
    if gives_scores(model.config) and len(score_heads(model)) != 1:
        raise JobError(f"model.path: {type(model).__name__} has no single head to train; use another model family.")
    for name, value in model.config.to_dict().items():
        if name.endswith("layerdrop") and value:
            raise JobError(
                f"model.config.{name}: at {value}, workers would skip different layers, which they share; set it to 0."
            )
    fsdp_units(model, job.parallel.wrap)
    tuning_method_for(job, source).check(model)


def with_batch_norm(job: Job, source: ModelSource) -> Job:
    """Resolves `model.batch_norm`. Call it after `check_against_model`, which says why a model can't be built."""
    return updated(job, model={"batch_norm": choose_batch_norm(job.model, source.config())})


def _check_image_settings(job: Job, source: ModelSource, model: Any) -> None:
    is_classifier = classifies_images(model.config)
    if job.data.augment and not is_classifier:
        raise JobError("data.augment: only an image classifier's images are augmented; remove it.")
    if job.model.batch_norm == "batch" and not (is_classifier and batch_norm_layers(model)):
        raise JobError("model.batch_norm: this is not an image classifier with batch normalisation; remove the key.")
    if source.processor is None:
        readings = (job.data, *listed(job.data.train), *listed(job.data.eval))
        given = {"data.image": any(each.image for each in readings), "model.processor": job.model.processor}
        if (key := next(filter(given.get, given), None)) and not has_vision_tower(model.config):
            raise JobError(f"{key}: {source.files.location} does not read images; remove it, or use another model.")
    elif is_classifier:
        inputs = {name: value[None].to("meta") for name, value in source.processor.blank_inputs().items()}
        try:
            model.eval()(**inputs)
        except ValueError as error:
            raise JobError(
                f"model.processor: {first_line(error)}; give the size that the model was built for."
            ) from None
        except (RuntimeError, NotImplementedError):  # not every model runs on the meta device
            pass


def _check_expert_groups(size: int, model: Any) -> None:
    if size == 1:
        return
    counts = [experts.num_experts for experts in fused_experts(model).values()]
    if not counts:
        raise JobError("parallel.experts: this model has no fused experts to divide; use 1.")
    if (count := math.gcd(*counts)) % size:
        divisors = either(n for n in range(1, count + 1) if count % n == 0)
        raise JobError(f"parallel.experts: {size} does not divide this model's {count} experts; use {divisors}.")


def method_notes(job: Job, source: ModelSource) -> Iterator[str]:
    """Yields a note wherever the weights take more memory, or less of them is trained, than the user may expect."""
    note = quantized_base_note(source, is_qlora=bool(job.model.quantize))
    if note:
        yield note
    if classes := objective_settings(job.objective).class_names:
        head = "a new head" if source.has_new_classes or job.model.weights == "random" else "the checkpoint's own head"
        yield f"Classifying into {len(classes):,} classes, with {head}"
    if job.model.vision == "frozen":
        yield "The vision tower and its projector are frozen. To train them too, set model.vision: train."
    if job.model.lora and not job.model.lora.experts and has_experts(source.config()):
        left = "neither adapted nor quantised" if job.model.quantize else "not adapted"
        yield f"Fused experts are {left}, unless you set model.lora.experts: true."


def can_pack(
    parallel: ParallelSection, source: ModelSource, note: Callable[[str], None], first_layers_only: bool = False
) -> bool:
    """Returns whether this model can train packed. Raises `JobError` if it can't, and the layout needs packing."""
    config = source.config()
    if parallel.context > 1 and (reason := architecture_of(config).cannot_split):
        raise JobError(f"parallel.context: this model's examples can't be split, since {reason}; use 1.")
    obstacle = why_not_packable(config, source.trust_remote_code, first_layers_only)
    if obstacle and parallel.context > 1:
        raise JobError(f"parallel.context: this model's examples can't be split exactly ({obstacle}); use 1.")
    if obstacle and gives_scores(config) and config.is_encoder_decoder:
        raise JobError(f"model.path: as a reward model, an encoder-decoder has to be packed ({obstacle}); use T5.")
    if obstacle and isinstance(parallel.wrap, int):
        raise JobError("parallel.wrap: this model may use a layer's weights outside the layer; use block or classes.")
    if obstacle:
        note(f"Training unpacked, through the model's own forward pass ({obstacle}). {_COST_OF_UNPACKED}")
    if obstacle and obstacle.is_untested:
        note("That is a shortcoming of raytrain's test, not of the model. Please report it, with the model's config.")
    return obstacle is None


def can_pack_with(
    parallel: ParallelSection,
    source: ModelSource,
    frozen: FrozenModel | None,
    note: Callable[[str], None],
    first_layers_only: bool = False,
) -> bool:
    """Returns `can_pack`, given that a teacher reads the same micro-batches as the model that trains."""
    packed = can_pack(parallel, source, note, first_layers_only)
    if packed and frozen and frozen.is_teacher and not frozen.packed:
        if isinstance(parallel.wrap, int):
            raise JobError("parallel.wrap: the teacher can't be packed, which wrapping by size needs; use block.")
        note("Training unpacked, since the teacher can't be packed.")
        return False
    return packed


def sized(job: Job, source: ModelSource, packed: bool, teacher: FrozenModel | None = None) -> Footprint:
    """Measures the model's footprint for a plan, without its weights."""
    try:
        return trace(job, source, packed, partial(state_bytes, optimizer_for(job.train.optimizer)), teacher)
    except JobError:
        raise
    except Exception as error:  # whatever the model's own code raises
        raise JobError(
            f"model.path: this model can't be sized without its weights ({first_line(error)}); "
            "train a step, and read peak_memory_bytes in metrics.jsonl."
        ) from None
