"""Compares a server's log-probabilities with the workers' own.

This finds another base model under an adapter, or another config. It is far too coarse to find stale weights.
"""

from collections.abc import Sequence

import numpy as np
import torch

from raytrain_app.data.examples import Example
from raytrain_app.generation import Generator, Prompt, ReplyRequest
from raytrain_app.generation.server import ServerError
from raytrain_app.model.loss.distribution import UNCHANGED, Decoding
from raytrain_app.training.measuring import log_probabilities
from raytrain_app.training.worker import Worker

_NEW_TOKENS = 4
_MOST_DIFFERENCE = 0.2  # on average; SmolLM2-135M in bf16 is 0.03 to 0.05 from fp32
_ONLY_THE_LIKELIEST = Decoding(temperature=1.0, top_k=1)
_ABOUT_ZERO = 1e-3


def measure_agreement(worker: Worker, generator: Generator, prompts: Sequence[Prompt]) -> float:
    """Returns the mean absolute difference, or raises `ServerError` if rounding can't explain it. A collective."""
    url = worker.job.sampling.server
    certain = generator.generate([ReplyRequest(prompt, 1) for prompt in prompts], _ONLY_THE_LIKELIEST)
    if np.median([reply.log_probabilities[0] for reply in certain]) < -_ABOUT_ZERO:  # tokens may tie for the top
        raise ServerError(
            f"the log-probabilities of {url} are not those of the distribution that it samples from; "
            "start vLLM with --logprobs-mode processed_logprobs."
        )
    requests = [ReplyRequest(prompt, _NEW_TOKENS, (number,)) for number, prompt in enumerate(prompts)]
    examples = []
    reported = []
    for prompt, reply in zip(prompts, generator.generate(requests, UNCHANGED), strict=True):
        tokens = np.array([*prompt, *reply.sampled], np.int32)
        examples += [Example.from_reply(tokens[:at], tokens[at : at + 1]) for at in range(len(prompt), len(tokens))]
        reported += reply.log_probabilities
    with torch.no_grad():
        difference = float(np.abs(log_probabilities(worker, examples) - reported).mean())
    if not difference <= _MOST_DIFFERENCE:
        raise ServerError(
            f"the log-probabilities of {url} are {difference:.2f} from the workers' on average, so it runs another "
            f"model; start vLLM on {worker.spec.source.files.location}, without quantisation."
        )
    return difference
