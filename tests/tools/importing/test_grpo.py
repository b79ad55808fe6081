"""Axolotl's `rl: grpo`. The expected values follow the source of Axolotl 0.19.0 and of the TRL 1.9.0 that it pins."""

from operator import attrgetter

import pytest

from raytrain_app import JobError
from raytrain_app.config.schema.rewards import reward_entries
from raytrain_app.tools.importing.translation import CARRIED, DIFFERENT, NOT_NEEDED, UNSUPPORTED
from tests.support.importing import imported
from tests.support.jobs import spec_of, write_rows

GRPO = {"base_model": "a/b", "rl": "grpo", "datasets": [{"path": "rows.jsonl"}], "micro_batch_size": 8}
TRL = {"reward_funcs": ["my.rewards.right"], "max_completion_length": 64}


def with_trl(folder, trl, **config):
    return imported(folder, GRPO | config | {"trl": TRL | trl})


def test_a_config_becomes_a_job_whose_batch_counts_prompts_and_whose_steps_hold_their_updates(tmp_path):
    trl = {"reward_funcs": ["my.rewards.right", "my.brief"], "reward_weights": [1.0, 0.2], "num_generations": 4}
    trl |= {"num_iterations": 2, "epsilon_high": 0.28, "scale_rewards": False, "temperature": 0.7, "beta": 0.04}
    trl |= {"use_bias_correction_kl": True, "loss_type": "dr_grpo", "log_completions": True, "use_vllm": False}
    config = {"gradient_accumulation_steps": 3, "max_steps": 100, "warmup_steps": 10, "save_steps": 25}
    job, headings = with_trl(tmp_path, trl, **config, sequence_len=300, vllm={"port": 8000})
    rewards = [(entry.function, entry.weight) for entry in reward_entries(job.online.rewards)]
    assert rewards == [("my.rewards:right", 1), ("my:brief", 0.2)]
    expected = {"group_size": 4, "updates": 2, "clip": [0.2, 0.28], "scale_rewards": "none", "beta": 0.04}
    assert job.online.model_dump(include={*expected, "loss"}) == expected | {"loss": "dr_grpo"}
    assert (job.train.batch_size, job.train.steps, job.train.warmup, job.checkpoint.every) == (6, 50, 5, 13)
    assert (job.sampling.temperature, job.sampling.max_new_tokens, job.data.max_length) == (0.7, 64, "auto")
    listed = {key for key, heading in headings.items() if heading in (DIFFERENT, UNSUPPORTED)}
    assert listed == {"save_steps", "datasets[0].type"} and headings["sequence_len"] == NOT_NEEDED


@pytest.mark.parametrize(
    ("trl", "setting", "value", "heading"),
    [
        ({"importance_sampling_level": "sequence", "loss_type": "grpo"}, "online.loss", "gspo", CARRIED),
        ({"importance_sampling_level": "sequence"}, "online.loss", "dapo", NOT_NEEDED),
        ({"importance_sampling_level": "sequence", "num_iterations": 2}, "online.loss", "dapo", UNSUPPORTED),
        ({"loss_type": "bnpo"}, "online.loss", "dapo", DIFFERENT),
        ({"epsilon": 0.1}, "online.clip", [0.1, 0.1], CARRIED),
        ({"epsilon_high": 5.0, "loss_type": "cispo"}, "online.clip", [0.2, 4.0], CARRIED),
        ({"epsilon_high": None, "loss_type": "cispo"}, "online.clip", [0.2, 0.2], UNSUPPORTED),
        ({"use_bias_correction_kl": None, "beta": 0.1}, "online.beta", 0.1, DIFFERENT),
        ({"num_generations": 3}, "train.batch_size", 3, DIFFERENT),
        ({"generation_batch_size": 8}, "train.batch_size", 1, CARRIED),
        ({"generation_batch_size": 32}, "train.batch_size", 1, DIFFERENT),
        ({"max_completion_length": None}, "sampling.max_new_tokens", 512, DIFFERENT),
        ({"top_p": 0.9}, "sampling.top_p", 0.9, DIFFERENT),
        ({"top_k": 0}, "sampling.top_k", None, NOT_NEEDED),
        ({"use_vllm": True, "vllm_server_port": 9000}, "sampling.server", None, DIFFERENT),
        ({"chat_template_kwargs": {"enable_thinking": False}}, "data.chat_template_args", {}, NOT_NEEDED),
        ({"reward_funcs": ["owner/reward-model", "my.right"]}, "online.rewards", ["my:right"], UNSUPPORTED),
        ({"mask_truncated_completions": True}, "online.kind", "grpo", UNSUPPORTED),
        ({"mask_truncated_completions": False}, "online.kind", "grpo", NOT_NEEDED),
        ({"repetition_penalty": 1.1}, "online.kind", "grpo", UNSUPPORTED),
        ({"multi_objective_aggregation": "normalize_then_sum"}, "online.kind", "grpo", UNSUPPORTED),
        ({"epsilon": "wide"}, "online.clip", [0.2, 0.2], UNSUPPORTED),
        ({"num_generations": 1}, "online.group_size", 8, UNSUPPORTED),
    ],
)
def test_the_first_key_gives_this_setting_under_this_heading(tmp_path, trl, setting, value, heading):
    job, headings = with_trl(tmp_path, trl)
    assert (attrgetter(setting)(job), headings[f"trl.{next(iter(trl))}"]) == (value, heading)
    assert (UNSUPPORTED in headings.values()) == (heading == UNSUPPORTED)


@pytest.mark.parametrize("trl", [{"loss_type": "sapo"}, {"reward_funcs": None}, {"reward_weights": [1, 2]}])
def test_a_config_that_no_job_comes_close_to_is_refused(tmp_path, trl):
    with pytest.raises(JobError, match=f"makes no job. trl.{next(iter(trl))}: "):
        with_trl(tmp_path, trl)


def test_a_transform_of_the_rows_is_not_passed_over(tmp_path):
    _, headings = with_trl(tmp_path, {}, datasets=[{"path": "rows.jsonl", "type": "my.transform"}])
    assert headings["datasets[0].type"] == UNSUPPORTED


def test_the_job_reads_the_prompt_column_alone_and_its_reward_gets_the_others(tiny, tmp_path):
    other = [{"role": "user", "content": "grass?"}]
    row = {"prompt": [{"role": "user", "content": "sky?"}], "level": 1, "system": "Be brief.", "messages": other}
    datasets = [{"path": write_rows(tmp_path / "rows.jsonl", [row])}]
    trl = {"reward_funcs": ["tests.support.rewards.by_tokens"]}
    job, _ = with_trl(tmp_path, trl, base_model=tiny("llama"), datasets=datasets, output_dir=str(tmp_path / "run"))
    spec = spec_of(job)
    tokenizer = spec.source.tokenizer()
    expected = tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True, tokenize=False)
    assert tokenizer.decode(spec.train.take([0])[0].last_turn()[0]) == expected
