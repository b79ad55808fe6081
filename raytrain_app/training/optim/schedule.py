"""The learning rate, as a pure function of the step."""

import math

from raytrain_app.config.resolved import ResolvedTrain
from raytrain_app.config.schema.fields import steps_in
from raytrain_app.config.schema.train import TrainSection
from raytrain_app.errors import counted


def learning_rate(train: ResolvedTrain, step: int) -> float:
    """Returns the rate of a step, counted from 1.

    Warm-up ends at the peak, and the decay would reach the minimum a step after the last.
    """
    peak = train.learning_rate
    steps = train.steps
    warmup = steps_in(train.warmup, steps)
    if step <= warmup:
        return peak * step / warmup
    decay_starts = max(warmup, steps - steps_in(train.decay, steps)) if train.schedule == "wsd" else warmup
    if step <= decay_starts or train.schedule == "constant":
        return peak
    done = (step - 1 - decay_starts) / (steps - decay_starts)
    left = (1 + math.cos(math.pi * done)) / 2 if train.schedule == "cosine" else 1 - done
    return train.min_learning_rate + (peak - train.min_learning_rate) * left


def warmup_note(train: TrainSection, steps: int) -> str | None:
    """Returns a note if a run of `steps` steps ends before its warm-up does."""
    warmup = steps_in(train.warmup, steps)
    if warmup <= steps:
        return None
    return (
        f"train.warmup: {warmup:,.10g} steps is longer than the run's {counted(steps, 'step')}, so the learning rate "
        f"reaches only {100 * steps / warmup:.3g}% of its peak. For a fraction of the run, give a number below 1."
    )
