"""One reply from one version of the weights, through vLLM's completions API."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from raytrain_app.generation import Completion, ReplyRequest
from raytrain_app.generation.sampling import refuse_nan
from raytrain_app.generation.server import ServerError, ServerLost
from raytrain_app.generation.server.connection import COMPLETIONS, Connection
from raytrain_app.model.loss.distribution import Decoding

OURS = "raytrain-"  # begins the name of every version

_NEVER = -100  # the lowest bias that the API takes


@dataclass(frozen=True)
class Version:
    """Weights that a server holds. No two updates give the same `name`."""

    name: str
    model: str  # what a request asks for: `name` for an adapter, and otherwise the server's own model

    @property
    def is_adapter(self) -> bool:
        return self.name == self.model


def complete(
    connection: Connection, version: Version, request: ReplyRequest, decoding: Decoding, stop_ids: Sequence[int]
) -> Completion:
    """Returns the reply. Raises unless the server says that these weights sampled all of it, after this very prompt."""
    answer = connection.call(COMPLETIONS, _body(version, request, decoding, stop_ids))
    try:
        (choice,) = answer["choices"]
        model = answer["model"]
        labels = {str(span["version"]) for span in choice["weight_versions"] or ()}
        prompt = tuple(choice["prompt_token_ids"])
        tokens = [int(token) for token in choice["token_ids"]]
        values = [float(value) for value in choice["logprobs"]["token_logprobs"]]
        finish = choice["finish_reason"]
    except (LookupError, TypeError, ValueError):
        raise connection.misunderstood(COMPLETIONS) from None
    if finish not in ("stop", "length"):
        raise ServerLost(f"{connection.url} gave up a reply ({finish}).")
    _refuse_other_weights(connection.url, version, model, labels)
    reply = Completion.of(tokens, values, stop_ids)
    is_whole = reply.finish == "stop" or len(tokens) == request.max_new_tokens
    if prompt != request.prompt or reply.sampled != tokens or len(values) != len(tokens) or not is_whole:
        raise ServerError(
            f"{connection.url} changed a prompt, or did not end a reply where it was asked to; "
            "start vLLM with --generation-config vllm, and with nothing in front of it that edits requests."
        )
    refuse_nan(values)
    return reply


def _body(version: Version, request: ReplyRequest, decoding: Decoding, stop_ids: Sequence[int]) -> dict[str, Any]:
    """States every setting of the distribution, so that none of the server's defaults applies."""
    seed = np.random.SeedSequence(request.stream).generate_state(1, np.uint64)[0]
    return {
        "model": version.model,
        "prompt": list(request.prompt),
        "max_tokens": request.max_new_tokens,
        "seed": int(seed) >> 1,  # a signed number of 64 bits
        "temperature": decoding.temperature,
        "top_p": decoding.top_p,
        "top_k": decoding.top_k or 0,
        "min_p": 0.0,
        "repetition_penalty": 1.0,
        "presence_penalty": 0.0,
        "frequency_penalty": 0.0,
        "logit_bias": {str(token): _NEVER for token in decoding.suppressed} or None,
        "stop_token_ids": list(stop_ids),
        "ignore_eos": True,  # so that only those end a reply
        "logprobs": 0,
        "return_token_ids": True,
        "return_weight_versions": True,
        "cache_salt": version.name,  # so that no keys and values of other weights are reused
    }


def _refuse_other_weights(url: str, version: Version, model: str, labels: set[str]) -> None:
    """`labels` name the server's whole weights, under any adapter, while it sampled the reply."""
    if any(label.startswith(OURS) and label != version.name for label in labels):
        raise ServerError(
            f"another raytrain command has replaced the weights of {url}; restart the server, and give it to one "
            "command at a time."
        )
    if model != version.model or not (version.is_adapter or labels == {version.name}):
        raise ServerLost(f"{url} has lost the weights that it was given, as it does when it restarts.")
