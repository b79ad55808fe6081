"""Episodes in `predict` and `chat`, and in a run on Ray."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from raytrain_app.generation import Completion
from raytrain_app.prepare.used_model.finished import FinishedRun
from raytrain_app.storage.location import Location
from raytrain_app.tools.inference.chat import chat
from raytrain_app.tools.inference.local_model import LocalModel, LocalReply
from raytrain_app.tools.inference.prediction import write_predictions
from raytrain_app.tools.inference.task import PredictionTask
from tests.support import templates
from tests.support.agents import ENVIRONMENTS, Scripted, agent_job, calling, written
from tests.support.jobs import read_lines, run_plainly, spec_of, train_on, write_rows
from tests.support.online import rollouts_of
from tests.support.ranks import on_ranks
from tests.tools.inference.test_predict import prepared_for

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def trained(agent_model, tmp_path_factory):
    rows = [{"prompt": "count", "level": 1}]
    job = agent_job(tmp_path_factory.mktemp("agent"), agent_model("qwen3"), rows, group_size=2)
    return train_on(1, job, "export.dtype=fp32", task=Scripted(run_plainly)).folder


def test_predict_plays_and_scores_episodes_and_the_best_train_under_sft(trained, tmp_path):
    source = write_rows(tmp_path / "rows.jsonl", [{"prompt": "count", "level": 1}, {"level": 2}])
    prepared = prepared_for(trained, source, "sampling.n=3")
    on_ranks(1, Scripted(PredictionTask(prepared.parts, chooses_resharding=False)), prepared.spec)
    write_predictions(prepared, Location.of(tmp_path / "all.jsonl"))
    rows = read_lines(tmp_path / "all.jsonl")
    assert [row["sample"] for row in rows] == [0, 1, 2] * 2
    for row in rows:
        results = [message for message in row["prediction_messages"] if message["role"] == "tool"]
        assert len(results) == len(row["prediction_tool_calls"] or ())
        assert row["prediction"] == row["prediction_messages"][-1]["content"]

    write_predictions(
        prepared_for(trained, source, "sampling.n=3", "sampling.keep=best"), Location.of(tmp_path / "best.jsonl")
    )
    kept = read_lines(tmp_path / "best.jsonl")
    assert [row["reward"] for row in kept] == [max(row["reward"] for row in rows[at : at + 3]) for at in (0, 3)]
    job = {
        "storage": str(tmp_path),
        "model": {"path": str(trained / "model")},
        "data": {"train": str(tmp_path / "best.jsonl")},
    }
    assert spec_of(job).train.rows_by_source() == (2,)


def test_chat_runs_the_tools(trained, monkeypatch, capsys):
    overrides = ["objective.environment=null", f"objective.tools=[{ENVIRONMENTS}:add]"]
    model = LocalModel(FinishedRun.open(str(trained)), overrides=overrides, command="chat")
    script = iter([calling("add", a=20, b=22), {"role": "assistant", "content": "done"}])
    prompts = []

    def complete(request, on_tokens=None):
        prompts.append(model.tokenizer.decode(list(request.prompt)))
        text = written(model.tokenizer, next(script), templates.stops_of("qwen3"))
        *tokens, stop = model.tokenizer.encode(text, add_special_tokens=False)
        return LocalReply(None, Completion(tokens, stop, []), None)

    monkeypatch.setattr(model, "complete", complete)
    monkeypatch.setattr("raytrain_app.tools.inference.chat.with_tools.typed_lines", lambda: iter(["add them"]))
    chat(model, 100, None)
    assert "[add] 42" in capsys.readouterr().err
    assert "<tool_response>\n42\n</tool_response>" in prompts[1]


@pytest.mark.release
def test_an_elastic_run_on_ray_keeps_its_environments_in_actors(agent_model, tmp_path):
    job = agent_job(tmp_path, agent_model("llama3_2"), environment=f"{ENVIRONMENTS}:Located", rewards=["length"])
    (tmp_path / "job.yaml").write_text(json.dumps(job))
    command = [sys.executable, "-m", "raytrain_app", "train", tmp_path / "job.yaml", "parallel.workers=[1, 2]"]
    subprocess.run(command, check=True, cwd=Path(__file__).parents[2])
    rows = rollouts_of(tmp_path / "runs/job")
    assert len(rows) == 6
    assert all("ray::EnvironmentActor" in row["prompt"][0]["content"] for row in rows)
