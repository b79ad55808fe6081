"""Retries requests to the Hugging Face hub while it is busy. The hub's client retries only some requests."""

import time
from collections.abc import Callable
from typing import Any, TypeVar

from raytrain_app.errors import RunError

T = TypeVar("T")

_BUSY = (429, 500, 502, 503, 504)
_PAUSES = (1, 2, 4, 8, 16)  # seconds
_LONGEST_PAUSE = 300  # the most that a Retry-After header may ask for


def retrying(name: str, request: Callable[[], T]) -> T:
    """Returns the result of `request`, retrying while the hub is busy. `name` is the model or data set."""
    pauses = list(_PAUSES)
    while True:
        try:
            return request()
        except Exception as error:  # the client and `datasets` wrap the response in errors of many types
            response = _busy_response(error)
            if response is None:
                raise
        if not pauses:
            raise RunError(
                f"The hub keeps answering {response.status_code} for {name}; run the same command again later."
                + " Setting HF_TOKEN raises its rate limit." * (response.status_code == 429)
            )
        asked = response.headers.get("Retry-After", "")
        time.sleep(max(pauses.pop(0), min(int(asked), _LONGEST_PAUSE) if asked.isdecimal() else 0))


def _busy_response(error: BaseException | None) -> Any:
    while error:
        response = getattr(error, "response", None)
        if getattr(response, "status_code", None) in _BUSY:
            return response
        error = error.__cause__ or error.__context__
    return None
