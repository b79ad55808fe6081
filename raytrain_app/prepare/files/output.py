"""The checks of `--output` that a command makes before it computes anything."""

import os
from collections.abc import Iterable

from raytrain_app.errors import JobError
from raytrain_app.prepare.files.inputs import JobInput, first_inside
from raytrain_app.run import ownership
from raytrain_app.storage.location import Location, storage_errors
from raytrain_app.storage.output_files import own_entries


def check_output_file(output: Location, run: Location, inputs: Iterable[JobInput]) -> None:
    """Raises `JobError` unless the file can be written, and writing it loses nothing."""
    found = first_inside([output], inputs)
    if found:
        raise JobError(f"--output: {output} is read as {found[0]}; choose another file.")
    if output.is_within(run / name for name in ("job.yaml", *ownership.OUTPUTS)):
        raise JobError(f"--output: {output} belongs to the run; choose another file.")
    with storage_errors(output):
        if output.is_local and not output.parent.is_dir():
            raise JobError(f"--output: there is no folder {output.parent}; make it, or choose another.")
        if output.is_local and not os.access(output.parent, os.W_OK):
            raise JobError(f"--output: can't write in {output.parent}; choose another folder.")
        own_entries(output)
