import os
import signal
from functools import cache

os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
os.environ["TOKENIZERS_PARALLELISM"] = "false"
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ.pop("RAY_ADDRESS", None)  # no test may land on someone's cluster

import pytest
import torch

from tests.support.jobs import UNEQUAL, job_dict, token_rows
from tests.support.models import is_pair, save_model
from tests.support.ranks import close_pools


@pytest.fixture(scope="session", autouse=True)
def _session():
    torch.set_num_threads(1)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # started in the background, children would ignore it
    yield
    close_pools()


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """`tiny("llama")` is the folder of a small random model."""
    return cache(lambda family: save_model(tmp_path_factory.mktemp(family), family))


@pytest.fixture
def job_for(tiny, tmp_path):
    """`job_for("llama")` trains it on tokenised rows of the given shapes, or on the given rows."""

    def job_for(family, shapes=UNEQUAL, rows=None):
        return job_dict(tmp_path, tiny(family), rows or token_rows(shapes, is_pair(family)))

    return job_for
