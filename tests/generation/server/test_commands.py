"""`predict` and `check` with a server."""

from unittest.mock import patch

import pytest
import torch

from raytrain_app import JobError, RunError, load_job
from raytrain_app.generation.server import ServerError
from raytrain_app.generation.server.connection import Connection
from raytrain_app.prepare.used_model.finished import FinishedRun
from raytrain_app.storage.location import Location
from raytrain_app.tools.check.server import run_server_checks, spec_for_server
from raytrain_app.tools.inference.overrides import job_for_command
from raytrain_app.tools.inference.prediction import write_predictions
from raytrain_app.tools.inference.task import PredictionTask
from tests.support.commands import write_job
from tests.support.jobs import LORA, job_dict, read_lines, spec_of, token_rows, train_on, write_rows
from tests.support.models import save_model
from tests.support.ranks import on_ranks
from tests.tools.check.test_check import checked, failures
from tests.tools.inference.test_predict import prepared_for

ANSWERS = {"sky?": "blue", "grass?": "green", "who asks?": "the user"}


def predict_without_a_model(parts, spec, host):
    with patch("raytrain_app.tools.inference.task.start_worker", side_effect=AssertionError):
        PredictionTask(parts, chooses_resharding=True)(spec, host)


@pytest.mark.release
@pytest.mark.parametrize(
    "method", [("model.lora=null",), ("model.lora={also_train: [lm_head]}", "model.quantize=nf4", "export.merge=false")]
)
def test_predict_gives_the_server_the_model_and_loads_none_itself(model, server, tmp_path, method):
    job = job_dict(tmp_path, model, [{"prompt": prompt, "completion": answer} for prompt, answer in ANSWERS.items()])
    run = train_on(1, job, "train.steps=40", "train.learning_rate=1e-2", *method).folder
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": prompt} for prompt in ANSWERS])
    prepared = prepared_for(run, rows, f"sampling.server={server.url}/v1")
    server.ignores_updates = True
    with pytest.raises(RunError, match=r"does not use them.*the same command continues"):
        on_ranks(1, predict_without_a_model, prepared.parts, prepared.spec)
    server.ignores_updates = False
    on_ranks(2, predict_without_a_model, prepared.parts, prepared.spec)
    write_predictions(prepared, Location.of(tmp_path / "out.jsonl"))
    assert [row["prediction"].strip() for row in read_lines(tmp_path / "out.jsonl")] == list(ANSWERS.values())
    assert not (run.parent / ".raytrain-weights").exists()

    finished = FinishedRun.open(str(run))
    with_server = finished.job.derived(sampling={"server": server.url})
    assert FinishedRun(finished.folder, with_server, finished.record).job_for_questions().sampling.server is None


@pytest.mark.parametrize("command", ["evaluate", "generate", "chat"])
def test_only_predict_takes_a_server_and_it_asks_for_no_gpu(command):
    overrides = ["sampling.server=http://127.0.0.1:1"]
    job = load_job({"model": {"path": "a/b"}, "data": {"train": "c"}, "eval": {"metrics": ["pass@2"]}}, overrides)
    with pytest.raises(JobError, match=f"sampling.server: {command} does not use it.*raytrain predict"):
        job_for_command(command, job, overrides, None)
    parallel = job_for_command("predict", job, overrides, None).parallel
    assert (parallel.device, parallel.workers) == ("cpu", 1)


def test_the_api_key_comes_from_the_environment(serve, model, monkeypatch):
    connection = Connection(serve(model, api_key="made-up-key").url, 10)
    monkeypatch.delenv("VLLM_API_KEY", raising=False)
    with pytest.raises(ServerError, match=r"status 401.*set VLLM_API_KEY"):
        connection.call("/v1/models")
    monkeypatch.setenv("VLLM_API_KEY", "made-up-key")
    assert connection.call("/v1/models")["data"] == [{"id": model}]


@pytest.mark.cases(fast=0, ci=2)
@pytest.mark.parametrize(
    ("fault", "method", "failed", "says"),
    [
        ({}, LORA, [], "from the workers'"),
        ({"ignores_updates": True}, LORA, ["server weights"], "does not use them"),
        ({"is_down": True}, LORA, ["server weights"], "does not answer"),
        ({"has_dev_mode": False}, "model.lora=null", ["server weights"], "VLLM_SERVER_DEV_MODE=1"),
        ({"reports_raw": True}, "model.lora=null", ["server scores"], "--logprobs-mode processed_logprobs"),
        ({"label": "raytrain-of-another-run"}, LORA, ["server weights"], "another raytrain command"),
    ],
)
def test_check_names_what_is_wrong_with_a_server(model, server, tmp_path, fault, method, failed, says):
    vars(server).update(fault)
    checks = server_checks(tmp_path, model, server, method)
    assert [check.name for check in checks if not check.ok] == failed
    assert says in str(checks[-1])


def server_checks(folder, model, server, method):
    job = job_dict(folder, model, token_rows())
    spec = spec_for_server(
        load_job(job, [method, f"sampling.server={server.url}"]), spec_of(job, f"data.eval={job['data']['train']}")
    )
    return on_ranks(1, run_server_checks, spec)[0]


@pytest.mark.release
def test_check_finds_another_base_under_an_adapter(serve, model, tmp_path):
    other = serve(save_model(tmp_path / "other", "llama", torch.bfloat16, seed=1, initializer_range=0.2))
    assert "it runs another model" in str(server_checks(tmp_path, model, other, LORA)[-1])


@pytest.mark.release
def test_the_whole_check_ends_with_the_server(model, server, tmp_path):
    job = {"model": {"path": model}, "data": {"train": "missing.jsonl"}, "sampling": {"server": server.url}}
    job["objective"] = {"kind": "grpo", "rewards": ["number"]}
    checks = checked(tmp_path / "runs", str(write_job(tmp_path / "job.yaml", job)))
    assert list(checks)[-3:] == ["server weights", "server tokens", "server scores"] and not failures(checks)
