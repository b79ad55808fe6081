"""The fallback generator, which runs padded batches through `transformers`' own `generate`."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from itertools import groupby

import numpy as np
import torch
import torch.distributed as dist
from transformers import (
    GenerationConfig,
    GenerationMixin,
    LogitsProcessor,
    LogitsProcessorList,
    PretrainedConfig,
    PreTrainedModel,
)

from raytrain_app.generation import Completion, GeneratorSettings, OnTokens, ReplyRequest, Session
from raytrain_app.generation.rounds import RoundSession
from raytrain_app.generation.sampling import RandomStream, choose_tokens, refuse_nan
from raytrain_app.model.kinds import kind_of
from raytrain_app.model.limits import position_limit
from raytrain_app.model.loss.distribution import GREEDY, Decoding
from raytrain_app.model.loss.root import ModelWithLoss
from raytrain_app.model.packed.hooks import is_sensitive_to_left_padding
from raytrain_app.parallel.mesh import all_gather_objects
from raytrain_app.parallel.transfer import to_device

_BATCH_SIZE = 16  # unless the job sets one
GenerateBatch = Callable[[Sequence[ReplyRequest], int, Decoding], list[Completion]]  # the number limits each reply


def room_to_reply(config: PretrainedConfig, prompt_tokens: int, wanted: int) -> int:
    limit = position_limit(config)
    if limit.kind == "usual":
        return wanted
    return min(wanted, limit.tokens - kind_of(config).prompt_positions(prompt_tokens))


def from_all_ranks(own: dict[int, Completion], requests: int) -> list[Completion]:
    """Returns the replies in order. One that no rank has made had no room for a token. This is a collective."""
    done = {number: reply for replies in all_gather_objects(own) for number, reply in replies.items()}
    return [done.get(number, Completion([], None, [])) for number in range(requests)]


def padded_batch_size(model: PreTrainedModel, settings: GeneratorSettings) -> int:
    """Returns 1 unless padding is known to leave a reply as it is."""
    can_pad = settings.packed and not is_sensitive_to_left_padding(model)
    return (settings.batch_size or _BATCH_SIZE) if can_pad else 1


@dataclass(frozen=True)
class PaddedGenerator:
    """Makes the batches before it assigns them to ranks, so the layout can't change them."""

    generate_batch: GenerateBatch
    config: PretrainedConfig
    batch_size: int
    fallback: str | None = None
    in_step: bool = True  # whether `generate_batch` is a collective

    def generate(self, requests: Sequence[ReplyRequest], decoding: Decoding = GREEDY) -> list[Completion]:
        return from_all_ranks(self.own_replies(requests, decoding), len(requests))

    def session(self, decoding: Decoding) -> AbstractContextManager[Session]:
        return RoundSession.open(partial(self.generate, decoding=decoding))

    def own_replies(self, requests: Sequence[ReplyRequest], decoding: Decoding) -> dict[int, Completion]:
        """Returns the replies to this rank's share of the requests, by number."""
        local: dict[int, Completion] = {}
        for limit, batches in self._batches_by_limit(requests):
            for start in range(0, len(batches), dist.get_world_size()):
                index = start + dist.get_rank()
                if index < len(batches) or self.in_step:  # then a rank with no batch left repeats another's
                    batch = batches[min(index, len(batches) - 1)]
                    replies = self.generate_batch([requests[number] for number in batch], limit, decoding)
                    local |= zip(batch, replies, strict=True)
        return local

    def _batches_by_limit(self, requests: Sequence[ReplyRequest]) -> list[tuple[int, list[list[int]]]]:
        """Sorts the prompts by length, since they pad least so. Ranks that run in step need the same limit."""
        limits = [room_to_reply(self.config, len(each.prompt), each.max_new_tokens) for each in requests]
        in_order = sorted(range(len(requests)), key=lambda number: (limits[number], len(requests[number].prompt)))
        by_limit = []
        for limit, group in groupby(in_order, limits.__getitem__):
            numbers = list(group)
            starts = range(0, len(numbers), self.batch_size)
            if limit > 0:
                by_limit.append((limit, [numbers[start : start + self.batch_size] for start in starts]))
        return by_limit


class _Chooser(LogitsProcessor):
    """Chooses each row's next token, and leaves `generate`'s greedy decoding only that choice."""

    def __init__(self, requests: Sequence[ReplyRequest], decoding: Decoding, on_tokens: OnTokens | None) -> None:
        self.log_probabilities: list[torch.Tensor] = []
        self._streams = [RandomStream(request.stream) for request in requests]
        self._decoding = decoding
        self._on_tokens = on_tokens

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        draws = to_device(np.concatenate([stream.draws(1) for stream in self._streams]), scores.device, torch.float64)
        tokens, log_probabilities = choose_tokens(scores.to(torch.float32, copy=True), self._decoding, draws)
        self.log_probabilities.append(log_probabilities)
        if self._on_tokens:
            self._on_tokens(tokens[:1].tolist())
        return torch.zeros_like(scores).scatter_(-1, tokens[:, None], 1.0)


@dataclass(frozen=True)
class OwnGenerate:
    """Runs one batch through the model's own `generate`."""

    root: ModelWithLoss
    config: PretrainedConfig
    device: torch.device
    stop_ids: list[int]
    in_step: bool = False  # keeps a rank going until all have finished
    on_tokens: OnTokens | None = None

    def __call__(self, requests: Sequence[ReplyRequest], limit: int, decoding: Decoding) -> list[Completion]:
        # `generate` would fill each setting that is not given here from the model's, which depend on how it was loaded.
        for module in self.root.modules():
            if isinstance(module, GenerationMixin):
                module.generation_config = GenerationConfig()
        kind = kind_of(self.config)
        prompts = [request.prompt for request in requests]
        rows = [torch.tensor(prompt) for prompt in prompts]
        input_ids = torch.nn.utils.rnn.pad_sequence(rows, True, padding_side=kind.padding_side)
        mask = torch.nn.utils.rnn.pad_sequence(list(map(torch.ones_like, rows)), True, padding_side=kind.padding_side)
        inputs = kind.prompt_inputs(self.config, prompts, input_ids) | {"input_ids": input_ids, "attention_mask": mask}
        chooser = _Chooser(requests, decoding, self.on_tokens)
        output = self.root.generate(
            **{name: value.to(self.device) for name, value in inputs.items()},
            generation_config=self._settings(limit),
            synced_gpus=self.in_step,
            logits_processor=LogitsProcessorList([chooser]),
        )
        generated = kind.new_tokens(output, input_ids.shape[1]).tolist()
        values = torch.stack(chooser.log_probabilities, dim=1).tolist()
        replies = [Completion.of(*row, self.stop_ids) for row in zip(generated, values, strict=True)]
        refuse_nan(value for reply in replies for value in reply.log_probabilities)
        return replies

    def _settings(self, limit: int) -> GenerationConfig:
        start_tokens = GenerationConfig.from_model_config(self.config)
        return GenerationConfig(
            do_sample=False,
            num_beams=1,
            max_new_tokens=limit,
            bos_token_id=start_tokens.bos_token_id,
            decoder_start_token_id=start_tokens.decoder_start_token_id,
            eos_token_id=self.stop_ids or None,
            pad_token_id=self.stop_ids[0] if self.stop_ids else 0,
            use_cache=True,
        )
