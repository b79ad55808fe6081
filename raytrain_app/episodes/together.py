"""Plays a rank's episodes at once. The model works on some while others wait for their tools."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

from raytrain_app.episodes.environments.pool import MOST_EPISODES
from raytrain_app.episodes.episode import Episode
from raytrain_app.episodes.playing import Need, Player
from raytrain_app.generation import ReplyRequest, Session

# A prefill reads all the weights however few tokens it has, so a turn waits briefly for others to share it.
_STEPS_TO_HOLD = 4
_SECONDS_TO_HOLD = 0.05


def play_together(players: Sequence[Player], session: Session) -> list[Episode]:
    """Returns each player's episode. Every environment is closed, even if one raises `EpisodeError`."""
    with ThreadPoolExecutor(MOST_EPISODES) as threads:
        try:
            return _Table(players, session, threads).play()
        finally:
            for player in players:
                player.end()


class _Table:
    """Each episode is unstarted, in a call, held with a request, in the session, or done."""

    def __init__(self, players: Sequence[Player], session: Session, threads: ThreadPoolExecutor) -> None:
        self._players = players
        self._session = session
        self._threads = threads
        self._steps = [player.play() for player in players]
        self._unstarted = deque(range(len(players)))
        self._returned: SimpleQueue[tuple[int, Future[Any]]] = SimpleQueue()
        self._calls = 0
        self._held: dict[int, ReplyRequest] = {}
        self._steps_held = 0
        self._generating = 0
        self._done: dict[int, Episode] = {}

    def play(self) -> list[Episode]:
        while len(self._done) < len(self._players):
            while self._unstarted and self._calls + len(self._held) + self._generating < MOST_EPISODES:
                number = self._unstarted.popleft()
                self._resume(number, partial(self._steps[number].send, None))
            self._take_results(0 if self._session.has_work else _SECONDS_TO_HOLD)
            self._admit()
            for number, completion in self._session.advance().items():
                self._generating -= 1
                self._resume(number, partial(self._steps[number].send, completion))
        return [self._done[number] for number in range(len(self._players))]

    def _take_results(self, seconds: float) -> None:
        """Resumes the episodes whose calls have returned, or return within that time."""
        deadline = time.monotonic() + seconds
        with suppress(Empty):
            while self._calls:
                number, call = self._returned.get(timeout=max(0, deadline - time.monotonic()))
                self._calls -= 1
                steps = self._steps[number]
                error = call.exception()
                self._resume(number, partial(steps.throw, error) if error else partial(steps.send, call.result()))

    def _admit(self) -> None:
        if not self._held:
            return
        self._steps_held += 1
        if len(self._held) >= self._generating or self._steps_held > _STEPS_TO_HOLD:
            self._session.add(self._held.items())
            self._generating += len(self._held)
            self._held = {}
            self._steps_held = 0

    def _resume(self, number: int, resume: Callable[[], Need]) -> None:
        try:
            need = resume()
        except StopIteration as end:
            self._done[number] = end.value
            self._session.forget(self._players[number].key)
            self._threads.submit(self._players[number].end)
            return
        if isinstance(need, ReplyRequest):
            self._held[number] = need
        else:
            self._calls += 1
            self._threads.submit(need).add_done_callback(lambda call: self._returned.put((number, call)))
