"""Greedy replies to the eval set's prompts, from the sharded model."""

from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Any

import torch
from transformers import GenerationConfig, GenerationMixin

from raytrain_app.data.chat.reply_format import ReplyFormat
from raytrain_app.data.examples import Examples
from raytrain_app.model.architectures import architecture_of
from raytrain_app.model.limits import position_limit
from raytrain_app.parallel.mesh import all_gather_objects
from raytrain_app.reporting.scores import Generation
from raytrain_app.training.worker import Worker

Prompt = tuple[int, ...]


class Replies:
    """The model's reply to each distinct prompt of the eval set. Making this object is a collective."""

    def __init__(self, worker: Worker, examples: Examples) -> None:
        self._tokenizer: Any = worker.spec.source.tokenizer()
        self._format = worker.spec.reply_format
        self._asked: dict[int, tuple[Prompt, list[str]]] = {}  # each scored example's prompt and references
        for number, example in enumerate(examples.take(range(len(examples)))):
            if example.references != []:
                prompt, reply = (tuple(tokens.tolist()) for tokens in example.last_turn())
                self._asked[number] = prompt, example.references or [self._answer(prompt, reply)]
        prompts = list(dict.fromkeys(prompt for prompt, _ in self._asked.values()))
        self._replied = generate_on_all_ranks(worker, prompts, worker.job.eval.max_new_tokens)

    def to(self, numbers: Iterable[int]) -> list[Generation]:
        """Returns a reply to each distinct prompt of these examples, in order, with its rows' references."""
        references: dict[Prompt, list[str]] = {}
        for prompt, texts in (self._asked[number] for number in numbers if number in self._asked):
            references.setdefault(prompt, []).extend(texts)
        return [
            Generation(self._tokenizer.decode(list(prompt)), self._answer(prompt, self._replied[prompt]), texts)
            for prompt, texts in references.items()
        ]

    def _answer(self, prompt: Sequence[int], reply: Sequence[int]) -> str:
        return reply_parts(self._tokenizer, self._format, prompt, reply)[1]


def generate_on_all_ranks(worker: Worker, prompts: list[Prompt], max_new_tokens: int) -> dict[Prompt, list[int]]:
    """Returns the greedy reply to each prompt. This is a collective."""
    mesh, config = worker.mesh, worker.engine.model.config

    def token_limit(prompt: Prompt) -> int:
        return room_to_reply(config, len(prompt), max_new_tokens)

    # Batches are made before they are assigned to ranks, so the layout can't change them. Similar lengths pad least.
    size = worker.job.eval.batch_size if worker.spec.packed else 1
    stops = worker.spec.source.stop_ids(worker.spec.stop_ids)
    local_replies: dict[Prompt, list[int]] = {}
    # A rank that has finished keeps stepping until all have, so concurrent batches need the same token limit.
    for new_tokens, (*alike,) in groupby(sorted(prompts, key=len), key=token_limit):
        batches = [alike[start : start + size] for start in range(0, len(alike), size)]
        for start in range(0, len(batches), mesh.workers):
            # Every rank takes part in each gather of parameters, so a rank with no batch left repeats another's.
            batch = batches[min(start + mesh.rank, len(batches) - 1)]
            local_replies |= zip(batch, worker.engine.greedy(batch, new_tokens, stops), strict=True)
    return {prompt: reply for replies in all_gather_objects(local_replies) for prompt, reply in replies.items()}


def room_to_reply(config: Any, prompt_tokens: int, wanted: int) -> int:
    limit = position_limit(config)
    if limit.kind == "usual":
        return wanted
    return min(wanted, limit.tokens - architecture_of(config).prompt_positions(prompt_tokens))


def reply_parts(tokenizer: Any, format: ReplyFormat, prompt: Sequence[int], reply: Sequence[int]) -> tuple[str, str]:
    """Returns a reply's reasoning and its answer."""
    return format.split(tokenizer.decode(list(reply)), tokenizer.decode(list(prompt[-20:])))


def greedy(
    model: Any,
    config: Any,
    prompts: Sequence[Sequence[int]],
    new_tokens: int,
    stops: list[int],
    device: torch.device,
    synced: bool = False,
) -> list[list[int]]:
    """Returns each prompt's reply, without its stop token. `synced` keeps a rank going until all have finished.

    Every token is the likeliest one. The model's own generation settings are cleared, because `generate` would
    fill each setting that is not given here from them, and they depend on how the model was loaded.
    """
    for module in model.modules():
        if isinstance(module, GenerationMixin):
            module.generation_config = GenerationConfig()
    start_tokens = GenerationConfig.from_model_config(config)
    architecture = architecture_of(config)

    def padded(rows: list[torch.Tensor]) -> torch.Tensor:
        return torch.nn.utils.rnn.pad_sequence(rows, True, padding_side=architecture.padding_side).to(device)

    rows = [torch.tensor(prompt) for prompt in prompts]
    input_ids, attention_mask = padded(rows), padded([torch.ones_like(row) for row in rows])
    settings = GenerationConfig(
        do_sample=False,
        num_beams=1,
        max_new_tokens=new_tokens,
        bos_token_id=start_tokens.bos_token_id,
        decoder_start_token_id=start_tokens.decoder_start_token_id,
        eos_token_id=stops or None,
        pad_token_id=stops[0] if stops else 0,
        use_cache=True,
    )
    output = model.generate(
        input_ids=input_ids, attention_mask=attention_mask, generation_config=settings, synced_gpus=synced
    )
    replies = architecture.new_tokens(output, input_ids.shape[1]).tolist()
    return [reply[: next((i for i, token in enumerate(reply) if token in stops), None)] for reply in replies]
