"""Decides the kind of a job's model, by giving the base the head that the objective trains and any image processor."""

import json
from collections.abc import Iterable
from dataclasses import replace

from transformers import PreTrainedTokenizerBase

from raytrain_app.config.schema.job import Job, ModelSection
from raytrain_app.config.support import IMAGE_MODEL, IMAGES, TEXT, VISION_LANGUAGE, Combination
from raytrain_app.data.formats.class_names import are_the_same_classes
from raytrain_app.data.formats.forms import Forms
from raytrain_app.data.images import references
from raytrain_app.data.images.decoding import require_pillow
from raytrain_app.data.rows import Row
from raytrain_app.errors import JobError
from raytrain_app.model.images.processor import Processor
from raytrain_app.model.images.settings import with_effective_changes
from raytrain_app.model.kinds.backbones import backbone_of, has_vision_tower
from raytrain_app.model.kinds.heads import as_classifier, as_reward_model, pad_id_for_head
from raytrain_app.model.load.random_weights import with_random_weights
from raytrain_app.model.load.source import ModelSource, resolve_source, starting_shape
from raytrain_app.model.load.starting_files import NEW_RUN, Recorded
from raytrain_app.run.migrations.rules import applies_every_processor_key, leaves_out_image_marks


def source_of(
    job: Job, weights: bool = True, recorded: Recorded = NEW_RUN
) -> tuple[ModelSource, PreTrainedTokenizerBase | None]:
    """Returns `resolve_source` of the job's model, as the kind that the job trains."""
    source, tokenizer = as_kind_of_job(job, *resolve_source(job.model, weights, recorded))
    if job.model.weights == "random":
        source = with_random_weights(source, job.seed)
    return source, tokenizer


def as_kind_of_job(
    job: Job, base: ModelSource, tokenizer: PreTrainedTokenizerBase | None
) -> tuple[ModelSource, PreTrainedTokenizerBase | None]:
    """Returns the source with its head and its processor. Raises `JobError` if the combination is not supported."""
    if job.objective_settings.generates:
        _refuse_other_heads(job, base)
    _refuse_unsupported(job, base)
    source = _with_head(job, base, pad_id_for_head(tokenizer, base.tokenisation))
    source = with_processor(job.model, source)
    return source, source.tokenizer() if source.processor else tokenizer


def has_a_tower(job: Job) -> bool:
    return can_see(starting_shape(job.model))


def can_see(source: ModelSource) -> bool:
    return has_vision_tower(source.config())


def choose_vision(job: Job, rows: Iterable[tuple[Row, Forms]]) -> str:
    """Resolves `model.vision`. A model with a tower is shown images if any of these rows has one."""
    if job.model.vision != "auto" or not has_a_tower(job):
        return job.model.vision
    if not any(references.in_row(row.columns, forms.data.image, references.COLUMNS) for row, forms in rows):
        return "none"
    Combination(job.objective_settings.kind, VISION_LANGUAGE, IMAGES).require()
    return "frozen"


def _refuse_unsupported(job: Job, base: ModelSource) -> None:
    backbone = backbone_of(base.config())
    has_images = backbone == IMAGE_MODEL or job.data.is_set_anywhere("image")
    if backbone == VISION_LANGUAGE:
        has_images = job.model.vision in ("frozen", "train")
    elif job.model.vision in ("frozen", "train"):
        raise JobError(f"model.vision: {base.files.location} has no vision tower; use auto, or another model.")
    device = None if job.parallel.device == "auto" else job.parallel.device
    Combination(job.objective_settings.kind, backbone, IMAGES if has_images else TEXT, device).require()


def _refuse_other_heads(job: Job, base: ModelSource) -> None:
    key = "model.init_from" if job.model.init_from else "model.path"
    if base.known_classes:
        raise JobError(f"{key}: this is a classifier; set objective: classify, or give a language model.")
    if base.kind.head == "score" or base.has_a_scoring_adapter:
        raise JobError(f"{key}: this is a reward model, which generates nothing; give a language model.")


def _with_head(job: Job, source: ModelSource, pad_id: int | None) -> ModelSource:
    objective = job.objective_settings
    if objective.head == "score":
        return replace(source, settings=as_reward_model(source.settings, source.config(), pad_id), seed=job.seed)
    if objective.head == "classes":
        names = objective.class_names
        settings = as_classifier(source.settings, source.config(), pad_id, names, objective.head_problem_type)
        continues_a_score = len(names) == 1 and (len(source.known_classes) == 1 or source.kind.head == "score")
        has_new_classes = not (continues_a_score or are_the_same_classes(names, source.known_classes))
        return replace(source, settings=settings, seed=job.seed, has_new_classes=has_new_classes)
    return source


def with_processor(model: ModelSection, source: ModelSource) -> ModelSource:
    """Returns the source with its image processor, if it is shown images."""
    reads_tokens = source.kind.reads_tokens
    if reads_tokens and model.vision not in ("frozen", "train"):
        is_left_out = model.vision == "none" and leaves_out_image_marks(source.tokenisation)
        return replace(source, leaves_out_images=is_left_out)
    require_pillow()
    token_id = source.config().image_token_id if reads_tokens else -1
    processor = Processor(source.files, json.dumps(model.processor), source.trust_remote_code, token_id)
    if applies_every_processor_key(source.tokenisation):
        processor = with_effective_changes(processor)
    processor.check()
    return replace(source, processor=processor, trains_tower=model.vision == "train")
