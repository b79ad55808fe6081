"""The workers' link to a server. Every method is a collective, and raises the same error on every rank."""

import time
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from raytrain_app.config.schema.server import server_folder
from raytrain_app.errors import RunError
from raytrain_app.generation import Prompt
from raytrain_app.generation.server import ServerError, ServerLost
from raytrain_app.generation.server.connection import Connection
from raytrain_app.generation.server.folder import VersionsFolder
from raytrain_app.generation.server.generator import ServerGenerator, ServerSettings
from raytrain_app.generation.server.updates import AdapterUpdates, ModelUpdates, Updates
from raytrain_app.model.limits import position_limit
from raytrain_app.parallel.mesh import all_gather_objects, joined_from_ranks
from raytrain_app.storage.location import Location, cause_of
from raytrain_app.training.server.weights import WeightsWriter
from raytrain_app.training.watchdog import pause_watchdog
from raytrain_app.training.worker import Worker

T = TypeVar("T")

_SECONDS_BETWEEN_TRIES = 1.0
_SECONDS_TO_LIST_MODELS = 10.0
_TEXT = "The ferry left at seven, so we walked down to the harbour early and bought some bread for the crossing."
_PROMPTS = 8


class ServerLink:
    """Gives the server the workers' weights. `owner` names them, so that those of an earlier attempt are removed."""

    def __init__(self, worker: Worker, owner: str, may_be_an_adapter: bool = True) -> None:
        job = worker.job
        source = worker.spec.source
        assert job.sampling.server
        self._worker = worker
        self._writer = WeightsWriter(worker, may_be_an_adapter)
        self._folder = VersionsFolder(Path(Location.of(server_folder(job))), owner)
        self._settings = ServerSettings(
            job.sampling.server,
            source.stop_ids(worker.spec.stop_ids),
            position_limit(source.config()).tokens,
            job.parallel.timeout,
            on_idle=pause_watchdog,
        )
        self._updates = self._updates_within(job.parallel.timeout)
        self.generator = ServerGenerator(self._settings, worker.mesh)

    @property
    def sends_an_adapter(self) -> bool:
        return self._writer.is_adapter

    @cached_property
    def prompts(self) -> list[Prompt]:
        """Short prompts to test the server with."""
        tokenizer = self._worker.spec.source.tokenizer()
        assert tokenizer
        tokens = tuple(tokenizer.encode(_TEXT))[: 4 * _PROMPTS]
        return [tokens[: len(tokens) * (number + 1) // _PROMPTS] for number in range(_PROMPTS)]

    def send(self) -> None:
        """Gives `generator` the current weights, once the server has proved that it loaded them."""
        self.generator.version = None
        self._on_rank_zero(self._updates.models)  # before anything is written for a server that is not there
        self._on_rank_zero(self._folder.delete)  # what a failed update has left may be as large as two models
        files = self._on_rank_zero(self._folder.new)
        checksum = self._on_rank_zero(lambda: self._writer.write(files), meanwhile=self._writer.help)
        self.generator.version = self._on_rank_zero(lambda: self._updates.load(files, checksum))

    def wait(self) -> str | None:
        """Waits for the server, up to `parallel.timeout`. If the run is asked to stop first, returns the reason."""
        worker = self._worker
        timeout = self._settings.timeout
        deadline = time.monotonic() + timeout
        brief = self._updates_within(min(timeout, _SECONDS_TO_LIST_MODELS))
        while True:
            reasons = all_gather_objects(worker.host.stop_requested(), worker.mesh.host_group)
            for reason in filter(None, reasons):
                return reason
            try:
                self._on_rank_zero(brief.models)
                return None
            except ServerLost as error:
                if worker.mesh.gather(time.monotonic() > deadline).any():
                    raise ServerError(f"{error} It was awaited for {timeout:g} s (parallel.timeout).") from None
            time.sleep(_SECONDS_BETWEEN_TRIES)

    def close(self) -> None:
        """Unloads the adapters and deletes the files. This alone is no collective."""
        if self._worker.is_rank_zero:
            self._updates_within(_SECONDS_TO_LIST_MODELS).close()

    def _updates_within(self, seconds: float) -> Updates:
        connection = Connection(self._settings.url, seconds)
        if self.sends_an_adapter:
            return AdapterUpdates(connection, self._folder, self.prompts)
        return ModelUpdates(connection, self._folder)

    def _on_rank_zero(self, function: Callable[[], T], meanwhile: Callable[[], None] = lambda: None) -> T:
        """Runs a function that may take longer than a collective or the watchdog would wait."""
        mesh = self._worker.mesh
        pause_watchdog()
        results = {}
        problem: Exception | None = None
        with mesh.waiting_for_all():
            try:
                if mesh.rank == 0:
                    results[0] = function()
                else:
                    meanwhile()
            except RunError as error:
                problem = error
            except OSError as error:
                problem = ServerError(
                    f"sampling.server_folder: can't write weights to {self._folder.path} ({cause_of(error)}); "
                    "free some space there, or give another folder that the server can read."
                )
        return joined_from_ranks(results, problem, mesh.host_group)[0]
