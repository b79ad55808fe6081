import pytest

from tests.support.jobs import job_dict, train_on, write_rows

PAIRS = {"sky?": "blue", "grass?": "green, or red at night", "the sea\nat night?": "=red", "who asks?": "the user"}


@pytest.fixture(scope="session")
def fitted(tiny, tmp_path_factory):
    """A finished run that knows `PAIRS`, and was trained with a template and a system prompt.

    It answers the last question differently if that follows the first.
    """
    folder = tmp_path_factory.mktemp("fitted")
    job = job_dict(folder, tiny("llama"), [{"q": q, "a": a} for q, a in PAIRS.items()])
    job["data"] |= {"prompt": "Q: {q}", "completion": "{a}", "system": "be brief", "max_length": 80}
    texts = ["Q: sky?", "blue", "Q: who asks?", "you again"]
    chat = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]
    chats = {"path": write_rows(folder / "chat.jsonl", [{"messages": chat}]), "messages": "messages"}
    job["data"]["train"] = [job["data"]["train"], chats]
    return train_on(
        1, job, "train.steps=70", "train.learning_rate=1e-2", "eval={max_new_tokens: 16, batch_size: 2}"
    ).folder
