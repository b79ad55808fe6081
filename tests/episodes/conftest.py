from functools import cache

import pytest

from tests.support.agents import save_agent_model


@pytest.fixture(scope="session")
def agent_model(tmp_path_factory):
    return cache(lambda template: save_agent_model(tmp_path_factory.mktemp(template), template))
