"""Sampling on a vLLM server: its HTTP API, the generator that uses it, and the updates of its weights."""

from raytrain_app.errors import RunError


class ServerError(RunError):
    """The server refused a request, or does not sample from the weights that it was given."""

    def __init__(self, message: str) -> None:
        super().__init__(message if message.startswith("sampling.") else f"sampling.server: {message}")


class ServerLost(ServerError):
    """The server does not answer, or has restarted without its weights. Waiting and sending them again may help."""
