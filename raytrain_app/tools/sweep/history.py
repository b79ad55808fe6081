"""What a trial's run folder says to a sweep that continues. A sweep keeps no other state."""

from collections.abc import Iterator
from contextlib import suppress

from raytrain_app.reporting.best_score import evaluated_lines
from raytrain_app.reporting.run_state import RunState
from raytrain_app.reporting.stored_run import read_lines
from raytrain_app.run import attempts
from raytrain_app.run.folder import RunFolder
from raytrain_app.run.status import CommandFiles, Status

FELL_BEHIND = "it was behind the other trials of its sweep"
DIVERGED = "the loss was not finite"  # as starts.jsonl has it


def scores_so_far(folder: RunFolder, metric: str) -> Iterator[tuple[int, float]]:
    """Yields each evaluated step of the run with its score."""
    for line in evaluated_lines(folder):
        step = line.get("step")
        score = line.get(f"eval_{metric}")
        if isinstance(step, int) and isinstance(score, int | float):
            yield step, score


def has_diverged(folder: RunFolder) -> bool:
    """Tells whether the run's last start ended with a loss that is not finite, as any further start would."""
    return any(start.get("ended") == DIVERGED for start in read_lines(folder.starts)[-1:])


def has_fallen_behind(folder: RunFolder) -> bool:
    return folder.attempts.exist() and RunState.read(folder.path).reason == FELL_BEHIND


def record_falling_behind(folder: RunFolder, steps: int) -> None:
    """Gives the run's last command the reason why it stopped. If that fails, the scores lead to it again."""
    with suppress(OSError):
        commands = CommandFiles.oldest_first(folder.path, (folder.path / attempts.FOLDER).listing())
        if commands and RunState.read(folder.path).state not in ("finished", "running"):
            commands[-1].write_status(Status.now("stopped", FELL_BEHIND, steps))
