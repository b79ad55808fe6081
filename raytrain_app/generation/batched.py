"""Generates replies, in one process or from the sharded model."""

import sys
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

import torch
from transformers import GenerationConfig, GenerationMixin, LogitsProcessorList

from raytrain_app.config.schema.job import SamplingSection
from raytrain_app.generation.sampling import Sampler, sampler_for
from raytrain_app.model.kinds import architecture_of
from raytrain_app.model.kinds.vision_language import own_image_inputs
from raytrain_app.model.limits import position_limit
from raytrain_app.model.packed.hooks import minds_left_padding
from raytrain_app.parallel.mesh import all_gather_objects
from raytrain_app.training.worker import Worker

Prompt = tuple[int, ...]

_GREEDY = SamplingSection()


def generate_on_all_ranks(
    worker: Worker, prompts: Mapping[int, Prompt], window: int = sys.maxsize, sampling: SamplingSection = _GREEDY
) -> dict[int, list[int]]:
    """Returns the reply to each numbered prompt. This is a collective.

    Batches are made before they are assigned to ranks, so the layout can't change them. Prompts of similar length pad
    least, so each run of `window` numbers is sorted by length.
    """
    mesh, config, job = worker.mesh, worker.engine.model.config, worker.job

    def kind_of(number: int) -> tuple[int, int]:
        return number // window, room_to_reply(config, len(prompts[number]), job.eval.max_new_tokens)

    size = job.eval.batch_size if worker.spec.packed and not minds_left_padding(worker.engine.model) else 1
    # A rank that has finished keeps stepping until all have, so concurrent batches need the same token limit.
    by_limit: dict[int, list[list[int]]] = {}
    for (_, limit), (*alike,) in groupby(sorted(prompts, key=lambda n: (n // window, len(prompts[n]))), kind_of):
        by_limit.setdefault(limit, []).extend(alike[start : start + size] for start in range(0, len(alike), size))
    stops = worker.spec.source.stop_ids(worker.spec.stop_ids)
    local_replies: dict[int, list[int]] = {}
    for limit, batches in by_limit.items():
        for start in range(0, len(batches), mesh.workers):
            # Every rank takes part in each gather of parameters, so a rank with no batch left repeats another's.
            batch = batches[min(start + mesh.rank, len(batches) - 1)]
            sampler = sampler_for(sampling, job.seed, batch)
            replies = worker.engine.greedy([prompts[number] for number in batch], limit, stops, sampler)
            local_replies |= zip(batch, replies, strict=True)
    return {number: reply for replies in all_gather_objects(local_replies) for number, reply in replies.items()}


def room_to_reply(config: Any, prompt_tokens: int, wanted: int) -> int:
    limit = position_limit(config)
    if limit.kind == "usual":
        return wanted
    return min(wanted, limit.tokens - architecture_of(config).prompt_positions(prompt_tokens))


def greedy(
    model: Any,
    config: Any,
    prompts: Sequence[Sequence[int]],
    new_tokens: int,
    stops: list[int],
    device: torch.device,
    synced: bool = False,
    sampler: Sampler | None = None,
    streamer: Any = None,
) -> list[list[int]]:
    """Returns each prompt's reply, without its stop token. `synced` keeps a rank going until all have finished.

    Every token is the likeliest one, unless `sampler` has chosen it. The model's own generation settings are cleared,
    because `generate` would fill each setting that is not given here from them, and they depend on how the model
    was loaded.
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
    of_images: dict[str, Any] = {}
    if images := [image for prompt in prompts for image in getattr(prompt, "images", ())]:
        own = own_image_inputs(config, images, input_ids.cpu())
        of_images = {name: value.to(device) for name, value in own.items()}
    output = model.generate(
        **of_images,
        input_ids=input_ids,
        attention_mask=attention_mask,
        generation_config=settings,
        synced_gpus=synced,
        logits_processor=LogitsProcessorList([sampler] if sampler else []),
        streamer=streamer,
    )
    replies = architecture.new_tokens(output, input_ids.shape[1]).tolist()
    return [reply[: next((i for i, token in enumerate(reply) if token in stops), None)] for reply in replies]
