"""The files that a job reads, which nothing that the command writes may replace."""

from collections.abc import Iterable, Iterator, Sequence

from raytrain_app.config.schema.job import Job, model_locations
from raytrain_app.data.chat.choice import names_a_file
from raytrain_app.data.readers.finding.paths import files_named_by
from raytrain_app.errors import JobError
from raytrain_app.model.load.source import ModelSource
from raytrain_app.run import ownership
from raytrain_app.run.folder import RunFolder
from raytrain_app.storage.location import Location, storage_errors

JobInput = tuple[str, Location]  # a key of the job, and a file or folder that it names


def refuse_inputs_among_outputs(job: Job, source: ModelSource, folder: RunFolder, fresh: bool) -> None:
    """Raises `JobError` if training in the folder, or emptying it first, would lose one of the job's inputs."""
    with storage_errors(folder.path):
        present = folder.path.listing()
        if not present or ("result.json" in present and not fresh):
            return
        names = (*ownership.OUTPUTS, "exports") if fresh else ownership.OUTPUTS
        outputs = [folder.path / name for name in names if name in present]
        found = first_inside([folder.path] if fresh else outputs, model_inputs(job, source))
        found = found or first_inside(outputs, data_inputs(job))
    if found:
        key, file = found
        harm = "--fresh would delete" if fresh else "this run would replace"
        raise JobError(f"{key}: {harm} {file}; move it out of {folder.path}, or use another name= instead.")


def first_inside(places: Sequence[Location], inputs: Iterable[JobInput]) -> JobInput | None:
    return next(((key, file) for key, file in inputs if file.is_within(places)), None)


def model_inputs(job: Job, source: ModelSource) -> Iterator[JobInput]:
    """Yields the model's folders, and each of their files too, since a file may link into another folder."""
    latest_key = "model.init_from" if job.model.init_from else "model.path"
    for key, path in model_locations(job).items():
        if "://" in path or Location.of(path).is_dir():  # anything else is on the hub
            yield key, Location.of(path)
    base_key = "model.path" if source.adapter else latest_key
    for key, files in ((base_key, source.files), (latest_key, source.adapter)):
        if files and files.revision is None:
            for name in (*files.small, *files.weights):
                yield key, Location.of(files.location) / name


def data_inputs(job: Job) -> Iterator[JobInput]:
    for key, sources in (("data.train", job.data.train), ("data.eval", job.data.eval)):
        yield from ((key, file) for file in files_named_by(key, sources))
    if job.data.chat_template and names_a_file(job.data.chat_template):
        yield "data.chat_template", Location.of(job.data.chat_template)
