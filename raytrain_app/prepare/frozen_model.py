"""Finds the teacher or reference that an objective needs, and checks it against the model that trains."""

from collections.abc import Iterable
from dataclasses import replace

from transformers import PretrainedConfig, PreTrainedTokenizerBase

from raytrain_app.config.schema.job import Job, ModelSection
from raytrain_app.config.schema.objective import MODEL_NAMES, ObjectiveSettings
from raytrain_app.data.dataset import Examples
from raytrain_app.errors import JobError
from raytrain_app.model.kinds import kind_of
from raytrain_app.model.limits import position_limit
from raytrain_app.model.load.files import Expected, WrongModelError
from raytrain_app.model.load.frozen import FrozenModel
from raytrain_app.model.load.source import ModelSource, resolve_source
from raytrain_app.model.load.starting_files import Recorded
from raytrain_app.prepare.images.frozen_model import check_same_images, shown_images, with_own_processor
from raytrain_app.prepare.model import can_pack, check_against_model
from raytrain_app.run.record import Record

_DECODER_INPUT_KEYS = ("decoder_start_token_id", "pad_token_id")


def frozen_model(
    job: Job,
    source: ModelSource,
    tokenizer: PreTrainedTokenizerBase | None,
    finished: tuple[Job, Record] | None = None,
    weights: bool = True,
) -> FrozenModel | None:
    """Returns the frozen model that the job names, if any.

    `finished` is the run whose export the job now loads. Unless the job names another, the frozen model must be the one
    that this run was trained with, and the default reference is the model that it started from.
    """
    objective = job.objective_settings
    recorded = Recorded(source.tokenisation)
    if objective.other_model:
        key, path = objective.other_model
        trusted = job.model.trust_remote_code
        model = ModelSection(path=path, revision=objective.other_revision, freeze=["*"], trust_remote_code=trusted)
        if finished and _names_the_same_model(objective, finished[0].objective_settings):
            recorded = replace(recorded, weights=Expected(finished[1].content[key], key, path))
    elif finished and objective.uses_reference:
        key = "objective.reference"
        model = finished[0].model
        recorded = Recorded.start_of(finished[1], model)
    else:
        return None
    try:
        other, other_tokenizer = resolve_source(model, weights, recorded)
        if source.processor:
            model = shown_images(model, job, finished)
            other = with_own_processor(model, other)
        check_against_model(FrozenModel(key, model, other, False).job_like(job), other, is_trained=False)
    except WrongModelError:
        raise JobError(
            f"{key}: {model.init_from or model.path} has changed since this run was trained with it; "
            f"restore it, or set {key} to a copy of that model as it was."
        ) from None
    except JobError as error:
        raise JobError(f"{key}: {str(error).removeprefix('model.path: ')}") from None
    _check_same_tokens(key, source.config(), tokenizer, other.config(), other_tokenizer)
    frozen = FrozenModel(key, model, other, packed=False)
    if source.processor:
        check_same_images(source, frozen)
    parallel = job.parallel.model_copy(update={"wrap": "block"})
    packed = can_pack(parallel, other, lambda _: None, first_layers_only=not weights)
    return replace(frozen, packed=packed)


def _names_the_same_model(objective: ObjectiveSettings, other: ObjectiveSettings) -> bool:
    return (objective.other_model, objective.other_revision) == (other.other_model, other.other_revision)


def check_lengths(frozen: FrozenModel, datasets: Iterable[Examples]) -> None:
    """Raises `JobError` if an example is too long for the frozen model."""
    limit = position_limit(frozen.source.config())
    longest = max(max(each.lengths().max(), each.lengths("labels").max()) for each in datasets)
    if limit.kind != "usual" and longest > limit.tokens:
        raise JobError(
            f"{frozen.key}: the data has an example of {longest} tokens, but {limit.why}; "
            f"set data.max_length to {limit.tokens}, with data.overlong set to drop or truncate."
        )


def _check_same_tokens(
    key: str,
    config: PretrainedConfig,
    tokenizer: PreTrainedTokenizerBase | None,
    other: PretrainedConfig,
    other_tokenizer: PreTrainedTokenizerBase | None,
) -> None:
    """Raises `JobError` unless the `other` model gives probabilities of the same tokens, from the same inputs."""
    head = kind_of(other).head
    if head != "tokens":
        raise JobError(
            f"{key}: this is {MODEL_NAMES[head]}, which gives no probabilities of tokens; give a language model."
        )
    names = ["is_encoder_decoder"]
    if config.is_encoder_decoder:
        names += _DECODER_INPUT_KEYS
    for name in names:
        if getattr(config, name, None) != getattr(other, name, None):
            raise JobError(f"{key}: its {name} differs from that of model.path; use a model of the same family.")
    size = config.get_text_config().vocab_size
    other_size = other.get_text_config().vocab_size
    ours = tokenizer.get_vocab() if tokenizer else {}
    theirs = other_tokenizer.get_vocab() if other_tokenizer else ours
    differing = [token for token in ours if theirs.get(token) != ours[token]]
    needed_size = min(size, len(ours)) or size
    if differing or other_size < needed_size:
        how = f"it has {other_size:,} tokens"
        if differing:
            first = min(differing, key=ours.__getitem__)
            how = f"it lacks {first!r} as token {ours[first]}"
        raise JobError(
            f"{key}: its vocabulary is not that of the model that trains ({how}); "
            "use a model with the same tokenizer, including any model.add_tokens."
        )
