"""Writes the HTML file for `raytrain report`."""

from collections.abc import Sequence

from raytrain_app.config.secrets import refuse_secrets
from raytrain_app.errors import JobError, first_line
from raytrain_app.reporting.page import report_html
from raytrain_app.reporting.stored_run import StoredRun
from raytrain_app.run.folder import RunFolder
from raytrain_app.storage.location import Location, cause_of
from raytrain_app.storage.output_files import write_output

_COMPARISON = "comparison.html"


def write_report(runs: Sequence[str], output: str | None) -> Location:
    """Writes the report of the runs, and returns its file. A single run's report is by default in its folder."""
    refuse_secrets("--output", output)
    found = [RunFolder.find(run) for run in runs]
    folders = [folder for folder, _, _ in found]
    target = folders[0].report if len(folders) == 1 and not output else Location.of(output or _COMPARISON)
    if not target.name.lower().endswith((".html", ".htm")):  # a typo must not overwrite a job's or a run's files
        raise JobError(f"--output: {target} is not an HTML file's name; give one such as {_COMPARISON}.")
    try:
        html = report_html([StoredRun.read(*each) for each in found])
    except (KeyError, TypeError, ZeroDivisionError) as error:
        raise JobError(
            f"{', '.join(runs)}: a line of metrics.jsonl or starts.jsonl is not as raytrain wrote it "
            f"({first_line(error)}); restore that file."
        ) from None
    try:
        is_in_a_run = any(target == folder.report for folder in folders)
        write_output(target, lambda stream: stream.write(html), is_in_a_run)
    except OSError as error:
        raise JobError(f"--output: can't write {target} ({cause_of(error)}); give another place.") from None
    return target
