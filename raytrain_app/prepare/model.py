"""Checks of a job against its model, which need no weights."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from raytrain_app.config.schema.job import Job
from raytrain_app.config.schema.parallel import ParallelSection
from raytrain_app.errors import JobError, first_line
from raytrain_app.model.kinds import kind_of
from raytrain_app.model.load.building import meta_model
from raytrain_app.model.load.frozen import FrozenModel
from raytrain_app.model.load.source import ModelSource
from raytrain_app.model.transforms import transforms
from raytrain_app.model.transforms.tuning import tuning_method_for
from raytrain_app.model.verify.packing import Obstacle, why_not_packable
from raytrain_app.reporting.events import Notice, Report

_probes: ContextVar[dict[tuple[str, bool, bool], Obstacle | None]] = ContextVar("probes")
_COST_OF_UNPACKED = (
    "The result is the same, but each pass takes one example and holds all of its logits, and there is no context "
    "parallelism, prefix sharing or compilation. With short examples, expect a GPU to be idle most of the time."
)


def check_against_model(job: Job, source: ModelSource, is_trained: bool = True) -> None:
    """Raises `JobError` if the model can't be built, or if it is trained and a setting does not suit it."""
    try:
        model = meta_model(source.config(), source.trust_remote_code)
    except Exception as error:  # whatever the model's constructor raises
        objective = job.objective_settings
        kinds = "use another family" if objective.head == "classes" else "use a decoder or an encoder-decoder"
        raise JobError(
            f"model.path: can't build {source.files.location} as {objective.model_name} ({first_line(error)}); "
            f"{kinds}, and check model.config."
        ) from None
    if not is_trained:
        return
    source.kind.check(job, source, model)
    for transform in transforms():
        transform.check(job, source, model)
    tuning_method_for(job, source).check(model)  # last, since it changes the model


def method_notes(job: Job, source: ModelSource) -> list[str]:
    """Returns what the user should know of how the model is loaded and trained."""
    of_transforms = [note for transform in transforms() for note in transform.notes(job, source)]
    return [*source.kind.notes(job, source), *of_transforms]


def has_an_untrained_head(source: ModelSource) -> bool:
    head = source.kind.head
    if head == "score":
        return not source.has_a_scoring_adapter and kind_of(source.base_config()).head != head
    return source.has_new_classes


def warn_of_an_untrained_head(source: ModelSource, report: Report) -> None:
    """Says so if a model that is only used has a head that no training has made."""
    if has_an_untrained_head(source):
        report(Notice("Warning: this model's head is new and random, so its results are only a baseline of chance."))


@contextmanager
def probing_each_model_once() -> Iterator[None]:
    """Lets the jobs that are prepared in this context share the packing probe, which takes seconds."""
    token = _probes.set({})
    try:
        yield
    finally:
        _probes.reset(token)


def can_pack(
    parallel: ParallelSection, source: ModelSource, note: Callable[[str], None], first_layers_only: bool = False
) -> bool:
    """Returns whether this model can train packed. Raises `JobError` if it can't, and the layout needs packing."""
    config = source.config()
    reason = kind_of(config).cannot_split
    if parallel.context > 1 and reason:
        raise JobError(f"parallel.context: this model's examples can't be split, since {reason}; use 1.")
    probes = _probes.get({})
    key = (repr(config.to_dict()), source.trust_remote_code, first_layers_only)
    if key not in probes:
        probes[key] = why_not_packable(config, source.trust_remote_code, first_layers_only)
    obstacle = probes[key]
    if obstacle is None:
        return True
    if parallel.context > 1:
        raise JobError(f"parallel.context: this model's examples can't be split exactly ({obstacle}); use 1.")
    if source.kind.cannot_run_unpacked:
        raise JobError(f"model.path: {source.kind.cannot_run_unpacked} ({obstacle}); use T5.")
    if isinstance(parallel.wrap, int):
        raise JobError("parallel.wrap: this model may use a layer's weights outside the layer; use block or classes.")
    note(f"Training unpacked, through the model's own forward pass ({obstacle}). {_COST_OF_UNPACKED}")
    if obstacle.is_untested:
        note("That is a shortcoming of raytrain's test, not of the model. Please report it, with the model's config.")
    return False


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
