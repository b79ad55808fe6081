"""The generator against the model's own `generate` and forward pass."""

import random

import pytest
import torch

from raytrain_app.errors import RunError
from raytrain_app.generation import GeneratorSettings, ReplyRequest
from raytrain_app.generation.local import LocalGenerator
from raytrain_app.generation.paged import prompts as prompt_cache
from raytrain_app.generation.paged import scheduler
from raytrain_app.model.kinds import kind_of
from raytrain_app.model.loss.distribution import Decoding
from raytrain_app.model.packed.attention.cached import BlockReading
from raytrain_app.model.packed.cache.store import BLOCK_TOKENS
from tests.support import reference
from tests.support.models import FAMILIES

CPU = torch.device("cpu")
FALLING_BACK = {"bloom", "mvp", "roberta"}


def some_prompts():
    """Unequal prompts: some share whole blocks, a part of one, or nothing, and one comes three times."""
    generator = random.Random(0)
    common = [generator.randrange(5, 90) for _ in range(70)]
    prompts = [common[:shared] + [generator.randrange(5, 90) for _ in range(own)] for shared, own in SHAPES]
    return list(map(tuple, [*prompts, prompts[1], prompts[1]]))


SHAPES = [(70, 3), (40, 9), (0, 1), (64, 1), (5, 20), (0, 31), (33, 0)]


def local(folder, stop_ids=(), batch_size=None, packed=True):
    model = reference.load(folder).eval()
    root = kind_of(model.config).root(model, packed)
    return LocalGenerator(root, CPU, GeneratorSettings(list(stop_ids), packed, batch_size))


@torch.no_grad()
def own_log_probabilities(model, prompt, reply, temperature=1.0):
    if model.config.is_encoder_decoder:
        logits = model(input_ids=torch.tensor([prompt]), labels=torch.tensor([reply])).logits[0]
    else:
        logits = model(input_ids=torch.tensor([[*prompt, *reply]]), use_cache=False).logits[0, len(prompt) - 1 : -1]
    return (logits / temperature).log_softmax(-1)[range(len(reply)), reply].tolist()


def own_reply(model, prompt, limit):
    model.generation_config.eos_token_id = model.generation_config.forced_eos_token_id = None
    output = model.generate(input_ids=torch.tensor([prompt]), max_new_tokens=limit, do_sample=False)[0]
    return output[1 if model.config.is_encoder_decoder else len(prompt) :].tolist()


def assert_as_the_model_says(model, requests, replies, temperature=1.0):
    for request, reply in zip(requests, replies, strict=True):
        expected = own_log_probabilities(model, request.prompt, reply.sampled, temperature)
        assert reply.log_probabilities == pytest.approx(expected, abs=1e-4)


FIRST = ["llama", "t5", "qwen3.5", "gemma3", "gpt-oss"]


@pytest.mark.parametrize("family", FIRST)
def test_greedy_replies_and_their_log_probabilities_are_the_models_own(tiny, family):
    model = reference.load(tiny(family)).eval()
    generator = local(tiny(family), batch_size=4)
    requests = [ReplyRequest(prompt, 3 + 4 * (at % 3)) for at, prompt in enumerate(some_prompts())]
    replies = generator.generate(requests)
    assert generator.fallback is None
    assert [reply.tokens for reply in replies] == [
        own_reply(model, each.prompt, each.max_new_tokens) for each in requests
    ]
    assert {reply.finish for reply in replies} == {"length"}
    assert_as_the_model_says(model, requests, replies)


@pytest.mark.cases(fast=1, ci=4)
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_samples_from_its_own_distribution(tiny, family):
    generator = local(tiny(family), stop_ids=range(100, 112), batch_size=3, packed=family not in ("bloom", "mvp"))
    requests = [ReplyRequest(prompt, 36, (at,)) for at, prompt in enumerate(some_prompts())]
    replies = generator.generate(requests, Decoding(1.5))
    assert bool(generator.fallback) == (family in FALLING_BACK), generator.fallback
    assert "stop" in {reply.finish for reply in replies}
    assert_as_the_model_says(reference.load(tiny(family)).eval(), requests, replies, 1.5)


