"""A rank's session on the paged cache, in which it may wait for its tools between requests."""

from collections.abc import Callable, Hashable, Iterable

from raytrain_app.generation import Completion, ReplyRequest
from raytrain_app.generation.paged.passes import Passes
from raytrain_app.generation.paged.scheduler import Scheduler
from raytrain_app.model.loss.distribution import Decoding
from raytrain_app.parallel.mesh import Mesh


class PagedSession:
    """Runs a scheduler. With `in_step`, every forward pass is a collective, which a rank without work must join."""

    def __init__(
        self,
        scheduler: Scheduler,
        passes: Passes,
        decoding: Decoding,
        in_step: Mesh | None,
        on_idle: Callable[[], None],
    ) -> None:
        self._scheduler = scheduler
        self._passes = passes
        self._decoding = decoding
        self._mesh = in_step
        self._on_idle = on_idle
        self._others_have_work = False

    @staticmethod
    def announce_a_pass(mesh: Mesh) -> None:
        mesh.gather(True, True)  # whether the rank is still in its session, and whether it is about to run a pass

    @property
    def has_work(self) -> bool:
        return self._scheduler.has_work or self._others_have_work

    def add(self, numbered: Iterable[tuple[int, ReplyRequest]]) -> None:
        self._scheduler.add(numbered)

    def advance(self) -> dict[int, Completion]:
        if self._scheduler.has_work:
            return self._scheduler.advance(self._decoding)
        self._join_the_others(is_staying=True)
        return {}

    def forget(self, conversation: Hashable) -> None:
        self._scheduler.cache.forget(conversation)

    def leave(self) -> None:
        self._passes.clear()
        while self._join_the_others(is_staying=False):
            pass

    def _join_the_others(self, is_staying: bool) -> bool:
        """Joins any pass that another rank runs now. Tells whether any rank is still in its session."""
        self._on_idle()
        if self._mesh is None:
            return False
        is_any_staying, self._others_have_work = self._mesh.gather(is_staying, False).any(0).tolist()
        if self._others_have_work:
            self._passes.idle()
        return is_any_staying
