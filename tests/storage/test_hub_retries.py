"""Waiting for a busy hub."""

from types import SimpleNamespace

import pytest

from raytrain_app import RunError
from raytrain_app.storage.hub_retries import retrying


@pytest.fixture
def pauses(monkeypatch):
    seconds = []
    monkeypatch.setattr("time.sleep", seconds.append)
    return seconds


def answering(status, headers):
    def request():
        cause = OSError("refused")
        cause.response = SimpleNamespace(status_code=status, headers=headers)
        raise ValueError("wrapped") from cause

    return request


@pytest.mark.parametrize(
    ("headers", "expected"),
    [({}, [1, 2, 4, 8, 16]), ({"Retry-After": "5"}, [5, 5, 5, 8, 16]), ({"Retry-After": "999"}, [300] * 5)],
)
def test_pauses_double_and_follow_retry_after_up_to_a_limit(pauses, headers, expected):
    with pytest.raises(RunError, match=r"keeps answering 429 for org/set.*HF_TOKEN"):
        retrying("org/set", answering(429, headers))
    assert pauses == expected


def test_another_failure_is_raised_at_once(pauses):
    with pytest.raises(ValueError, match="wrapped"):
        retrying("org/set", answering(404, {}))
    assert pauses == []