@pytest.mark.parametrize("family", ["llama", "qwen3.5", "t5"])
def test_samples_depend_neither_on_the_batch_nor_on_how_often_the_device_is_read(tiny, family, monkeypatch):
    requests = [ReplyRequest(prompt, 11, (7, at)) for at, prompt in enumerate(some_prompts())]

    def sampled(batch_size, packed=True):
        replies = local(tiny(family), range(100, 120), batch_size, packed).generate(requests, Decoding(1.5))
        return [(reply.tokens, reply.stop_token) for reply in replies]

    expected = sampled(None)
    assert expected[1] != expected[-1]  # two samples of one prompt
    assert sampled(1, packed=False) == expected
    monkeypatch.setitem(scheduler.STEPS_BETWEEN_READS, "cpu", 4)
    monkeypatch.setitem(prompt_cache.PREFILL_TOKENS, "cpu", 16)
    assert sampled(2) == expected


def tokens_read_by(generator, requests):
    """The replies, and the length of each forward pass."""
    lengths = []
    embeddings = generator._root.model.get_input_embeddings()
    with embeddings.register_forward_pre_hook(lambda _, inputs: lengths.append(inputs[0].numel())):
        return generator.generate(requests), lengths


@pytest.mark.parametrize("family", ["llama", "qwen3.5"])
def test_a_shared_beginning_is_computed_once_and_a_conversation_goes_on_from_its_cache(tiny, family):
    generator = local(tiny(family))
    generator.generate([ReplyRequest((5,), 1)])
    system = some_prompts()[0][:70]
    prompts = [(*system, 91, 92, 93), (*system, 94, 95)]
    requests = [ReplyRequest(prompt, 2 + at, conversation=(prompt, at)) for prompt in prompts for at in range(3)]
    replies, lengths = tokens_read_by(generator, requests)
    assert sum(lengths[:-4]) == 70 + 2 + 1  # a prompt's last token is read by the first step
    assert lengths[-4:] == [6, 6, 4, 2]  # a reply leaves the batch as soon as it ends

    later = [ReplyRequest((*prompts[0], *replies[2].tokens, 96, 97), 3, conversation=(prompts[0], 2))]
    replies, lengths = tokens_read_by(generator, later)
    assert lengths == [2, 1, 1, 1]
    assert_as_the_model_says(reference.load(tiny(family)).eval(), later, replies)


def test_the_batch_fits_the_memory_and_takes_the_next_request_as_soon_as_one_ends(tiny, monkeypatch):
    requests = [ReplyRequest((10 + at, 50), 2 if at == 0 else 20) for at in range(12)]
    expected, lengths = tokens_read_by(local(tiny("llama")), requests)
    assert max(lengths) == 12
    monkeypatch.setattr("raytrain_app.generation.local.unused_memory", lambda device: 150_000)
    replies, lengths = tokens_read_by(local(tiny("llama")), requests)
    batch = lengths[1]
    assert 1 < batch < 12
    assert lengths[2:6] == [batch, batch, 1, batch]
    assert [reply.tokens for reply in replies] == [reply.tokens for reply in expected]


def test_a_stream_of_tokens_ends_at_the_stop_token(tiny, monkeypatch):
    (whole,) = local(tiny("llama")).generate([ReplyRequest((5, 6), 8, (0,))], Decoding(2))
    monkeypatch.setitem(scheduler.STEPS_BETWEEN_READS, "cpu", 8)
    streamed = []
    local(tiny("llama"), [whole.tokens[3]]).generate([ReplyRequest((5, 6), 8, (0,))], Decoding(2), streamed.extend)
    assert streamed == whole.tokens[:3]


@pytest.mark.parametrize("packed", [True, False])
def test_logits_that_are_not_finite_are_an_error_and_no_reply(tiny, packed):
    generator = local(tiny("llama"), packed=packed)
    generator._root.model.model.norm.weight.data[0] = torch.nan
    with pytest.raises(RunError, match="not finite"):
        generator.generate([ReplyRequest((5, 6), 3)])


def test_large_scores_keep_their_differences_in_16_bits():
    keys = (30 + torch.randn(1, 1, BLOCK_TOKENS, 8)).bfloat16()
    query = torch.full((1, 1, 8), 4.0).bfloat16()
    scores = BlockReading([[0]], CPU).scores(query, keys)
    assert torch.allclose(scores[0, 0], keys[0, 0].float() @ query[0, 0].float(), rtol=0, atol=1e-2)
