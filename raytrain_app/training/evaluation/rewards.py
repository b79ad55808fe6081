"""The job's rewards, as an evaluation uses them."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch.distributed as dist

from raytrain_app.parallel.mesh import on_rank_zero, waiting_for_all
from raytrain_app.rewards import Group, Reward, RewardError, Scores, Task
from raytrain_app.rewards.scoring import Scorer
from raytrain_app.training.evaluation.own_metrics import MetricError


@dataclass(frozen=True)
class EvalRewards:
    rewards: tuple[Reward, ...]
    tasks: dict[int, Task]  # the eval set's rows, by their numbers in the token cache

    def score(self, groups: Sequence[Group]) -> list[Scores]:
        """Scores on rank 0, for however long that takes, and gives every rank the scores. This is a collective."""
        scores: list[Scores] = []
        problem = None
        with waiting_for_all():
            if dist.get_rank() == 0:
                try:
                    with Scorer(self.rewards) as scorer:
                        scores = scorer.score(groups)
                except RewardError as error:
                    problem = str(error)
        scores, problem = on_rank_zero(lambda: (scores, problem))
        if problem:
            raise MetricError(problem)
        return scores
