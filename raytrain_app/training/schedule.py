"""The learning rate, as a pure function of the step."""

import math

from raytrain_app.job.schema import TrainSection


def learning_rate(train: TrainSection, step: int) -> float:
    """Steps count from 1. Warm-up ends at the peak, and no step has a rate of zero."""
    peak, steps = float(train.learning_rate), train.steps or 1
    warmup = int(train.warmup) if train.warmup >= 1 else math.ceil(round(train.warmup * steps, 6))
    if step <= warmup:
        return peak * step / warmup
    done = (step - 1 - warmup) / (steps - warmup)
    return peak * {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[train.schedule]
