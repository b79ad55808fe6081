"""GRPO's updates against the reference and against TRL, given the same samples."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from raytrain_app import load_job
from raytrain_app.objectives.base import objective_for
from tests.support import reference
from tests.support.images import VISION_LANGUAGE, image_rows, load_vision_language, served_inputs
from tests.support.jobs import LORA, reference_for, step_on
from tests.support.methods import QLORA, dequantized
from tests.support.online import PROMPTS, RATE, assert_updates_equal, grpo_job, online_step, reference_updates

LOSSES = ["dapo", "gspo", "cispo", "grpo", "dr_grpo"]
TWICE = {"beta": 0.3, "updates": 2}


def sampled_step(workers, job, *overrides):
    return step_on(workers, job, *overrides, task=online_step)[0]


def trl_updates(job, step, loss, tmp_path):
    """The loss and the gradient's norm of each update that TRL makes on the same replies."""
    from datasets import Dataset
    from transformers import AutoTokenizer
    from trl import GRPOConfig, GRPOTrainer

    from tests.support.rewards import by_tokens

    turns = [episode[0] for group in step.groups for episode in group]
    rollouts = {"prompt_ids": [prompt for prompt, _ in turns], "completion_ids": [reply for _, reply in turns]}
    settings = GRPOConfig(
        str(tmp_path / "trl"),
        loss_type="grpo" if loss == "gspo" else loss,
        importance_sampling_level="sequence" if loss == "gspo" else "token",
        epsilon_high=1.2 if loss == "cispo" else 0.2,
        beta=0.3,
        num_iterations=2,
        max_steps=2,
        num_generations=4,
        per_device_train_batch_size=len(turns),
        max_completion_length=9,
        learning_rate=RATE,
        lr_scheduler_type="constant",
        shuffle_dataset=False,
        logging_steps=1,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    trainer = GRPOTrainer(
        reference.load(job["model"]["path"]),
        by_tokens,
        settings,
        Dataset.from_list(PROMPTS),
        processing_class=AutoTokenizer.from_pretrained(job["model"]["path"]),
        rollout_func=lambda prompts, trainer: rollouts | {"logprobs": None},
    )
    trainer.train()
    return trainer.state.log_history[:2]


@pytest.mark.cases(fast=1, ci=5)
@pytest.mark.parametrize("loss", LOSSES)
def test_two_updates_with_a_kl_term_equal_the_reference_and_trl(tiny, tmp_path, loss):
    job = grpo_job(tmp_path, tiny("llama"), loss=loss, **TWICE)
    step = sampled_step(3, job, "train.micro_tokens=40")
    assert len({len(sampled) for group in step.groups for ((_, sampled),) in group}) > 3
    expected, clipped = reference_updates(reference_for(job, step), step, loss, **TWICE)
    assert clipped > 0.02
    assert_updates_equal(step, expected)

    of_trl = trl_updates(job, step, loss, tmp_path)
    for ours, theirs in zip(step.updates, of_trl, strict=True):
        assert ours.loss == pytest.approx(theirs["loss"], abs=1e-4)
        assert ours.grad_norm == pytest.approx(theirs["grad_norm"], rel=1e-3)
    for name in ("kl", "cispo_clip_ratio" if loss == "cispo" else "clip_ratio/region_mean"):
        assert step.metrics[name] == pytest.approx(np.mean([line[name] for line in of_trl]), abs=1e-4), name
    for name in ("reward", "reward_std", "frac_reward_zero_std", "rewards/by_tokens/std", "completions/mean_length"):
        assert step.metrics[name] == pytest.approx(of_trl[0][name], abs=1e-5), name


@pytest.mark.cases(fast=1, ci=4)
@pytest.mark.parametrize(
    ("family", "workers", "overrides", "objective", "sampling"),
    [
        ("llama", 4, ["parallel.context=2"], {"loss": "gspo", **TWICE}, {}),
        ("gemma2", 1, [], {"scale_rewards": "batch", "updates": 2}, {"temperature": 0.7, "top_k": 40}),
        ("llama", 3, [LORA], {"scale_rewards": "none", **TWICE}, {"temperature": 1.3}),
        ("qwen3-moe", 2, ["parallel.experts=2"], {"beta": 0.3}, {}),
        ("qwen3-next", 3, [], {"loss": "grpo"}, {}),
        ("t5", 3, [], TWICE, {}),
        ("llama", 4, ["parallel.shard=2", "parallel.reshard=step", "train.micro_tokens=30"], TWICE, {}),
        ("bloom", 2, [], {"beta": 0.3}, {"temperature": 0.8}),
    ],
)
def test_other_models_and_layouts_equal_the_reference(tiny, tmp_path, family, workers, overrides, objective, sampling):
    job = grpo_job(tmp_path, tiny(family), **objective)
    job["sampling"] |= sampling
    step = sampled_step(workers, job, *overrides)
    expected, clipped = reference_updates(reference_for(job, step), step, **objective, sampling=sampling)
    assert_updates_equal(step, expected)
    if objective.get("loss") != "gspo":
        assert step.metrics["clip_ratio/region_mean"] == pytest.approx(clipped, abs=1e-9)


@pytest.mark.slow
def test_qlora_equals_the_reference_on_the_dequantised_base(tiny, tmp_path):
    job = grpo_job(tmp_path, tiny("llama"), **TWICE)
    step = sampled_step(2, job, LORA, QLORA)
    model = reference.with_lora(dequantized(job["model"]["path"]), 3, 5, step.adapter)
    assert_updates_equal(step, reference_updates(model, step, **TWICE)[0])


@pytest.mark.cases(fast=0, ci=1)
@pytest.mark.parametrize("family", VISION_LANGUAGE)
def test_prompts_with_images_equal_the_reference(tiny_with_eyes, tmp_path, family):
    files = [row["image"] for row in image_rows(tmp_path, 2)]
    parts = [[{"type": "image", "image": file}, {"type": "text", "text": "what colour"}] for file in files]
    chats = [[{"role": "user", "content": content}] for content in (*parts, [{"type": "text", "text": "the sky"}])]
    rows = [{"prompt": chat, "level": 1} for chat in chats]
    job = grpo_job(tmp_path, tiny_with_eyes(family), rows, beta=0.3)
    step = sampled_step(2, job, "model.vision=train")
    model, processor = load_vision_language(job["model"]["path"])
    image_token = model.config.image_token_id
    served = [served_inputs(processor, chat, tmp_path, as_prompt=True) for chat in chats]
    inputs_of = {id(turn[0]): inputs for group, inputs in zip(step.groups, served, strict=True) for (turn,) in group}

    def logits_of(model, prompt, sampled):
        inputs = inputs_of[id(prompt)]
        assert inputs.input_ids[0].tolist() == prompt
        longer = {name: F.pad(value, (0, len(sampled))) for name, value in inputs.items() if name.endswith("type_ids")}
        longer |= {"input_ids": torch.tensor([prompt + sampled]), "attention_mask": None}
        logits = model(**{**inputs, **longer}, use_cache=False).logits[0, len(prompt) - 1 : -1]
        return logits.index_fill(1, torch.tensor(image_token), -torch.inf)  # which a reply may not hold

    assert_updates_equal(step, reference_updates(model, step, beta=0.3, logits_of=logits_of)[0])


def test_a_prompt_is_run_once_and_a_group_without_an_advantage_not_at_all(tiny, tmp_path):
    job = grpo_job(tmp_path, tiny("llama"))
    step = sampled_step(1, job)
    assert_updates_equal(step, reference_updates(reference_for(job, step), step)[0])
    first, _, last = step.groups
    assert step.rewards[1] == [0] * 4
    turns = [turn for (turn,) in (*first, *last)]
    prefixes = {tuple((prompt + sampled)[:end]) for prompt, sampled in turns for end in range(1, len(prompt + sampled))}
    assert step.tokens_run == len(prefixes)


def test_a_reply_that_no_reward_applies_to_has_no_advantage():
    job = load_job({"model": {"path": "x"}, "data": {"train": "x"}, "objective": "grpo"})
    rewards = np.array([[1, np.nan, 0], [0.1, 0.1, 0.1], [np.nan, 5, np.nan], [np.nan] * 3])
    half = 0.5 / (0.5**0.5 + 1e-4)
    assert objective_for(job).advantages(rewards).tolist() == [pytest.approx([half, 0, -half]), *[[0, 0, 0]] * 3]
