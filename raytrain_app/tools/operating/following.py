"""`raytrain logs` and `raytrain stop`: follows and stops a run through the files in its folder."""

import time
from collections.abc import Iterator

from raytrain_app.errors import printable
from raytrain_app.reporting.amounts import metric_figure
from raytrain_app.reporting.events import Notice, Report
from raytrain_app.reporting.online.learning import main_metric_of
from raytrain_app.reporting.run_state import RunState
from raytrain_app.reporting.stored_run import read_lines
from raytrain_app.run import attempts, status
from raytrain_app.run.folder import RunFolder
from raytrain_app.run.leases import holder_of
from raytrain_app.run.status import CommandFiles
from raytrain_app.storage.location import Location, storage_errors

_POLL_SECONDS = 1
_LOG_FLUSH_TIMEOUT_SECONDS = 20


def log_of(run: str, follow: bool, report: Report = lambda event: None) -> Iterator[str]:
    """Yields the run's log. With `follow`, it waits for the run to start, and yields new text until the run ends."""
    folder = _once_started(run, report) if follow else RunFolder.find(run)[0]
    shown: dict[Location, int] = {}
    with storage_errors(folder.path):
        state = _state_after_log_flush(folder) if follow else RunState.read(folder.path)
        yield from _new_text(folder, shown)
        if not shown:  # a run from an earlier release, or a copy without its hidden files, has no log
            for line in read_lines(folder.metrics):
                name = main_metric_of(line)
                yield f"step {line['step']}  {name} {metric_figure(name, line[name])}\n"
        while follow and state.state == "running":
            time.sleep(_POLL_SECONDS)
            state = _state_after_log_flush(folder)
            yield from _new_text(folder, shown)
    if state.state != "running":
        yield printable(f"{_describe_end(state)}\n")


def stop(run: str, report: Report) -> RunState:
    """Asks the run's command to save and stop, and waits until it has."""
    folder = RunFolder.find(run)[0]
    asked: CommandFiles | None = None  # the command that was last asked to stop
    with storage_errors(folder.path):
        state = RunState.read(folder.path)
        while state.state == "running":
            newest = _newest_command(folder)
            if newest is None or (newest.read_status() is None and newest == asked):
                report(Notice("This run's command does not answer. If an earlier release started it, send it SIGTERM."))
                return state
            if newest != asked:  # a retry may have taken the run over meanwhile
                asked = newest
                asked.stop_request.write_bytes(b"")
                report(Notice("Asked the run to save and stop. It will do so even if you interrupt this command."))
            time.sleep(_POLL_SECONDS)
            state = RunState.read(folder.path)
    message = _describe_end(state)
    if asked is None:
        message = f"There is nothing to stop. {message}"
    report(Notice(message))
    return state


def _once_started(run: str, report: Report) -> RunFolder:
    """Waits until the run exists, and until any train command that is preparing its data has claimed it."""
    has_said_so = False
    while True:
        found = RunFolder.search(run)
        if found and not _is_about_to_start(found[0]):
            return found[0]
        if not has_said_so:
            what = "A train command is preparing this run" if found else f"There is no run in {run} yet"
            report(Notice(f"{what}. Waiting for it to start; press Ctrl-C to give up."))
            has_said_so = True
        time.sleep(_POLL_SECONDS)


def _is_about_to_start(folder: RunFolder) -> bool:
    with storage_errors(folder.path):
        if holder_of(folder.path.parent, folder.path / attempts.FOLDER) != "raytrain train":
            return False
        return RunState.read(folder.path).state != "running"


def _describe_end(state: RunState) -> str:
    """Says how and at which step a run ended."""
    if state.state == "finished":
        return f"The run has finished, at step {state.step:,}."
    reason = (state.reason or "").partition("\n")[0].rstrip(".")
    return f"The run has {state.state} at step {state.step:,} ({reason}). {_how_to_continue(Location.of(state.folder))}"


def _how_to_continue(run: Location) -> str:
    command = _newest_command(RunFolder(run))
    latest = command.read_status() if command else None
    if latest and latest.how_to_delete:
        return printable(status.continuing_on_kubernetes(latest.how_to_delete))
    return "The same train command continues it."


def _newest_command(folder: RunFolder) -> CommandFiles | None:
    """Returns the files of the last command that trained the run."""
    files = (folder.path / attempts.FOLDER).listing()
    commands = CommandFiles.oldest_first(folder.path, files)
    return commands[-1] if commands else None


def _state_after_log_flush(folder: RunFolder) -> RunState:
    """Returns the run's state. If the run has finished, this first waits for the end of its command's log."""
    state = RunState.read(folder.path)
    if state.state != "finished":
        return state
    deadline = time.monotonic() + _LOG_FLUSH_TIMEOUT_SECONDS
    command = _newest_command(folder)
    while command and _is_running(command) and time.monotonic() <= deadline:
        time.sleep(_POLL_SECONDS)
    return state


def _is_running(command: CommandFiles) -> bool:
    latest = command.read_status()
    return latest is not None and latest.state == "running" and latest.is_alive


def _new_text(folder: RunFolder, shown: dict[Location, int]) -> Iterator[str]:
    """Yields the log text that has not been shown yet, and updates `shown`, the bytes shown of each log file."""
    files = (folder.path / attempts.FOLDER).listing()
    log_names = [match for match in map(status.FILE.fullmatch, files) if match and match["part"]]
    for command in CommandFiles.oldest_first(folder.path, files):
        parts = sorted(int(match["part"]) for match in log_names if match["token"] == command.token)
        for part in parts:
            file = command.log(part)
            offset = shown.setdefault(file, 0)
            if files[file.name].size > offset:
                content = file.read_bytes()
                yield printable(content[offset:].decode(errors="replace"))
                shown[file] = len(content)
