"""The check of the workers' generator against plain `generate`."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from transformers import LogitsProcessor, LogitsProcessorList, PreTrainedModel

from raytrain_app.generation import Completion, Prompt, ReplyRequest
from raytrain_app.model.load.base import DTYPES
from raytrain_app.model.loss.distribution import GREEDY, Decoding
from raytrain_app.model.packed.cache.store import BLOCK_TOKENS
from raytrain_app.model.verify.narrowing import VOCABULARY
from raytrain_app.parallel.mesh import on_rank_zero
from raytrain_app.tools.check import reference
from raytrain_app.tools.check.numerics import TIMES_AUTOCAST, VERSIONS_ADVICE, nonzero_adapters
from raytrain_app.tools.check.results import Check
from raytrain_app.training.worker import Worker

_PREFIX = BLOCK_TOKENS + 5  # so that the prompts share a whole block, and part of another
_ENDINGS = (2, 21)  # the longer one's reply crosses into a new block
_NEW_TOKENS = 10  # more than a GPU takes between two reads
_SAMPLES = 3
_SAMPLING = Decoding(temperature=1.0)
_FP32_TOLERANCE = 1e-4


def check_generator(worker: Worker) -> Check:
    """Compares greedy and sampled replies, and their log-probabilities, with the reference. Every rank calls it."""
    model = worker.engine.model
    lora = worker.job.model.lora
    trained = [name for name, each in model.named_parameters() if each.requires_grad]
    adapters = nonzero_adapters(worker, trained) if lora else {}
    prompts = _prompts()
    greedy = [ReplyRequest(prompt, _NEW_TOKENS - number) for number, prompt in enumerate(prompts)]
    samples = [ReplyRequest(prompts[0], _NEW_TOKENS - sample, (0, sample)) for sample in range(_SAMPLES)]
    replies = [*worker.generator.generate(greedy, GREEDY), *worker.generator.generate(samples, _SAMPLING)]

    def compare() -> Check:
        plain = reference.start_of(worker.spec)
        if lora:
            reference.add_adapters(plain, lora, adapters)
        plain.eval()
        precision = worker.execution.precision
        requests = [*greedy, *samples]
        expected = _log_probabilities(plain, requests, replies)
        tolerance = _FP32_TOLERANCE
        if precision != "fp32":
            with torch.autocast("cpu", DTYPES[precision]):
                rounded = _log_probabilities(plain, requests, replies)
            tolerance = TIMES_AUTOCAST * (rounded - expected).abs().max().item()

        tokens = torch.tensor([token for reply in replies for token in reply.sampled])
        reported = torch.tensor([value for reply in replies for value in reply.log_probabilities])
        of_tokens = expected.gather(1, tokens[:, None])[:, 0]
        error = (reported - of_tokens).abs().max().item()
        greedy_tokens = sum(len(reply.sampled) for reply in replies[: len(greedy)])
        # Rounding may choose either of two tokens that are all but equally likely.
        shortfall = (expected.amax(1) - of_tokens)[:greedy_tokens]
        wrong = int((shortfall > 2 * tolerance).sum())
        distinct = len({tuple(reply.sampled) for reply in replies[len(greedy) :]})
        detail = (
            f"{greedy_tokens - wrong} of {greedy_tokens} greedy tokens are plain generate's, and log-probabilities are "
            f"{error:.1e} from its own (a shared prefix, {distinct} distinct samples of {_SAMPLES})"
        )
        if worker.generator.fallback:
            detail += f"; it uses the model's own generate, since {worker.generator.fallback}"
        return Check.of(
            f"generate {precision}",
            error <= tolerance and not wrong and distinct > 1,
            detail,
            f"Don't predict or generate here: the replies would be wrong. {VERSIONS_ADVICE}",
            log_probability_error=error if math.isfinite(error) else None,
            wrong_tokens=wrong,
        )

    return on_rank_zero(compare, worker.mesh.host_group)


def _prompts() -> list[Prompt]:
    random = np.random.default_rng(0)
    prefix, *endings = (random.integers(2, VOCABULARY // 2, length).tolist() for length in (_PREFIX, *_ENDINGS))
    return [(*prefix, *ending) for ending in endings]


class _Following(LogitsProcessor):
    """Makes `generate` repeat a reply, so that one token that rounding has flipped does not change all the rest."""

    def __init__(self, tokens: Sequence[int]) -> None:
        self._tokens = iter(tokens)

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        forced = torch.zeros_like(scores)
        forced[:, next(self._tokens)] = 1
        return forced


def _log_probabilities(
    model: PreTrainedModel, requests: Sequence[ReplyRequest], replies: Sequence[Completion]
) -> torch.Tensor:
    """Returns `generate`'s distribution at each token of the replies, one prompt at a time: [tokens, vocabulary]."""
    logits: list[torch.Tensor] = []
    for request, reply in zip(requests, replies, strict=True):
        prompt = torch.tensor([request.prompt])
        with reference.quiet_loading():
            output = model.generate(
                input_ids=prompt,
                attention_mask=torch.ones_like(prompt),
                max_new_tokens=len(reply.sampled),
                do_sample=False,
                num_beams=1,
                logits_processor=LogitsProcessorList([_Following(reply.sampled)]),
                output_logits=True,
                return_dict_in_generate=True,
            )
        logits += output.logits
    return torch.cat(logits).float().log_softmax(-1)
