from contextlib import ExitStack, closing

import pytest
import torch

from tests.support.models import save_model
from tests.support.vllm_server import LoopbackVllm


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """A model in bf16, so that the server and the workers start from the same values."""
    return save_model(tmp_path_factory.mktemp("served"), "llama", torch.bfloat16)


@pytest.fixture
def serve():
    with ExitStack() as servers:
        yield lambda *arguments, **options: servers.enter_context(closing(LoopbackVllm(*arguments, **options)))


@pytest.fixture
def server(serve, model):
    return serve(model)
