"""What the plan says of generating and predicting."""

from functools import partial

import pytest

from raytrain_app import plan
from raytrain_app.backends.tasks import start_worker
from raytrain_app.generation import ReplyRequest
from raytrain_app.model.packed.cache.store import BLOCK_TOKENS, POOL_GROWTH
from raytrain_app.planning.display import format_plan
from tests.planning.llamas import llama_job
from tests.support.jobs import step_on, token_rows

GIB = 1 << 30
PARAMETERS = 8_030_261_248


@pytest.mark.slow
def test_an_8b_export_predicts_on_one_24_gb_gpu(tmp_path):
    job = llama_job(tmp_path, "8B")
    settings = ["data.max_length=2048", "eval.max_new_tokens=512", "eval.metrics=[exact_match]", "parallel.workers=8"]
    found = plan(job, settings, device="24GB")
    needs = found.prediction
    assert (needs.workers, needs.fits, needs.memory_bytes["parameters"]) == (1, True, 2 * PARAMETERS)
    keys_and_values = 2 * 32 * 8 * 128 * 2 * (2048 + 512)  # 32 layers, with 8 heads of 128, in two bytes
    assert needs.replies > 1 and needs.memory_bytes["cache"] == POOL_GROWTH * needs.replies * keys_and_values
    assert not needs.memory_bytes["gathered_weights"] and needs.peak_memory_bytes < 19 * GIB
    # Beside its share of the training state, such a GPU has no room for the whole model.
    assert not found.generation.gathers_once and 0 < found.generation.memory_bytes["gathered_weights"] < 3 * GIB
    assert "much slower" in format_plan(found)


def bytes_of_generator(spec, host, prompt):
    worker = start_worker(spec, host)
    worker.generator.generate([ReplyRequest(prompt, 2)])
    passes = worker.generator._passes
    return passes.own.bytes_per_block, sum(each.numel() * each.itemsize for each in worker.engine.root.parameters())


def test_the_cache_and_the_gathered_weights_are_the_generators(job_for):
    job = job_for("llama", rows=token_rows([(30, 10)] * 2))
    block, weights = step_on(1, job, task=partial(bytes_of_generator, prompt=(5, 6)))[0]
    settings = ["eval.max_new_tokens=20", "eval.batch_size=5", "parallel.workers=2", "parallel.device=cpu"]
    assert plan(job, settings, device="8GB").generation is None
    found = plan(job, [*settings, "eval.metrics=[exact_match]"], device="8GB")
    needs = found.generation
    assert needs.replies == 5 and needs.memory_bytes["cache"] == POOL_GROWTH * 5 * (64 // BLOCK_TOKENS) * block
    assert needs.gathers_once and needs.memory_bytes["gathered_weights"] == pytest.approx(weights, rel=0.03)
    assert found.peak_memory_bytes >= needs.peak_memory_bytes and found.prediction.memory_bytes["parameters"] == weights
