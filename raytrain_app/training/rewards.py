"""The job's rewards, and how the workers share the scoring."""

from collections.abc import Sequence
from dataclasses import dataclass

from raytrain_app.parallel.mesh import Mesh, joined_from_ranks
from raytrain_app.rewards import Group, Reward, RewardError, Scores, Task
from raytrain_app.rewards.loading import TaskSummary
from raytrain_app.rewards.scoring import Scorer
from raytrain_app.training.watchdog import pause_watchdog


@dataclass(frozen=True)
class EvalRewards:
    """The rewards of an evaluation whose rows have replies."""

    rewards: tuple[Reward, ...]
    tasks: dict[int, Task]  # the eval set's rows, by their numbers in the token cache


@dataclass(frozen=True)
class OnlineRewards:
    """The rewards of an online objective, whose tasks are in the token cache."""

    training: tuple[Reward, ...]
    evaluation: tuple[Reward, ...]
    rows: TaskSummary


class SharedScorer:
    """Scores groups on the first worker of each node, whose processes and reward models last until it is closed."""

    def __init__(self, mesh: Mesh, nodes: Sequence[str]) -> None:
        self._mesh = mesh
        self._scoring_ranks = sorted(map(nodes.index, set(nodes)))
        self._scorers: dict[int, Scorer] = {}

    def score(self, rewards: tuple[Reward, ...], groups: Sequence[Group]) -> list[Scores]:
        """Gives every rank all the scores, or raises `RewardError` on every rank. This is a collective."""
        mesh = self._mesh
        own: dict[int, Scores] = {}
        problem = None
        pause_watchdog()  # each reward has a time limit of its own
        with mesh.waiting_for_all():
            if mesh.rank in self._scoring_ranks:
                numbers = range(self._scoring_ranks.index(mesh.rank), len(groups), len(self._scoring_ranks))
                if id(rewards) not in self._scorers:
                    self._scorers[id(rewards)] = Scorer(rewards)
                try:
                    scores = self._scorers[id(rewards)].score([groups[number] for number in numbers])
                    own = dict(zip(numbers, scores, strict=True))
                except RewardError as error:
                    problem = error
        return joined_from_ranks(own, problem, mesh.host_group)

    def close(self) -> None:
        for scorer in self._scorers.values():
            scorer.close()
