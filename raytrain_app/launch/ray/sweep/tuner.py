"""Ray Tune as the scheduler of a sweep: it says when each trial starts, and which ones stop early.

A Tune trial only relays its run's scores. The run itself is driven from the sweep's own process, which has the user's
folder, modules and credentials, and which can wait for a checkpoint for longer than Tune would.
"""

import math
import tempfile
from collections.abc import Sequence
from itertools import count
from typing import Any, Protocol

import ray
from ray import tune
from ray.tune.schedulers import ASHAScheduler

from raytrain_app.config.environment import environment
from raytrain_app.launch.ray.sweep.board import Board

_FIRST_CUT = 25  # the percentage of a run after which half of the trials stop; half of the others stop at twice that
_SETTINGS = {
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",  # each run has its own metrics and trackers
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",  # a result may have no score
    "TUNE_GLOBAL_CHECKPOINT_S": "1e9",  # the runs' folders are the only state
}


class TuneFeed:
    """The results that Tune gets for one trial."""

    def __init__(self, board: Board, number: int) -> None:
        self.number = number
        self._board = board
        self._positions = count()
        self._last_step = 0

    def score(self, step: int, steps: int, score: float | None) -> None:
        """Reports a step once. The last step is left out, since stopping there would only lose the export."""
        if self._last_step < step < steps and score is not None and math.isfinite(score):
            self._last_step = step
            self._put({"percent": 100 * step / steps, "score": score})

    def ask_to_start(self) -> None:
        self._put({"starts": True})

    def end(self) -> None:
        self._put({"done": True, "has_ended": True})

    def _put(self, result: dict[str, float]) -> None:
        self._board.put((self.number, next(self._positions)), result)


class _Relay(tune.Trainable):
    def setup(self, config: dict[str, Any]) -> None:
        self.reset_config(config)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self._board = Board(new_config["board"])
        self._keys = ((new_config["number"], position) for position in count())
        return True

    def step(self) -> dict[str, float]:
        return self._board.get(next(self._keys))


class Scheduled(Protocol):
    """A trial, as Tune directs it. Neither method may block."""

    def start(self) -> None: ...

    def fall_behind(self) -> None: ...


class _Director(tune.Callback):
    """Passes Tune's decisions to the trials. Tune calls it in this process, after its scheduler has seen a result."""

    def __init__(self, trials: Sequence[Scheduled]) -> None:
        self._trials = trials

    def __getstate__(self) -> dict[str, object]:
        return {"_trials": ()}  # Tune saves its callbacks, for a resumption that a sweep does not use

    def on_trial_result(self, trial: Any, result: dict[str, Any], **_: object) -> None:
        scheduled = self._trials[trial.config["number"]]
        if result.get("starts"):
            scheduled.start()
        elif result["done"] and not result.get("has_ended"):
            scheduled.fall_behind()


def run_tuner(board: Board, trials: Sequence[Scheduled], concurrent: int, direction: str | None) -> None:
    """Returns when each trial has ended or been told to. With a `direction`, min or max, ASHA stops the worse ones."""
    scheduler = None
    if direction:
        scheduler = ASHAScheduler(
            "percent",
            "score",
            direction,
            max_t=100,
            grace_period=_FIRST_CUT,
            reduction_factor=2,
            stop_last_trials=False,
        )
    # The relays take no CPU from the workers, and share this node's temporary folder.
    this_node = {f"node:{ray.util.get_node_ip_address()}": 0.0001}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch, environment(_SETTINGS):
        tune.Tuner(
            tune.with_resources(_Relay, tune.PlacementGroupFactory([this_node])),
            param_space={"board": board.name, "number": tune.grid_search(list(range(len(trials))))},
            tune_config=tune.TuneConfig(scheduler=scheduler, max_concurrent_trials=concurrent, reuse_actors=True),
            run_config=tune.RunConfig(
                name=board.name,
                storage_path=scratch,
                callbacks=[_Director(trials)],
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
                verbose=0,
            ),
        ).fit()
