"""Checks of a job against its model, which need no weights."""

from collections.abc import Callable, Iterator

from raytrain_app.job.errors import JobError, first_line
from raytrain_app.job.schema import Job, ParallelSection
from raytrain_app.model.building import has_experts, meta_model
from raytrain_app.model.frozen import FrozenModel
from raytrain_app.model.probe import why_not_packable
from raytrain_app.model.quantization.published import format_of
from raytrain_app.model.score_head import gives_scores, score_heads
from raytrain_app.model.source import ModelSource
from raytrain_app.model.tuning import tuning_method_for
from raytrain_app.model.units import fsdp_units


def check_against_model(job: Job, source: ModelSource, is_trained: bool = True) -> None:
    try:
        model = meta_model(source.config(), source.trust_remote_code)
    except Exception as error:  # whatever the model's constructor raises
        raise JobError(
            f"model.path: can't build {source.files.location} as a language model ({first_line(error)}); "
            "use a decoder or an encoder-decoder, and check model.config."
        ) from None
    if not is_trained:
        return
    if gives_scores(model.config) and len(score_heads(model)) != 1:
        raise JobError(f"model.path: {type(model).__name__} has no single head to train; use another model family.")
    for name, value in model.config.to_dict().items():
        if name.endswith("layerdrop") and value:
            raise JobError(
                f"model.config.{name}: at {value}, workers would skip different layers, which they share; set it to 0."
            )
    fsdp_units(model, job.parallel.wrap)
    tuning_method_for(job, source).check(model)


def quantization_notes(job: Job, source: ModelSource) -> Iterator[str]:
    """Yields a note wherever the weights take more memory than the user may expect."""
    if source.quantization and not job.model.quantize:
        yield (
            f"This model is stored in {format_of(source.quantization)}, and is dequantised as it loads. "
            "For QLoRA, set model.quantize: nf4 beside model.lora."
        )
    if job.model.quantize and has_experts(source.config()):
        yield "model.quantize: fused experts are not linear layers, so they stay in the run's precision."


def can_pack(
    parallel: ParallelSection, source: ModelSource, note: Callable[[str], None], first_layers_only: bool = False
) -> bool:
    """Returns whether this model can train packed. Raises `JobError` if it can't, and the layout needs packing."""
    config = source.config()
    obstacle = why_not_packable(config, source.trust_remote_code, first_layers_only)
    if obstacle and parallel.context > 1:
        raise JobError(f"parallel.context: this model's examples can't be split exactly ({obstacle}); use 1.")
    if obstacle and gives_scores(config) and config.is_encoder_decoder:
        raise JobError(f"model.path: as a reward model, an encoder-decoder has to be packed ({obstacle}); use T5.")
    if obstacle and isinstance(parallel.wrap, int):
        raise JobError("parallel.wrap: this model may use a layer's weights outside the layer; use block or classes.")
    if obstacle:
        note(f"Training unpacked, through the model's own forward pass ({obstacle}).")
    if has_experts(config):
        note("A mixture of experts trains with no balancing loss, which would depend on the layout.")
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
