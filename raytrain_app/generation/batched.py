"""Generates the replies to one padded batch of prompts, with `transformers`' own `generate`."""

from collections.abc import Sequence
from itertools import takewhile

import torch
from transformers import GenerationConfig, GenerationMixin, LogitsProcessorList, PretrainedConfig, PreTrainedModel
from transformers.generation.streamers import BaseStreamer

from raytrain_app.generation.sampling import TokenSampler
from raytrain_app.model.kinds import kind_of
from raytrain_app.model.limits import position_limit
from raytrain_app.model.loss.root import ModelWithLoss


def room_to_reply(config: PretrainedConfig, prompt_tokens: int, wanted: int) -> int:
    limit = position_limit(config)
    if limit.kind == "usual":
        return wanted
    return min(wanted, limit.tokens - kind_of(config).prompt_positions(prompt_tokens))


def generate_batch(
    model: PreTrainedModel | ModelWithLoss,
    config: PretrainedConfig,
    device: torch.device,
    prompts: Sequence[Sequence[int]],
    max_new_tokens: int,
    stop_ids: list[int],
    sampler: TokenSampler | None = None,
    synced: bool = False,
    streamer: BaseStreamer | None = None,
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
    kind = kind_of(config)

    def padded(rows: list[torch.Tensor]) -> torch.Tensor:
        return torch.nn.utils.rnn.pad_sequence(rows, True, padding_side=kind.padding_side).to(device)

    rows = [torch.tensor(prompt) for prompt in prompts]
    input_ids = padded(rows)
    attention_mask = padded([torch.ones_like(row) for row in rows])
    settings = GenerationConfig(
        do_sample=False,
        num_beams=1,
        max_new_tokens=max_new_tokens,
        bos_token_id=start_tokens.bos_token_id,
        decoder_start_token_id=start_tokens.decoder_start_token_id,
        eos_token_id=stop_ids or None,
        pad_token_id=stop_ids[0] if stop_ids else 0,
        use_cache=True,
    )
    other_inputs = kind.prompt_inputs(config, prompts, input_ids.cpu())
    output = model.generate(
        **{name: value.to(device) for name, value in other_inputs.items()},
        input_ids=input_ids,
        attention_mask=attention_mask,
        generation_config=settings,
        synced_gpus=synced,
        logits_processor=LogitsProcessorList([sampler] if sampler else []),
        streamer=streamer,
    )
    replies = kind.new_tokens(output, input_ids.shape[1]).tolist()
    return [_before_stop_token(reply, stop_ids) for reply in replies]


def _before_stop_token(reply: list[int], stop_ids: list[int]) -> list[int]:
    return list(takewhile(lambda token: token not in stop_ids, reply))
