"""No sequence of commands, failures and edits loses a user's file or a run. benchmarks/sequences.py runs many more."""

import pytest

from tests.support.ranks import on_a_new_process
from tests.support.sequences import run_sequences


@pytest.mark.slow
def test_random_sequences_lose_nothing(tmp_path):
    outcomes = on_a_new_process(run_sequences, tmp_path, range(12), 4)
    assert all(outcomes[kind] for kind in ("done", "refused", "killed", "failed"))
