"""The generator on sharded workers."""

from functools import partial
from unittest.mock import patch

import pytest
import torch

from raytrain_app.backends.tasks import start_worker
from raytrain_app.generation import ReplyRequest
from raytrain_app.model.loss.distribution import GREEDY, Decoding
from tests.generation.test_generator import assert_as_the_model_says, local, own_reply, some_prompts
from tests.support import reference
from tests.support.images import VISION_LANGUAGE, image_rows, load_vision_language, served_inputs
from tests.support.jobs import LORA, job_dict, step_on, wake_adapters
from tests.support.methods import QLORA, dequantized
from tests.training.test_image_chats import CHATS

SAMPLING = Decoding(1.5)


def requests_of(limit):
    return [ReplyRequest(prompt, limit + at % 3, (3, at)) for at, prompt in enumerate(some_prompts())]


def generating(spec, host, limits=(4,), fits=True):
    """For each limit, the replies and the bytes that this rank gathered."""
    worker = start_worker(spec, host)
    wake_adapters(worker)
    gathered = []
    all_gather = torch.distributed.all_gather_single

    def counting(output_tensor, *args, **options):
        if output_tensor.dtype != torch.float64:  # which the hosts' small messages are
            gathered.append(output_tensor.nbytes)
        return all_gather(output_tensor, *args, **options)

    results = []
    share = 0.8 if fits else 0
    with (
        patch("torch.distributed.all_gather_single", counting),
        patch("raytrain_app.generation.workers.SHARE_FOR_WEIGHTS", share),
    ):
        for limit in limits:
            gathered.clear()
            results.append((worker.generator.generate(requests_of(limit), SAMPLING), sum(gathered)))
    assert worker.generator.fallback is None
    return results


def tokens_of(replies):
    return [reply.sampled for reply in replies]


def test_weights_are_gathered_once_if_they_fit_and_otherwise_for_every_token(job_for):
    job = job_for("llama")
    (short, few), (long, as_few) = step_on(4, job, task=partial(generating, limits=(2, 12)))[0]
    model = reference.load(job["model"]["path"]).eval()
    assert few == as_few == pytest.approx(4 * model.num_parameters(), rel=0.05)
    assert_as_the_model_says(model, requests_of(12), long, SAMPLING.temperature)
    ((sharded, many),) = step_on(4, job, task=partial(generating, limits=(2,), fits=False))[3]
    assert tokens_of(sharded) == tokens_of(short)
    assert many > 2 * few


@pytest.mark.cases(fast=1, ci=3)
@pytest.mark.parametrize(
    ("family", "workers", "overrides", "fits"),
    [
        ("llama", 3, [], True),
        ("qwen3.5", 3, [], False),
        ("t5", 3, [], False),
        ("t5", 3, [], True),
        ("gemma3", 4, ["parallel.context=2"], True),
        ("gpt-oss-8", 4, ["parallel.experts=2"], True),
    ],
)
def test_samples_are_the_same_in_every_layout(job_for, family, workers, overrides, fits):
    job = job_for(family)
    by_rank = step_on(workers, job, *overrides, task=partial(generating, fits=fits))
    stop_ids = [reference.load(job["model"]["path"]).config.eos_token_id]
    expected = local(job["model"]["path"], stop_ids).generate(requests_of(4), SAMPLING)
    assert [tokens_of(replies) for ((replies, _),) in by_rank] == [tokens_of(expected)] * workers


def generating_with_its_adapter(spec, host):
    worker = start_worker(spec, host)
    wake_adapters(worker)
    read = worker.engine.weights()
    adapter = {name: read(name, torch.float32) for name, _ in worker.engine.model.named_parameters() if "lora_" in name}
    return worker.generator.generate(requests_of(5)), adapter


def test_replies_in_4_bits_are_those_of_the_dequantised_model_with_its_adapter(job_for):
    job = job_for("llama")
    replies, adapter = step_on(3, job, LORA, QLORA, task=generating_with_its_adapter)[0]
    model = reference.with_lora(dequantized(job["model"]["path"], torch.bfloat16), 3, 5, adapter).eval()
    requests = requests_of(5)
    expected = [
        own_reply(model, each.prompt, len(reply.sampled)) for each, reply in zip(requests, replies, strict=True)
    ]
    assert tokens_of(replies) == expected
    assert_as_the_model_says(model, requests, replies)


def replying_to_images(spec, host):
    worker = start_worker(spec, host)
    examples = spec.train.take(range(len(spec.train)))
    prompts = [example.prompt(example.last_turn()[0].tolist()) for example in examples]
    replies = worker.generator.generate([ReplyRequest(prompt, 5) for prompt in prompts for _ in range(2)], GREEDY)
    assert worker.generator.fallback is None
    return replies


@pytest.mark.cases(fast=1, ci=2)
@pytest.mark.parametrize("family", VISION_LANGUAGE)
def test_replies_to_images_are_the_models_own(tiny_with_eyes, tmp_path, family):
    image_rows(tmp_path, 5)
    job = job_dict(tmp_path, tiny_with_eyes(family), CHATS)
    (replies,) = step_on(1, job, task=replying_to_images)
    model, processor = load_vision_language(job["model"]["path"])
    assert tokens_of(replies[::2]) == tokens_of(replies[1::2])
    for row, reply in zip(CHATS, replies[1::2], strict=True):
        inputs = served_inputs(processor, row["messages"][:-1], tmp_path, as_prompt=True)
        options = {"max_new_tokens": len(reply.sampled), "output_logits": True, "return_dict_in_generate": True}
        output = model.generate(**inputs, do_sample=False, **options)
        assert output.sequences[0, inputs["input_ids"].shape[1] :].tolist() == reply.sampled
        expected = torch.cat(output.logits).log_softmax(-1).amax(-1).tolist()
        assert reply.log_probabilities == pytest.approx(expected, abs=1e-4)
