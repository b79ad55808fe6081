"""Translates the learning rate's schedule, and the intervals of evaluations and checkpoints."""

from raytrain_app.tools.importing.translation import Translation

_SCHEDULES = {
    "cosine": "cosine",
    "cosine_with_min_lr": "cosine",
    "linear": "linear",
    "constant": "constant",
    "constant_with_warmup": "constant",
    "warmup_stable_decay": "wsd",
}
_WHOLE_RUN = 0.999999999  # as a fraction, which is rounded up to whole steps; train.warmup: 1 is one step


def translate_schedule(translation: Translation, key: str) -> None:
    """Translates the `transformers` schedule that `key` names, and its arguments."""
    schedule = translation.get(key)
    translation.carry_choice(key, "train.schedule", _SCHEDULES, "the schedule is cosine")
    translation.expand("lr_scheduler_kwargs")
    if schedule == "cosine_with_min_lr":
        translation.carry("lr_scheduler_kwargs.min_lr", "train.min_learning_rate")
        carry_minimum_ratio(translation, "lr_scheduler_kwargs.min_lr_rate")
    elif schedule == "warmup_stable_decay":
        translation.carry("lr_scheduler_kwargs.num_decay_steps", "train.decay")
        carry_minimum_ratio(translation, "lr_scheduler_kwargs.min_lr_ratio")
        translation.assume({"lr_scheduler_kwargs.decay_type": "cosine"})
        if translation.get("lr_scheduler_kwargs.decay_type") == "linear":
            translation.mark_carried("lr_scheduler_kwargs.decay_type", "train.schedule")
        else:
            translation.mark_different("lr_scheduler_kwargs.decay_type", "the decay is linear")
        if "train.decay" not in translation.settings:
            translation.mark_different(key, "the last tenth of the run decays; for another length, set train.decay")


def carry_minimum_ratio(translation: Translation, key: str) -> None:
    """Carries over a minimum learning rate that is given as a fraction of the peak."""
    learning_rate = translation.number("learning_rate")
    if learning_rate and (translation.number(key) or translation.is_zero(key)):
        minimum = float(f"{translation.number(key) * learning_rate:.12g}")  # without the product's rounding error
        translation.carry(key, "train.min_learning_rate", minimum)


def carry_warmup(translation: Translation, key: str, schedule_key: str) -> None:
    """Carries over `warmup_steps` or `warmup_ratio`, whichever `key` says that the other trainer goes by."""
    for other in {"warmup_steps", "warmup_ratio"} - {key}:
        translation.mark_not_needed(other, f"{key} decides")
    if translation.get(schedule_key) == "constant":
        translation.settings["train.warmup"] = 0
        translation.mark_not_needed(key, "the constant schedule has no warm-up there, so train.warmup is 0")
    elif key == "warmup_ratio" and translation.number(key) >= 1:
        translation.carry(key, "train.warmup", _WHOLE_RUN, "the whole run")
        if translation.number(key) > 1:
            translation.mark_different(key, "the warm-up takes the whole run, and no longer")
    else:
        translation.carry(key, "train.warmup")


def translate_interval(translation: Translation, kind: str, target: str) -> None:
    """Translates `<kind>_strategy` and `<kind>_steps`, of which the strategy decides."""
    strategy_key = f"{kind}_strategy"
    steps_key = f"{kind}_steps"
    strategy = translation.get(strategy_key)
    if strategy == "steps" and translation.get(steps_key) is not None:
        translation.carry(steps_key, target)
        translation.mark_carried(strategy_key, target)
        return
    translation.mark_not_needed(steps_key, f"it has no effect unless {strategy_key} is steps")
    if strategy == "epoch":
        translation.carry(strategy_key, target, "epoch")
    elif strategy in ("no", False):  # YAML reads an unquoted `no` as false
        translation.mark_not_needed(strategy_key, f"{target} is null by default")
    else:
        translation.mark_different(strategy_key, f"it gives no interval; set {target}")
