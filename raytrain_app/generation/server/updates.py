"""Makes a server load new weights from a folder, and proves that it did. One process does this for all ranks."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from raytrain_app.generation import Completion, Prompt, ReplyRequest
from raytrain_app.generation.server import ServerError
from raytrain_app.generation.server.canaries import write_adapter_canary, write_model_canary
from raytrain_app.generation.server.completions import Version, complete
from raytrain_app.generation.server.connection import Connection
from raytrain_app.generation.server.folder import VersionsFolder
from raytrain_app.model.loss.distribution import GREEDY

_CLEAR_CHANGE = 0.1  # in a log-probability; the same request, sent alone to the same weights, changes by far less


class Updates(ABC):
    """What loading an adapter and loading whole weights have in common."""

    def __init__(self, connection: Connection, folder: VersionsFolder) -> None:
        self.connection = connection
        self.folder = folder

    def models(self) -> list[str]:
        """Returns the name of the server's own model, and then its other names and its adapters."""
        answer = self.connection.call("/v1/models")
        try:
            first, *others = (str(card["id"]) for card in answer["data"])
        except (LookupError, TypeError, ValueError):
            raise self.connection.misunderstood("/v1/models") from None
        return [first, *others]

    @abstractmethod
    def load(self, files: Path, checksum: int) -> Version:
        """Loads a folder from `folder.new`, and removes older versions. `checksum` is of the weights in bf16."""

    def close(self) -> None:
        with suppress(OSError):
            self.folder.delete()

    def _ignored(self, evidence: str) -> ServerError:
        return ServerError(
            f"{self.connection.url} accepted new weights but does not use them: {evidence}. No reply from it was used. "
            "Restart it as one vLLM server, with no cache or load balancer in front, or set sampling.server=null."
        )


class AdapterUpdates(Updates):
    """Each adapter has a name of its own, which a server that has restarted does not know."""

    def __init__(self, connection: Connection, folder: VersionsFolder, prompts: Sequence[Prompt]) -> None:
        super().__init__(connection, folder)
        self._prompts = prompts

    def load(self, files: Path, checksum: int) -> Version:
        """Loads a canary first. A server that ignores either of the two then gives the same replies for both."""
        canary = self.folder.new()
        write_adapter_canary(files, canary)
        with_canary = self._replies(self._add(canary))
        version = self._add(files)
        changed = sum(map(_clearly_differ, with_canary, self._replies(version)))
        if changed < len(self._prompts) / 3:
            raise self._ignored("a very different adapter gave the same replies")
        self._unload(keep=version.name)
        self.folder.delete(keep=[version.name])  # vLLM reads an adapter again after it has evicted it
        return version

    def close(self) -> None:
        with suppress(ServerError):
            self._unload()
        super().close()

    def _add(self, files: Path) -> Version:
        self.connection.call("/v1/load_lora_adapter", {"lora_name": files.name, "lora_path": str(files)})
        return Version(files.name, files.name)

    def _replies(self, version: Version) -> list[Completion]:
        return [complete(self.connection, version, ReplyRequest(prompt, 1), GREEDY, ()) for prompt in self._prompts]

    def _unload(self, keep: str | None = None) -> None:
        for name in self.models():
            if name.startswith(self.folder.prefix) and name != keep:
                self.connection.call("/v1/unload_lora_adapter", {"lora_name": name})


def _clearly_differ(one: Completion, other: Completion) -> bool:
    return one.tokens != other.tokens or abs(one.log_probabilities[0] - other.log_probabilities[0]) > _CLEAR_CHANGE


class ModelUpdates(Updates):
    """The server's checksums of its own tensors must change whenever ours do.

    It also labels each reply with the name of the version, and a server that has restarted has lost that label.
    """

    def __init__(self, connection: Connection, folder: VersionsFolder) -> None:
        super().__init__(connection, folder)
        self._label: str | None = None
        self._checksum = 0
        self._of_server: dict[str, str] = {}

    def load(self, files: Path, checksum: int) -> Version:
        """If the server's weights are unknown, they may be these already, so it has to load a canary first."""
        model = self.models()[0]
        is_known = self._label is not None and self._field("weight_version", "/weight_info") == self._label
        self._label = None
        # The label comes first, so that a restart at any later moment removes it.
        self.connection.call("/update_weight_version", {"new_version": files.name})
        if not is_known:
            canary = self.folder.new()
            write_model_canary(files, canary)
            self._of_server = self._reload(canary)
        of_server = self._reload(files)
        if of_server == self._of_server and (checksum != self._checksum or not is_known):
            raise self._ignored("the checksums of its tensors stayed the same")
        self.connection.call("/reset_prefix_cache", {})
        self._label = files.name
        self._checksum = checksum
        self._of_server = of_server
        self.folder.delete()
        return Version(files.name, model)

    def _reload(self, files: Path) -> dict[str, str]:
        """Returns the server's checksum of each of its tensors afterwards."""
        self.connection.call("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(files)}})
        return self._field("checksums", "/weight_checker", {"action": "checksum"})

    def _field(self, name: str, path: str, body: dict[str, Any] | None = None) -> Any:
        answer = self.connection.call(path, body)
        if not isinstance(answer, dict) or name not in answer:
            raise self.connection.misunderstood(path)
        return answer[name]
