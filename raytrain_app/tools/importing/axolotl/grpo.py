"""Translates the `trl` section of an Axolotl config with `rl: grpo`."""

import math
import re

from raytrain_app.config.schema.online import DEFAULT_NEW_TOKENS
from raytrain_app.tools.importing.common import SPEED
from raytrain_app.tools.importing.objectives import AXOLOTL_BETAS
from raytrain_app.tools.importing.translation import DIFFERENT, NOT_NEEDED, UNSUPPORTED, KeyOutcome, Translation

SAME_VALUE = {
    "trl.num_generations": "objective.group_size",
    "trl.num_iterations": "objective.updates",
    "trl.max_completion_length": "sampling.max_new_tokens",
    "trl.temperature": "sampling.temperature",
}
_GROUP_SIZE = 8  # TRL's defaults, and raytrain's
_EPSILON = 0.2
_LOSSES = ("dapo", "grpo", "dr_grpo", "cispo")
_SCALES = {True: "group", False: "none", "group": "group", "batch": "batch", "none": "none"}
_FUNCTION = re.compile(r"(\w+(?:\.\w+)*)\.(\w+)")
_COUNTED_IN_STEPS = ("train.steps", "train.warmup", "train.decay", "eval.every", "checkpoint.every")
_RENORMALISED = "the loss uses the probabilities of the narrowed distribution, and there those of the whole"

# These values change nothing. Each table below holds regular expressions, separated by spaces.
_NEUTRAL = {
    "trl.top_p": (1,),
    "trl.top_k": (0, -1),
    "trl.repetition_penalty": (1,),
    "trl.reroll_start_fraction": (1,),
    "trl.multi_objective_aggregation": ("sum_then_normalize",),
}
_OFF_BY_DEFAULT = (
    r"trl\.(use_vllm|min_p|mask_truncated_completions|sync_ref_model|entropy_coef|use_adaptive_entropy) "
    r"trl\.(async_prefetch|replay_buffer_size|rollout_func|vllm_guided_decoding_regex)"
)
_UNSUPPORTED = {
    r"trl\.(min_p|repetition_penalty|vllm_guided_decoding_regex)": "only temperature, top_p and top_k shape a sample",
    r"trl\.mask_truncated_completions": "a reply that was cut at its limit is trained on like any other",
    r"trl\.sync_ref_model": "the reference stays the model that the run began with",
    r"trl\.(entropy_coef|use_adaptive_entropy|off_policy_mask_threshold)": "the loss has no such term",
    r"trl\.(replay_buffer_size|reroll_start_fraction)": "each step trains on its own groups, and none is replaced",
    r"trl\.multi_objective_aggregation": "the weighted rewards are summed before they are normalised",
    r"trl\.rollout_func": "raytrain samples the replies; for several turns, set objective.tools or environment",
    r"reward_processing_classes trl\.reward_processing_classes": "a reward model has its own run's tokenizer",
}
_DIFFERENT = {
    r"trl\.use_vllm": "the workers sample; to sample on a vLLM server, start one and set sampling.server",
    r"trl\.async_prefetch": "each step samples from the current weights, and there from earlier ones",
}
_NOT_NEEDED = {
    r"vllm trl\.vllm_\w+": "the workers sample, from the weights that they train",
    r"trl\.(use_liger_loss|use_data_producer|prefetch_depth|streaming_\w+|reward_num_workers)": SPEED,
    r"trl\.skip_zero_advantage_batches": "a reply without an advantage is never run, which does not change the result",
    r"trl\.(log_\w+|num_completions_to_print)": "every step's samples are kept in the run's rollouts folder",
    r"trl\.(ref_model_\w+|entropy_(target|coef_\w+)|replay_recompute_logps|reroll_max_groups)": (
        "it only tunes what another key turns on"
    ),
    r"trl\.(generation|chat_template)_kwargs": "Axolotl does not pass it on to the trainer",
    r"trl\.(beta|use_bias_correction_kl) (rl|dpo)_beta orpo_alpha": "it has no effect there, with these keys",
}


def translate_grpo(translation: Translation) -> None:
    """Carries GRPO's keys over. Call it after the batch, the schedule and the data, whose settings it changes."""
    translation.expand("trl")
    for key, values in _NEUTRAL.items():
        if translation.get(key) in values:
            translation.mark_not_needed(key, "this value changes nothing")
    if not translation.is_given("trl.max_completion_length"):
        translation.assume({"trl.max_completion_length": DEFAULT_NEW_TOKENS})
        translation.mark_different("trl.max_completion_length", f"a reply has at most {DEFAULT_NEW_TOKENS} tokens")
    translation.carry_all(SAME_VALUE)
    for key in translation.matching(r"trl\.top_[pk]"):
        translation.carry(key, key.replace("trl.", "sampling."))
        translation.mark_different(key, _RENORMALISED)
    translation.carry_choice("trl.scale_rewards", "objective.scale_rewards", _SCALES, "each group is scaled by itself")
    _translate_rewards(translation)
    _translate_loss(translation)
    _translate_clipping(translation)
    _translate_beta(translation)
    _count_prompts(translation)
    _count_steps(translation)
    _keep_long_prompts(translation)
    if translation.number("lora_dropout"):
        translation.mark_different("lora_dropout", "dropout is off, so that a reply is trained as it was sampled")
    translation.mark_off(_OFF_BY_DEFAULT)
    translation.mark_matching(UNSUPPORTED, _UNSUPPORTED)
    translation.mark_matching(DIFFERENT, _DIFFERENT)
    translation.mark_matching(NOT_NEEDED, _NOT_NEEDED)


