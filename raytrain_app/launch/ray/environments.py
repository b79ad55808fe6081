"""Keeps a worker's environments in a Ray actor, so that the worker's own process only waits for their results."""

from collections.abc import Hashable
from contextlib import suppress
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raytrain_app.episodes.environments.actor import EnvironmentActor
from raytrain_app.episodes.environments.pool import MOST_EPISODES, Crashed
from raytrain_app.episodes.environments.runner import AgentCode
from raytrain_app.rewards.processes import Failed


class ActorPool:
    """The actor is on the worker's node, so it is lost only together with the worker, and never burdens the head."""

    def __init__(self, code: AgentCode) -> None:
        node = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        options = {"num_cpus": 0, "max_concurrency": MOST_EPISODES + 1, "max_restarts": -1, "scheduling_strategy": node}
        self._actor: Any = ray.remote(EnvironmentActor).options(**options).remote(code)

    def request(self, episode: Hashable, method: str, arguments: tuple[Any, ...], timeout: float) -> Any:
        try:
            result = ray.get(self._actor.request.remote(episode, method, arguments, timeout))
        except ray.exceptions.RayError:
            raise Crashed("ended its process") from None
        if isinstance(result, Failed):
            raise result
        return result

    def end(self, episode: Hashable) -> None:
        self._actor.end.remote(episode)

    def close(self) -> None:
        with suppress(ray.exceptions.RayError):
            ray.get(self._actor.close.remote())
        ray.kill(self._actor)
