"""Writes a command's single output files safely, such as predictions, replies and reports.

A file is replaced only if its manifest shows that raytrain wrote it and that it has not changed since.
"""

from collections.abc import Callable

from raytrain_app.errors import JobError
from raytrain_app.storage.location import Location
from raytrain_app.storage.manifests import Entry, Manifest, entries_of
from raytrain_app.storage.upload import BinaryWriter


class NotOursError(JobError):
    """Going on would lose a file that raytrain did not write, or that has changed since."""


def own_entries(file: Location, is_in_a_run: bool = False) -> set[Entry]:
    """Returns the manifest's entry for the file, if it has content to lose. Raises `NotOursError` if it is not ours.

    A run's own file may have no manifest, since format 1 wrote none, and a run may be copied without its hidden files.
    """
    manifest = Manifest.of(file)
    info = file.info()
    if not file.exists() or (info.is_file and not info.size):
        return set()
    if info.is_file and not file.is_link():
        sizes = {file.name: info.size}
        if is_in_a_run and manifest.read() is None:
            return entries_of(file.parent, sizes)
        unchanged = manifest.unchanged(file.parent, sizes)
        if unchanged:
            return unchanged
    if is_in_a_run:
        raise not_ours(file)
    raise NotOursError(
        f"--output: {file} exists, and raytrain did not write it, or it has changed since; "
        "choose another file, or remove that one."
    )


def write_output(file: Location, write: Callable[[BinaryWriter], object], is_in_a_run: bool = False) -> None:
    """Calls `write` with a binary stream. Any earlier file is checked, and replaced, once the new one is whole."""
    manifest = Manifest.of(file)
    with file.replacing_file() as partial:
        partial.write_with(write)
        (written,) = entries_of(partial.parent, {partial.name: partial.info().size})
        new = written._replace(name=file.name)
        manifest.write({new, *own_entries(file, is_in_a_run)})  # both, in case the replacement is interrupted
    manifest.write([new])


def record(file: Location) -> None:
    """Records the content of a file that raytrain has finished writing."""
    Manifest.of(file).write(entries_of(file.parent, {file.name: file.info().size}))


def not_ours(file: Location) -> NotOursError:
    """Returns the error for a file in a run's folder that raytrain may not delete."""
    return NotOursError(
        f"{file}: this would be deleted, and raytrain did not write it, or it has changed since; "
        "move it elsewhere and run the command again."
    )
