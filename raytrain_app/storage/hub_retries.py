"""Retries requests to the Hugging Face hub while it is busy. The hub's client retries only some requests."""

from collections.abc import Callable, Mapping
from typing import NoReturn, Protocol, TypeVar

from tenacity import RetryCallState, Retrying, retry_if_exception, stop_after_attempt, wait_exponential

from raytrain_app.errors import RunError

T = TypeVar("T")

_RATE_LIMITED = 429
_BUSY_STATUSES = (_RATE_LIMITED, 500, 502, 503, 504)
_ATTEMPTS = 6
_BACKOFF = wait_exponential()  # 1, 2, 4, 8 and 16 seconds
_LONGEST_PAUSE = 300  # the most seconds that a Retry-After header may ask for


class _HttpResponse(Protocol):
    """The part of a response that all the HTTP libraries under the hub's client have in common."""

    status_code: int
    headers: Mapping[str, str]


def retrying(name: str, request: Callable[[], T]) -> T:
    """Returns the result of `request`, retrying while the hub is busy. `name` is the model or data set."""

    def give_up(state: RetryCallState) -> NoReturn:
        status = _last_response(state).status_code
        message = f"The hub keeps answering {status} for {name}; run the same command again later."
        if status == _RATE_LIMITED:
            message += " Setting HF_TOKEN raises its rate limit."
        raise RunError(message)

    retry = Retrying(
        retry=retry_if_exception(_is_busy),
        wait=_pause,
        stop=stop_after_attempt(_ATTEMPTS),
        retry_error_callback=give_up,
    )
    return retry(request)


def _is_busy(error: BaseException) -> bool:
    return isinstance(error, Exception) and _busy_response(error) is not None


def _pause(state: RetryCallState) -> float:
    """Returns the seconds to wait: the back-off, or longer if the hub asks for that."""
    retry_after = _last_response(state).headers.get("Retry-After", "")
    asked = int(retry_after) if retry_after.isdecimal() else 0
    return max(_BACKOFF(state), min(asked, _LONGEST_PAUSE))


def _last_response(state: RetryCallState) -> _HttpResponse:
    assert state.outcome is not None
    response = _busy_response(state.outcome.exception())
    assert response is not None  # only a busy response is retried
    return response


def _busy_response(error: BaseException | None) -> _HttpResponse | None:
    """Finds a busy response among the error's causes. The client and `datasets` wrap it in many types."""
    while error:
        response = getattr(error, "response", None)
        if getattr(response, "status_code", None) in _BUSY_STATUSES:
            return response
        error = error.__cause__ or error.__context__
    return None
