"""Reward functions as users write them for TRL. A reward's process imports this, so it imports nothing slow."""

import os
import time
from pathlib import Path


def by_tokens(completion_ids, level, **kwargs):
    return [each * (sum(ids) % 7) / 7 for ids, each in zip(completion_ids, level, strict=True)]


async def brief(completion_ids, log_metric, **kwargs):
    log_metric("loss", 5)
    log_metric("longest", max(map(len, completion_ids)))
    return [-len(ids) / 10 for ids in completion_ids]


def constant(completions, **kwargs):
    return [0.1] * len(completions)


def inapplicable(completions, **kwargs):
    return [None] * len(completions)


def failing(completion_ids, level, trainer_state, how, mended, **kwargs):
    """Fails in the third step, for the row of level 3, until the file `mended` exists."""
    if trainer_state.global_step == 2 and level[0] == 3 and not Path(mended).exists():
        if how == "hangs":
            time.sleep(600)
        if how == "exits":
            os._exit(3)
        return [1.0] if how == "is short" else 1 / 0
    return by_tokens(completion_ids, level)


def broken(completions, **kwargs):
    return [float(completion["content"]) for completion in completions]


def of_images(completion_ids, **kwargs):
    return by_tokens(completion_ids, [1] * len(completion_ids))
