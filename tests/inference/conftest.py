import pytest

from tests.support.jobs import job_dict, train_on

PAIRS = {"sky?": "blue", "grass?": "green, or red at night", "the sea\nat night?": "=red", "who asks?": "the user"}


@pytest.fixture(scope="session")
def fitted(tiny, tmp_path_factory):
    """A finished run that knows `PAIRS`, and was trained with a template and a system prompt."""
    job = job_dict(tmp_path_factory.mktemp("fitted"), tiny("llama"), [{"q": q, "a": a} for q, a in PAIRS.items()])
    job["data"] |= {"prompt": "Q: {q}", "completion": "{a}", "system": "be brief", "max_length": 80}
    return train_on(
        1, job, "train.steps=70", "train.learning_rate=1e-2", "eval={max_new_tokens: 16, batch_size: 2}"
    ).folder
