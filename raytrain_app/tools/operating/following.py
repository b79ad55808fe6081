"""`raytrain logs` and `raytrain stop`."""

import time
from collections.abc import Iterator

from raytrain_app.errors import printable
from raytrain_app.reporting.amounts import figure
from raytrain_app.reporting.events import Notice, Report
from raytrain_app.reporting.run_state import RunState
from raytrain_app.reporting.stored_run import read_lines
from raytrain_app.runs import attempts, status
from raytrain_app.runs.folder import RunFolder
from raytrain_app.runs.status import CommandFiles
from raytrain_app.storage.location import Location, storage_errors

_SECONDS_BETWEEN_LOOKS = 1
_SECONDS_FOR_LAST_LINES = 20


def log_of(run: str, follow: bool) -> Iterator[str]:
    """Yields what the run's commands have printed, and with `follow` what they print until the run ends."""
    folder = RunFolder.find(run)[0]
    shown: dict[Location, int] = {}
    with storage_errors(folder.path):
        state = _settled_state(folder) if follow else RunState.read(folder.path)
        yield from _new_text(folder, shown)
        if not shown:  # an earlier release kept no log
            yield from (f"step {line['step']}  loss {figure(line['loss'])}\n" for line in read_lines(folder.metrics))
        while follow and state.state == "running":
            time.sleep(_SECONDS_BETWEEN_LOOKS)
            state = _settled_state(folder)
            yield from _new_text(folder, shown)
    if state.state != "running":
        yield printable(f"{_described(state)}\n")


def stop(run: str, report: Report) -> RunState:
    """Asks the run's command to save and stop, and waits until it has."""
    folder = RunFolder.find(run)[0]
    asked = None
    with storage_errors(folder.path):
        while (state := RunState.read(folder.path)).state == "running":
            newest = _commands(folder)[-1:]
            if not newest or (newest[0].read_status() is None and newest[0] == asked):
                report(Notice("This run's command does not answer. If an earlier release started it, send it SIGTERM."))
                return state
            if newest[0] != asked:  # a retry may have taken the run over meanwhile
                asked = newest[0]
                asked.stop_request.write_bytes(b"")
                report(Notice("Asked the run to save and stop. It will do so even if you interrupt this command."))
            time.sleep(_SECONDS_BETWEEN_LOOKS)
    report(Notice(_described(state) if asked else f"There is nothing to stop. {_described(state)}"))
    return state


def _described(state: RunState) -> str:
    if state.state == "finished":
        return f"The run has finished, at step {state.step:,}."
    reason = (state.reason or "").partition("\n")[0].rstrip(".")
    return f"The run has {state.state} at step {state.step:,} ({reason}). The same train command continues it."


def _commands(folder: RunFolder) -> list[CommandFiles]:
    return CommandFiles.oldest_first(folder.path, (folder.path / attempts.FOLDER).listing())


def _settled_state(folder: RunFolder) -> RunState:
    """Returns the run's state. Once the run has finished, this waits for its command to save its last lines."""
    state, deadline = RunState.read(folder.path), time.monotonic() + _SECONDS_FOR_LAST_LINES
    for command in _commands(folder)[-1:] if state.state == "finished" else ():
        while (last := command.read_status()) and last.state == "running" and last.is_alive:
            if time.monotonic() > deadline:
                break
            time.sleep(_SECONDS_BETWEEN_LOOKS)
    return state


def _new_text(folder: RunFolder, shown: dict[Location, int]) -> Iterator[str]:
    """Yields the text beyond the number of bytes that `shown` has for each part, and updates `shown`."""
    files = (folder.path / attempts.FOLDER).listing()
    names = [name for name in map(status.FILE.fullmatch, files) if name and name["part"]]
    for command in CommandFiles.oldest_first(folder.path, files):
        for part in sorted(int(name["part"]) for name in names if name["token"] == command.token):
            file = command.log(part)
            if files[file.name].size > shown.setdefault(file, 0):
                content = file.read_bytes()
                yield printable(content[shown[file] :].decode(errors="replace"))
                shown[file] = len(content)
