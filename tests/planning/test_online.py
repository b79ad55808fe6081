"""What the plan says of an objective that samples its replies."""

import json
from pathlib import Path

import pytest

from raytrain_app import load_job, plan
from raytrain_app.episodes.environments.pool import MOST_EPISODES
from raytrain_app.model.packed.cache.store import BLOCK_TOKENS, POOL_GROWTH
from raytrain_app.planning.display import format_plan
from raytrain_app.planning.workload import Workload
from tests.support.jobs import spec_of
from tests.support.online import grpo_job

GIB = 1 << 30
MIB = 1 << 20
ON_GPUS = ["parallel.workers=2", "parallel.device=cuda", "train.precision=bf16", "train.recompute=none"]
QWEN3_8B = {
    "model_type": "qwen3",
    "vocab_size": 151936,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40960,
    "tie_word_embeddings": False,
    "dtype": "bfloat16",
}


@pytest.fixture
def job(tiny, tmp_path):
    rows = [{"input_ids": [5 + row] * length} for row, length in enumerate((2 * BLOCK_TOKENS + 3, 6))]
    return grpo_job(tmp_path, tiny("llama"), rows, rewards=["length"])


def sent(planned):
    return {kind: sum(amounts.values()) for kind, amounts in planned.sent_bytes.items()}


def test_a_step_is_planned_as_groups_of_whole_replies_that_share_their_prompts(job, tiny):
    found = plan(job, ON_GPUS, device="H100")
    assert "Each step samples 2 prompts x 4 replies of up to 9 tokens, and makes 1 update\n" in format_plan(found)
    config = json.loads(Path(tiny("llama"), "config.json").read_text())
    per_token = 2 * config["num_hidden_layers"] * config["num_key_value_heads"] * config["head_dim"] * 2
    # A worker has one group. The prompt's two whole blocks are held once, and each reply has a block of its own.
    sampling = found.online.sampling
    assert (sampling.replies, sampling.memory_bytes["cache"]) == (4, POOL_GROWTH * (2 + 4) * BLOCK_TOKENS * per_token)
    assert found.generation is None and found.peak_memory_bytes >= sampling.peak_memory_bytes
    assert "reference" not in found.memory_bytes and set(found.pod.memory).isdisjoint({"rewards", "environments"})


def test_updates_the_reference_and_sampling_each_add_their_time_and_traffic(job):
    plain, twice, with_kl, served = (
        plan(job, [*ON_GPUS, *more], device="H100")
        for more in ([], ["objective.updates=2"], ["objective.beta=0.1"], ["sampling.server=http://127.0.0.1:8000"])
    )
    assert served.online.sampling is None and "parameters_to_sample" not in served.sent_bytes
    assert twice.seconds - plain.seconds == pytest.approx(served.seconds) and plain.seconds > 2 * served.seconds
    assert with_kl.seconds - plain.seconds == pytest.approx(served.seconds / 3, rel=0.2)  # a forward pass
    gathered = sent(plain)["parameters_to_sample"]
    assert gathered == pytest.approx(2 * plain.parameters / 2, rel=0.02)  # two bytes each, and the other's half
    assert sent(twice) == {kind: size * (1 if "sample" in kind else 2) for kind, size in sent(plain).items()}
    assert sent(with_kl) == sent(plain) | {"parameters": sent(plain)["parameters"] + gathered}
    assert with_kl.memory_bytes["reference"] == with_kl.memory_bytes["parameters"]


def test_with_a_server_only_an_evaluation_generates_on_the_workers(job):
    settings = [*ON_GPUS, "sampling.server=http://127.0.0.1:8000"]
    served = plan(job, settings, device="H100")
    assert served.generation is None and served.peak_memory_bytes < sum(served.memory_bytes.values())
    evaluated = format_plan(plan(job, [*settings, "data.eval_fraction=0.5"], device="H100"))
    assert "evaluation, which does not use the server, takes" in evaluated and "Sampling beside" not in evaluated


def test_an_episode_has_the_room_that_its_own_prompt_leaves(job):
    spec = spec_of(job, "data.shuffle=false")
    episodes = spec.job.derived(objective={"tools": ["mine:tool"], "max_turns": 12}, data={"max_length": 100})
    (step,) = Workload.of_examples(episodes, spec.train).first_steps
    assert [example.tokens for example in step] == [100] * 8


def test_unread_prompts_are_shared_by_their_group_and_the_pod_allows_for_the_users_code(job):
    settings = ["data.train=absent.jsonl", "data.max_length=100", "train.batch_size=200", *ON_GPUS]
    settings += ["objective.rewards=[mine:reward, number, length, {model: ./untrained}]", "objective.tools=[mine:tool]"]
    found = plan(job, [*settings, "train.micro_tokens=4000"], device="H100")
    assert found.online.reply_tokens == 8 * 9 and any("Every prompt is taken to be 28" in note for note in found.notes)
    assert found.micro_batches <= 200 * (27 + 4 * 72) / 2 / 4000 + 1.2 < 200 * 4 * 99 / 2 / 4000
    assert found.pod.memory["rewards"] == 2 * 2 * GIB
    assert found.pod.memory["environments"] == 2 * (512 + 32 * MOST_EPISODES) * MIB
    assert any("reward model ./untrained is not counted" in note for note in found.notes)


@pytest.mark.release
def test_the_qwen3_8b_example_fits_eight_h100s(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(QWEN3_8B))
    job = load_job(Path(__file__).parents[2] / "jobs/qwen3-8b-grpo.yaml", [f"model.path={tmp_path}"])
    found = plan(job, device="H100", tokens=job.data.max_length)
    print(format_plan(found))
    assert found.parameters == 8_190_735_360 and found.fits and found.online.sampling.gathers_once
    assert (found.online.sampling.replies, found.online.decoding_passes) == (64, 1024)
