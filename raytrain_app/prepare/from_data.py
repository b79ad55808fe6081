"""The settings that follow from a job's rows: a classifier's classes, and whether a model's vision tower is used."""

from collections.abc import Iterator
from itertools import islice

from raytrain_app.config.schema.job import Job, Sources, traits_of, updated
from raytrain_app.config.schema.objective import objective_settings
from raytrain_app.data.formats.forms import Forms
from raytrain_app.data.formats.labels import chosen_classes, labels_in
from raytrain_app.data.images import references
from raytrain_app.data.preparation import open_data
from raytrain_app.data.rows import Row
from raytrain_app.data.tokenize.class_rows import more_columns
from raytrain_app.model.images import has_vision_tower
from raytrain_app.model.load.source import starting_source


def with_settings_from_data(job: Job, most_rows: int | None = None) -> Job:
    """Resolves `objective.labels` and `model.vision`, reading the rows only if the model leaves either open."""
    traits = traits_of(job)
    if traits.head == "classes":
        classes = objective_settings(job.objective).class_names
        if not classes:
            known = starting_source(job.model)[0].known_classes if job.model.weights == "pretrained" else []
            classes = chosen_classes(labels_in(islice(_rows(job, "data.train", job.data.train), most_rows)), known)
        return updated(job, objective={"labels": classes})
    sources = {"data.train": job.data.train, "data.eval": job.data.eval}
    return with_vision(job, (row for key in sources for row in islice(_rows(job, key, sources[key]), most_rows)))


def with_vision(job: Job, rows: Iterator[tuple[Row, Forms]]) -> Job:
    """Resolves `model.vision` to `frozen` if the model has a tower and any of these rows has an image."""
    if job.model.vision != "auto" or not traits_of(job).reads_image_chats:
        return job
    if not has_vision_tower(starting_source(job.model)[0].config()):
        return job
    has_images = any(references.in_row(row.columns, forms.data.image, references.COLUMNS) for row, forms in rows)
    return updated(job, model={"vision": "frozen" if has_images else "none"})


def _rows(job: Job, key: str, sources: Sources | None) -> Iterator[tuple[Row, Forms]]:
    if sources:
        data, forms = open_data(job.data, key, sources, more_columns(job))
        yield from ((row, each) for rows, each in zip(data.rows_by_source(), forms, strict=True) for row in rows)
