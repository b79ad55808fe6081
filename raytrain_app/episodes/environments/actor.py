"""A pool as a remote object. It is apart from the launcher, so that its process imports neither torch nor Ray Train."""

from collections.abc import Hashable
from typing import Any

from raytrain_app.episodes.environments.pool import ProcessPool
from raytrain_app.rewards.processes import Failed


class EnvironmentActor(ProcessPool):
    def request(self, episode: Hashable, method: str, arguments: tuple[Any, ...], timeout: float) -> Any:
        """Returns a failure, which Ray would wrap in an exception of its own, and log."""
        try:
            return super().request(episode, method, arguments, timeout)
        except Failed as failure:
            return failure