def _translate_rewards(translation: Translation) -> None:
    names = translation.get("trl.reward_funcs")
    if not names or not isinstance(names, list):
        translation.refuse("trl.reward_funcs", "GRPO needs a list of reward functions")
    weights = translation.get("trl.reward_weights") or [1] * len(names)
    if not isinstance(weights, list) or len(weights) != len(names):
        translation.refuse("trl.reward_weights", "it needs one weight for each of trl.reward_funcs")
    rewards: list[object] = []
    for name, weight in zip(names, weights, strict=True):
        parts = _FUNCTION.fullmatch(str(name))
        if parts:
            function = f"{parts[1]}:{parts[2]}"
            rewards.append(function if weight == 1 else {"function": function, "weight": weight})
    translation.carry("trl.reward_funcs", "objective.rewards", rewards)
    translation.mark_carried("trl.reward_weights", "objective.rewards")
    if len(rewards) < len(names):
        translation.mark_unsupported(
            "trl.reward_funcs",
            "its reward models are left out; name a run with objective: reward as {model: RUN}, or call the model "
            "from a function",
        )


def _translate_loss(translation: Translation) -> None:
    key = "trl.loss_type"
    loss = translation.get(key, "dapo")
    if loss == "bnpo":
        translation.mark_different(key, "the loss is dapo: a mean over the step's tokens, and there a micro-batch's")
    elif loss in _LOSSES:
        translation.carry(key, "objective.loss")
    else:
        translation.refuse(key, f"raytrain has no such loss; it has {', '.join(_LOSSES)} and gspo")
    level = "trl.importance_sampling_level"
    if translation.get(level, "token") == "token":
        translation.mark_not_needed(level, "each token has its own ratio by default")
    elif translation.get(level) == "sequence" and loss == "grpo":
        translation.settings["objective.loss"] = "gspo"
        translation.mark_carried(level, "objective.loss", "gspo is TRL's grpo loss with a ratio for each reply")
    elif translation.get(level) == "sequence" and translation.count("trl.num_iterations") == 1:
        translation.mark_not_needed(level, "with one update on each step's replies, both levels have the same gradient")
    else:
        translation.mark_unsupported(level, "each token has its own ratio, in every loss but gspo")


def _translate_clipping(translation: Translation) -> None:
    low = translation.get("trl.epsilon", _EPSILON)
    high = translation.get("trl.epsilon_high", low)
    note = ""
    if translation.get("trl.loss_type") == "cispo":
        key = "trl.epsilon_high"
        translation.assume({key: high})
        if translation.number(key) < 1:
            translation.mark_unsupported(key, "it caps CISPO's ratio below 1; the cap here is 1 + objective.clip[1]")
            translation.mark_not_needed("trl.epsilon", "CISPO has no lower limit")
            return
        high = round(translation.number(key) - 1, 12)
        note = "CISPO's cap is 1 + clip[1]"
    for key in ("trl.epsilon", "trl.epsilon_high"):
        translation.carry(key, "objective.clip", [low, high], note)


def _translate_beta(translation: Translation) -> None:
    key = next((key for key in AXOLOTL_BETAS if translation.is_given(key)), "trl.beta")
    translation.carry(key, "objective.beta")
    correction = "trl.use_bias_correction_kl"
    if not translation.number(key):
        return
    if translation.is_on(correction):
        translation.mark_not_needed(correction, "the KL term is always multiplied by the ratio")
    else:
        translation.assume({correction: False})
        translation.mark_different(correction, "the KL term is multiplied by the ratio, for an unbiased gradient")


def _count_prompts(translation: Translation) -> None:
    """Turns the batch size, which counts replies there, into a number of prompts."""
    replies = translation.settings["train.batch_size"]
    group_size = translation.count("trl.num_generations", _GROUP_SIZE)
    prompts = math.ceil(replies / group_size)
    translation.settings["train.batch_size"] = prompts
    translation.notes.append(f"In groups of {group_size} replies, that is a train.batch_size of {prompts}.")
    if replies % group_size:
        translation.assume({"trl.num_generations": group_size})
        how = f"a step has whole groups, and so {prompts * group_size} replies in place of {replies}"
        translation.mark_different("trl.num_generations", how)
    key = "trl.generation_batch_size"
    if translation.number(key) == replies:
        translation.mark_carried(key, "train.batch_size")
    else:
        translation.mark_different(key, "each step samples just the replies that it trains on")


def _count_steps(translation: Translation) -> None:
    """Turns numbers of steps, of which each update is one there, into steps that each have all their updates."""
    updates = translation.count("trl.num_iterations")
    if updates == 1:
        return
    translation.mark_carried("trl.num_iterations", "objective.updates", "a step's updates share one learning rate")
    for key, outcome in list(translation.outcomes.items()):
        target = outcome.target or ""
        steps = translation.settings.get(target)
        if target not in _COUNTED_IN_STEPS or not translation.number(key) >= 1 or not _is_a_count(steps):
            continue
        translation.mark_carried(key, target, f"it is divided by {updates}, since there each update is a step")
        if float(str(steps)) % updates:
            translation.mark_different(key, f"it is rounded up to whole steps of {updates} updates")
    for target in _COUNTED_IN_STEPS:
        steps = translation.settings.get(target)
        if _is_a_count(steps):
            translation.settings[target] = math.ceil(float(str(steps)) / updates)


def _is_a_count(value: object) -> bool:
    """Tells a number of steps, which may be in quotes, from a fraction of the run or a word."""
    return bool(re.fullmatch(r"[1-9]\d{0,14}(\.0)?", str(value)))


def _keep_long_prompts(translation: Translation) -> None:
    for key, target in (("sequence_len", "data.max_length"), ("excess_length_strategy", "data.overlong")):
        translation.settings.pop(target, None)
        translation.outcomes[key] = KeyOutcome(NOT_NEEDED, "under GRPO, Axolotl neither drops nor cuts a prompt")
