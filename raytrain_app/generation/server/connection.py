"""JSON over HTTP, with each failure turned into an error that says what to do."""

import json
import os
import socket
from contextlib import closing, suppress
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from typing import Any
from urllib.parse import urlsplit

from raytrain_app.config.secrets import without_secrets
from raytrain_app.errors import first_line
from raytrain_app.generation.server import ServerError, ServerLost

API_KEY = "VLLM_API_KEY"
COMPLETIONS = "/v1/completions"

_SECONDS_TO_CONNECT = 10
_QUOTED_CHARACTERS = 300
_UNAVAILABLE = (HTTPStatus.BAD_GATEWAY, HTTPStatus.SERVICE_UNAVAILABLE, HTTPStatus.GATEWAY_TIMEOUT)
# The server has lost the adapter that the request names, or its engine has died.
_LOST_IN_A_COMPLETION = (HTTPStatus.NOT_FOUND, HTTPStatus.INTERNAL_SERVER_ERROR)
_FOR_ADAPTERS = "start vLLM with --enable-lora and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"
_FOR_WHOLE_WEIGHTS = "it must be vLLM 0.36 or later, started with VLLM_SERVER_DEV_MODE=1"
_SAME_FOLDER = "it must see sampling.server_folder (by default, storage) at the same path"
_ADVICE = {
    "/v1/models": "give the address of a vLLM server, such as http://vllm:8000",
    COMPLETIONS: "it must run the job's model, with a --max-model-len that holds a prompt and its longest reply",
    "/v1/load_lora_adapter": f"{_FOR_ADAPTERS}, and a --max-lora-rank of at least model.lora.rank; {_SAME_FOLDER}",
    "/v1/unload_lora_adapter": _FOR_ADAPTERS,
    "/collective_rpc": f"{_FOR_WHOLE_WEIGHTS} on the job's model; {_SAME_FOLDER}",
}


class Connection:
    """Calls a server from any number of threads. It follows no redirect and uses no proxy, as it sends an API key.

    Each call has its own socket, which `abort` can close. vLLM then drops the request too.
    """

    def __init__(self, url: str, timeout: float | None) -> None:
        self.url = url.rstrip("/").removesuffix("/v1")
        self._parts = urlsplit(self.url)
        self._timeout = timeout
        self._sockets: set[socket.socket] = set()
        self._is_aborted = False

    def call(self, path: str, body: dict[str, Any] | None = None) -> Any:
        """Posts the body, or gets the path if there is none. Returns the answer's JSON, or None if it is not JSON."""
        try:
            status, content = self._exchange(path, body)
        except (OSError, HTTPException) as error:
            raise ServerLost(f"{self.url} does not answer ({without_secrets(first_line(error))}).") from None
        if status != HTTPStatus.OK:
            raise self._refusal(path, status, content)
        try:
            return json.loads(content)
        except ValueError:
            return None

    def abort(self) -> None:
        """Makes the calls in progress and all later ones fail."""
        self._is_aborted = True
        for each in self._sockets.copy():
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def misunderstood(self, path: str) -> ServerError:
        return ServerError(f"the answer of {self.url} to {path} is not that of vLLM 0.36; use that release or later.")

    def _exchange(self, path: str, body: dict[str, Any] | None) -> tuple[int, bytes]:
        headers = {"Content-Type": "application/json"}
        key = os.environ.get(API_KEY, "").strip()
        if not (key.isascii() and key.isprintable()):
            raise ServerError(f"{API_KEY} holds a character that HTTP can't send; set it to the key alone.")
        if key:
            headers["Authorization"] = f"Bearer {key}"
        kind = HTTPSConnection if self._parts.scheme == "https" else HTTPConnection
        with closing(kind(self._parts.netloc, timeout=_SECONDS_TO_CONNECT)) as http:
            http.connect()
            opened = http.sock
            opened.settimeout(self._timeout)
            self._sockets.add(opened)
            try:
                if self._is_aborted:
                    raise ConnectionAbortedError
                content = None if body is None else json.dumps(body).encode()
                http.request("GET" if body is None else "POST", self._parts.path + path, content, headers)
                response = http.getresponse()
                return response.status, response.read()
            finally:
                self._sockets.discard(opened)

    def _refusal(self, path: str, status: int, content: bytes) -> ServerError:
        text = content.decode(errors="replace")
        with suppress(ValueError, LookupError, TypeError):
            text = str(json.loads(text)["error"]["message"])
        quoted = without_secrets(" ".join(text.split()))[:_QUOTED_CHARACTERS].rstrip(".")
        problem = f"{self.url} answered {path} with status {status} ({quoted})"
        if status in _UNAVAILABLE or (path == COMPLETIONS and status in _LOST_IN_A_COMPLETION):
            return ServerLost(f"{problem}.")
        if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            return ServerError(f"{problem}; set {API_KEY} to its key in the workers' environment.")
        return ServerError(f"{problem}; {_ADVICE.get(path, _FOR_WHOLE_WEIGHTS)}.")
