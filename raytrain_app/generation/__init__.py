"""Generates replies from a model, and reads them as messages."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Literal, Protocol

from raytrain_app.model.loss.distribution import GREEDY, Decoding

Prompt = tuple[int, ...]
OnTokens = Callable[[list[int]], None]  # is given the tokens of a reply as they are chosen


@dataclass(frozen=True)
class ReplyRequest:
    """Asks for one reply. Several samples of a prompt are several requests, with different streams."""

    prompt: Prompt
    max_new_tokens: int
    stream: tuple[int, ...] = ()  # keys the reply's random stream: the seed, the row, the sample and the step
    conversation: Hashable = None  # if set, the reply stays in the cache for this conversation's next request


@dataclass(frozen=True)
class Completion:
    """A generated reply."""

    tokens: list[int]  # without the stop token
    stop_token: int | None  # None if the reply was cut at its limit
    # For each token and then the stop token, in the distribution that it was drawn from. XLA gives none.
    log_probabilities: list[float]

    @classmethod
    def of(cls, generated: list[int], log_probabilities: list[float], stop_ids: Sequence[int]) -> "Completion":
        """Ends the generated tokens at the first stop token."""
        for index, token in enumerate(generated):
            if token in stop_ids:
                return cls(generated[:index], token, log_probabilities[: index + 1])
        return cls(generated, None, log_probabilities)

    @property
    def finish(self) -> Literal["stop", "length"]:
        return "length" if self.stop_token is None else "stop"

    @property
    def sampled(self) -> list[int]:
        """All the tokens that were drawn, including the stop token."""
        return self.tokens if self.stop_token is None else [*self.tokens, self.stop_token]


@dataclass(frozen=True)
class GeneratorSettings:
    stop_ids: list[int]
    packed: bool  # whether the model has passed the packing probe
    batch_size: int | None = None  # the most replies that a worker generates at once; None fits them to its memory
    workers_sharing_memory: int = 1  # CPU workers share their node's
    trust_remote_code: bool = False
    on_idle: Callable[[], None] = lambda: None  # is called when a rank has finished, and waits for the others


class Session(Protocol):
    """One rank's replies to requests that come a few at a time, as the turns of episodes do."""

    @property
    def has_work(self) -> bool: ...

    def add(self, numbered: Iterable[tuple[int, ReplyRequest]]) -> None: ...

    def advance(self) -> dict[int, Completion]:
        """Works briefly, and returns the replies that have ended. Call it while waiting too, as other ranks may."""

    def forget(self, conversation: Hashable) -> None:
        """Frees what is kept for a conversation's next request."""


class Generator(Protocol):
    """Replies to prompts with the model's current weights."""

    @property
    def fallback(self) -> str | None:
        """Why this is a slower generator than the usual one, if it is."""

    def generate(self, requests: Sequence[ReplyRequest], decoding: Decoding = GREEDY) -> list[Completion]:
        """Returns a reply for each request. On the workers, this is a collective, and every rank gets them all."""

    def session(self, decoding: Decoding) -> AbstractContextManager[Session]:
        """Every rank enters and leaves a session together, and makes its own requests in between."""


def fallback_note(reason: str) -> str:
    return f"Generating with the model's own generate, which is slower, since {reason}."
