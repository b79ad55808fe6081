"""Finds the teacher or reference that an objective needs, and checks it against the model that trains."""

from collections.abc import Iterable
from typing import Any

from raytrain_app.data.examples import Examples
from raytrain_app.job.errors import JobError
from raytrain_app.job.objective_schema import objective_settings
from raytrain_app.job.schema import Job, ModelSection
from raytrain_app.model.frozen import FrozenModel
from raytrain_app.model.heads import gives_classes, gives_scores
from raytrain_app.model.limits import position_limit
from raytrain_app.model.source import ModelSource, resolve_source
from raytrain_app.prepare.model import can_pack, check_against_model

_DECODER_INPUT_KEYS = ("decoder_start_token_id", "pad_token_id")


def frozen_model(
    job: Job, source: ModelSource, tokenizer: Any | None, start: ModelSection | None = None, weights: bool = True
) -> FrozenModel | None:
    """Returns the frozen model that the job names, if any.

    `start` is what a finished run started from. It is the reference if the job, which now loads the export, names none.
    """
    objective = objective_settings(job.objective)
    if objective.other_model:
        key, path = objective.other_model
        trusted = job.model.trust_remote_code
        model = ModelSection(path=path, revision=objective.revision, freeze=["*"], trust_remote_code=trusted)
    elif start and objective.traits.uses_reference:
        key, model = "objective.reference", start
    else:
        return None
    try:
        other, other_tokenizer = resolve_source(model, weights)
        check_against_model(FrozenModel(key, model, other, False).job_like(job), other, is_trained=False)
    except JobError as error:
        raise JobError(f"{key}: {str(error).removeprefix('model.path: ')}") from None
    _check_same_tokens(key, source.config(), tokenizer, other.config(), other_tokenizer)
    parallel = job.parallel.model_copy(update={"wrap": "block"})
    return FrozenModel(key, model, other, can_pack(parallel, other, lambda _: None, first_layers_only=not weights))


def check_lengths(frozen: FrozenModel, datasets: Iterable[Examples]) -> None:
    limit = position_limit(frozen.source.config())
    longest = max(max(each.lengths().max(), each.lengths("labels").max()) for each in datasets)
    if limit.kind != "usual" and longest > limit.tokens:
        raise JobError(
            f"{frozen.key}: the data has an example of {longest} tokens, but {limit.why}; "
            f"set data.max_length to {limit.tokens}, with data.overlong set to drop or truncate."
        )


def _check_same_tokens(key: str, config: Any, tokenizer: Any | None, other: Any, other_tokenizer: Any | None) -> None:
    if gives_scores(other):
        raise JobError(f"{key}: this is a reward model, which gives no probabilities; give a language model.")
    if gives_classes(other):
        raise JobError(f"{key}: this is a classifier, which gives no probabilities of tokens; give a language model.")
    is_pair = config.is_encoder_decoder
    keys = ("is_encoder_decoder", *(_DECODER_INPUT_KEYS if is_pair else ()))
    if differing := next((name for name in keys if getattr(config, name, None) != getattr(other, name, None)), None):
        raise JobError(f"{key}: its {differing} differs from that of model.path; use a model of the same family.")
    size, other_size = (each.get_text_config().vocab_size for each in (config, other))
    ours = tokenizer.get_vocab() if tokenizer else {}
    theirs = other_tokenizer.get_vocab() if other_tokenizer else ours
    odd = min((token for token in ours if theirs.get(token) != ours[token]), key=ours.__getitem__, default=None)
    if odd is not None or other_size < (min(size, len(ours)) or size):
        how = f"it has {other_size:,} tokens" if odd is None else f"it lacks {odd!r} as token {ours[odd]}"
        raise JobError(
            f"{key}: its vocabulary is not that of the model that trains ({how}); "
            "use a model with the same tokenizer, including any model.add_tokens."
        )
