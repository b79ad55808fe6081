"""Formats sizes, durations, metrics and long texts for display."""

import math
from datetime import timedelta

_LONGEST_TEXT = 2000  # characters
_GAP = " […] "


def size(count: float) -> str:
    """Formats a number of bytes, as in `1.5 GiB`."""
    for unit, scale in (("TiB", 1 << 40), ("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if count >= scale:
            decimals = 1 if count < 100 * scale else 0
            return f"{count / scale:.{decimals}f} {unit}"
    return f"{count:.0f} B"


def duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


def cut(text: object) -> str:
    """Cuts out the middle of a long text, since a prompt matters most at its ends."""
    text = str(text)
    half = _LONGEST_TEXT // 2
    return text if len(text) <= _LONGEST_TEXT + len(_GAP) else text[:half] + _GAP + text[-half:]


def figure(value: float | None) -> str:
    """Formats a metric. JSON has null for a value that is not finite."""
    if value is None:
        return "not finite"
    return f"{value:,.0f}" if abs(value) >= 1e4 else f"{value:.4g}"


def metric_figure(name: str, value: float | None) -> str:
    """Formats a metric by its name. A mean reward is null or NaN if that reward applied to no reply."""
    is_mean_reward = name.endswith(("reward", "/mean"))
    is_missing = value is None or math.isnan(value)
    return "none" if is_mean_reward and is_missing else figure(value)
