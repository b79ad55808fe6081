"""An export under the real `transformers serve`, with no flags, asked by OpenAI's client with no system prompt."""

import json
import sys
from pathlib import Path

import pytest
from openai import OpenAI
from transformers import AutoProcessor

from raytrain_app.data.chat.messages import REASONING
from tests.support.commands import Background, free_port
from tests.support.jobs import job_dict, spec_of, train_on
from tests.support.models import save_model
from tests.support.templates import TOOLS, assistant, replies_in, result, user
from tests.tools.inference.test_chat import run as raytrain

pytestmark = pytest.mark.slow

CALLING = [user("Deep?"), assistant("", ports=["Galway", "Cork"]), result("31"), assistant("Very <fathom>")]
THOUGHTFUL = [user("Peru?"), assistant("Lima", "Andes")]


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    base = save_model(folder / "base", "llama", max_position_embeddings=2048)
    job = job_dict(folder, base, [{"messages": messages, "tools": TOOLS} for messages in (CALLING, THOUGHTFUL)])
    job["model"]["add_tokens"] = ["<fathom>"]
    job["data"] |= {"chat_template": "chatml", "system": "It's a {{ port }}."}
    job["train"] |= {"steps": 100, "learning_rate": 1e-2}
    return job


@pytest.fixture(scope="module")
def run(job):
    return train_on(1, job).folder


@pytest.fixture(scope="module")
def ask(run):
    model, port = str(run / "model"), free_port()
    command = [Path(sys.executable).with_name("transformers"), "serve", model, "--host=127.0.0.1", f"--port={port}"]
    with Background(command, run.parent / "server.log", HF_HUB_OFFLINE="1", OMP_NUM_THREADS="1") as server:
        server.wait_for(f"127.0.0.1:{port}")
        with OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=8) as client:
            options = {"model": model, "tools": TOOLS, "temperature": 0, "max_tokens": 200}
            yield lambda messages, **more: client.chat.completions.create(messages=messages, **options, **more)


def calls_of(calls):
    return [{"name": call.function.name, "arguments": json.loads(call.function.arguments)} for call in calls]


def test_a_client_gets_the_calls_and_replies_of_training_and_of_raytrain_chat(job, run, ask, tmp_path):
    first = ask(CALLING[:1])
    called = first.choices[0].message
    assert first.choices[0].finish_reason == "tool_calls" and not called.content
    assert calls_of(called.tool_calls) == [call["function"] for call in CALLING[1]["tool_calls"]]
    second = ask([CALLING[0], called, CALLING[2]])
    assert second.choices[0].message.content == "Very <fathom>"

    trained = replies_in(spec_of(job, "name=rows").train.take([0]))
    processor = AutoProcessor.from_pretrained(run / "model")
    for (prompt, reply), response, turns in zip(trained, (first, second), (1, 3), strict=True):
        assert (response.usage.prompt_tokens, response.usage.completion_tokens) == (len(prompt), len(reply))
        assert processor.apply_chat_template(CALLING[:turns], TOOLS, add_generation_prompt=True).input_ids == prompt

    (tmp_path / "tools.json").write_text(json.dumps(TOOLS))
    *calls, answer = raytrain("chat", run, "--tools", tmp_path / "tools.json", lines=["Deep?", "/tool 31"])
    assert [json.loads(line) for line in calls if line.startswith("{")] == calls_of(called.tool_calls)
    assert answer == second.choices[0].message.content


def test_reasoning_arrives_apart_from_the_answer(ask):
    message = ask(THOUGHTFUL[:1]).choices[0].message
    assert (getattr(message, REASONING), message.content, message.tool_calls) == ("Andes", "Lima", None)


def test_a_stream_has_the_same_parts(ask):
    calling, thoughtful = (
        [chunk.choices[0].delta for chunk in ask(chat[:1], stream=True) if chunk.choices]
        for chat in (CALLING, THOUGHTFUL)
    )
    calls = [call for delta in calling for call in delta.tool_calls or ()]
    assert calls_of(calls) == [call["function"] for call in CALLING[1]["tool_calls"]]
    assert "".join(delta.content or "" for delta in calling) == ""
    assert "".join(getattr(delta, REASONING, None) or "" for delta in thoughtful) == "Andes"
    assert "".join(delta.content or "" for delta in thoughtful) == "Lima"
