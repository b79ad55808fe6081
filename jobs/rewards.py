"""The rewards and the tool of the example jobs."""

import json


def right_fields(completions: list[str], event: list[str], **kwargs: object) -> list[float]:
    """Returns the share of each event's fields that the reply has right."""
    rewards = []
    for completion, expected in zip(completions, map(json.loads, event), strict=True):
        try:
            given = dict(json.loads(completion))
        except (ValueError, TypeError):
            given = {}
        rewards.append(sum(given.get(name) == value for name, value in expected.items()) / len(expected | given))
    return rewards


def multiply(a: int, b: int) -> int:
    """Multiplies two numbers.

    Args:
        a: The first number.
        b: The second number.
    """
    return int(a) * int(b)
