"""Runs all the rewards on groups of replies, in parallel, and adds up their values."""

import os
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Self, cast

from raytrain_app.rewards import Group, GroupFunction, Returned, Reward, RewardError, Scores
from raytrain_app.rewards.processes import Failed, FunctionProcess, TimedOut, described

_MOST_PROCESSES = 8  # for each reward
_SECONDS_BEFORE_ANOTHER = 2.0  # so that a quick function never pays for a second process
_CONCURRENT_CALLS = 32  # of an async function


class Scorer:
    """Scores groups. Its processes and models last from one call to the next, until it is closed."""

    def __init__(self, rewards: Sequence[Reward]) -> None:
        self._rewards = rewards
        self._runners = [_InProcesses(each) if each.timeout else _Here(each) for each in rewards]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        for runner in self._runners:
            runner.close()

    def score(self, groups: Sequence[Group]) -> list[Scores]:
        """Returns each group's scores. Raises `RewardError`, which names the reward and the row, and then closes."""
        with ThreadPoolExecutor(len(self._runners)) as pool:
            futures = [pool.submit(runner.run, groups) for runner in self._runners]
            try:
                done, _ = wait(futures, return_when=FIRST_EXCEPTION)
                by_reward = {future: future.result() for future in futures if future in done}
            except BaseException:
                self.close()
                raise
        return [self._summed(returned) for returned in zip(*by_reward.values(), strict=True)]

    def _summed(self, returned: Sequence[Returned]) -> Scores:
        totals: list[float | None] = []
        for values in zip(*(each.values for each in returned), strict=True):
            pairs = zip(self._rewards, values, strict=True)
            terms = [reward.weight * value for reward, value in pairs if value is not None]
            totals.append(sum(terms) if terms else None)
        return Scores(
            {reward.name: each.values for reward, each in zip(self._rewards, returned, strict=True)},
            totals,
            {name: column for each in returned for name, column in each.extras.items()},
            {name: value for each in returned for name, value in each.metrics.items()},
        )


def reward_error(reward: Reward, failure: Failed, place: str | None) -> RewardError:
    where = f"For {place}, it" if place else "As it was loaded, it"
    message = f"{reward.title} failed. {where} {failure.problem}."
    if isinstance(failure, TimedOut) and place:
        message += " If it only needs longer, write it as {function: NAME, timeout: SECONDS}."
    return RewardError(message)


class _Here:
    """Runs a reward of raytrain's own, which can't hang, in this process."""

    def __init__(self, reward: Reward) -> None:
        self._reward = reward
        self._function: GroupFunction | None = None
        self._is_closed = False

    def run(self, groups: Sequence[Group]) -> list[Returned]:
        try:
            function = self._function or self._reward.load()
        except Exception as error:
            raise reward_error(self._reward, Failed(described(error)), None) from error
        self._function = function
        results = []
        for group in groups:
            try:
                if self._is_closed:
                    raise Failed("was stopped")
                results.append(cast(Returned, function(group)))
            except Exception as error:
                raise reward_error(self._reward, Failed(described(error)), group.task.place) from error
        return results

    def close(self) -> None:
        self._is_closed = True
        self._function = None


class _InProcesses:
    """Runs a reward in as many processes as its work needs, each served by a thread."""

    def __init__(self, reward: Reward) -> None:
        self._reward = reward
        self._size = 1 if reward.is_async else min(_MOST_PROCESSES, os.cpu_count() or 1)
        self._processes: dict[int, FunctionProcess] = {}
        self._lock = threading.Lock()
        self._is_closed = False

    def run(self, groups: Sequence[Group]) -> list[Returned]:
        if not self._reward.timeout_scores_zero:
            return self._run(groups)
        alone = iter(self._run([replace(group, replies=[reply]) for group in groups for reply in group.replies]))
        return [Returned([each.values[0] for each in islice(alone, len(group.replies))]) for group in groups]

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            for process in self._processes.values():
                process.close()

    def _run(self, groups: Sequence[Group]) -> list[Returned]:
        size = _CONCURRENT_CALLS if self._reward.is_async else 1
        waiting = deque(range(start, min(start + size, len(groups))) for start in range(0, len(groups), size))
        results: dict[int, Returned] = {}
        errors: list[Exception] = []
        is_over = threading.Event()

        def serve(slot: int) -> None:
            if slot not in self._processes:
                is_over.wait(slot * _SECONDS_BEFORE_ANOTHER)
            try:
                for numbers in _taken_from(waiting):
                    for index, returned in self._call(slot, [groups[number] for number in numbers]):
                        results[numbers[index]] = returned
            except Exception as error:
                errors.append(error)
                self.close()
            is_over.set()

        with ThreadPoolExecutor(self._size) as pool:
            list(pool.map(serve, range(self._size)))
        if errors:
            raise errors[0]  # the later ones come from closing
        return [results[number] for number in range(len(groups))]

    def _call(self, slot: int, groups: list[Group]) -> list[tuple[int, Returned]]:
        reward = self._reward
        assert reward.timeout
        with self._lock:
            if self._is_closed:
                raise reward_error(reward, Failed("was stopped"), groups[0].task.place)
            if slot not in self._processes:
                self._processes[slot] = FunctionProcess(reward.load)
        try:
            return list(self._processes[slot].map(groups, reward.timeout))
        except Failed as failure:
            if failure.index is None:
                raise reward_error(reward, failure, None) from None
            if not (reward.timeout_scores_zero and isinstance(failure, TimedOut)):
                raise reward_error(reward, failure, groups[failure.index].task.place) from None
        with self._lock:
            self._processes.pop(slot).close()
        return [(0, Returned([0.0]))]


def _taken_from(waiting: deque[range]) -> Iterator[range]:
    with suppress(IndexError):
        while True:
            yield waiting.popleft()
