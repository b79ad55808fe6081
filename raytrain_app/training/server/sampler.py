"""Samples a training step on a server, and carries the run through the loss of that server."""

from collections.abc import Callable
from contextlib import closing
from typing import TypeVar

from raytrain_app.generation.server import ServerError, ServerLost
from raytrain_app.reporting.events import Notice
from raytrain_app.training.batches import Paused
from raytrain_app.training.server.agreement import measure_agreement
from raytrain_app.training.server.link import ServerLink
from raytrain_app.training.worker import Worker

T = TypeVar("T")

_MOST_LOSSES = 3  # in one step; a server that this step's requests bring down would otherwise hold the run for ever


class OnServer:
    """The `ReplySampler` of a job with `sampling.server`."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._link = worker.resources.enter_context(closing(ServerLink(worker, owner=str(worker.spec.folder.path))))
        self.generator = self._link.generator
        self._is_trusted = False

    def sample(self, draw: Callable[[], T], step: int, save: Callable[[], None]) -> T:
        try:
            return self._sample_through_losses(draw, save)
        except ServerError as error:
            save()
            saved = f"Step {step - 1} is saved, and the" if step > 1 else "The"
            raise ServerError(
                f"{error} {saved} same command (without --fresh) continues the run, "
                "on the workers alone if you add sampling.server=null."
            ) from None

    def _sample_through_losses(self, draw: Callable[[], T], save: Callable[[], None]) -> T:
        """Starts the step again after each loss. Its streams are the same, so nothing is skipped or repeated."""
        losses = 0
        while True:
            try:
                self._send_weights()
                return draw()
            except ServerLost as error:
                losses += 1
                if losses > _MOST_LOSSES:
                    raise ServerError(f"{error} It was lost {losses} times in one step; see its log.") from None
                self._is_trusted = False
                save()
                timeout = self._worker.job.parallel.timeout
                self._worker.report(Notice(f"Warning: {error} Waiting for it, for up to {timeout:g} s."))
            reason = self._link.wait()
            if reason:
                raise Paused(reason)

    def _send_weights(self) -> None:
        self._link.send()
        if not self._is_trusted:
            difference = measure_agreement(self._worker, self.generator, self._link.prompts)
            sent = "the adapter" if self._link.sends_an_adapter else "the whole model"
            self._worker.report(
                Notice(
                    f"Sampling on {self.generator.settings.url}, which loads {sent} in each step. "
                    f"Its log-probabilities are {difference:.1e} from the workers'."
                )
            )
            self._is_trusted = True
