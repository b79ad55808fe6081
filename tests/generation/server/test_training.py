"""GRPO on a server: the weights that reach it, the loss's correction, and servers that fail or mislead."""

import signal
import subprocess
import sys
import threading
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.distributed as dist

from raytrain_app import JobError, RunError
from raytrain_app.backends.tasks import start_worker
from raytrain_app.generation.server import generator
from raytrain_app.training.batches import batch_source_for
from raytrain_app.training.server import link
from tests.support import reference
from tests.support.agents import agent_job, save_agent_model
from tests.support.commands import wait_until
from tests.support.faults import kept_steps, weights_of
from tests.support.jobs import LORA, reference_for, run_plainly, spec_of, step_on, train_on, wake_adapters
from tests.support.models import save_model
from tests.support.online import (
    advantages_of,
    grpo_job,
    log_probabilities,
    online_step,
    rollouts_of,
    stopping_often,
    text_logits,
)

DIFFERENCE = "sampling/sampling_logp_difference/mean"
METHODS = {"full": "model.lora=null", "lora": LORA}


def served_job(folder, model, url, steps=3):
    folder.mkdir(exist_ok=True)
    job = grpo_job(folder, model)
    job["train"]["steps"] = steps
    job["sampling"] |= {"server": url, "max_new_tokens": 4}
    return job


def is_of_a_step(path, body):
    """The tests' jobs sample at a temperature that no test of the server uses."""
    return path == "/v1/completions" and body["temperature"] == 0.9


def on_reply(server, number, action):
    """Acts as the server gets that one of the steps' requests, of which each step has 12."""
    seen = count(1)
    server.on_request = lambda path, body: is_of_a_step(path, body) and next(seen) == number and action()


def take_down(server, seconds=None):
    server.is_down = True
    if seconds:
        threading.Timer(seconds, server.restart).start()


def impatiently(spec, host):
    with patch.object(link, "_SECONDS_BETWEEN_TRIES", 0.02):
        return run_plainly(spec, host)


def train_served(workers, job, *overrides, task=impatiently):
    return train_on(workers, job, "sampling.temperature=0.9", *overrides, task=task)


def misreported_step(spec, host):
    """The server's log-probability of each token is off by a known amount, so that the weights differ, and some cap."""
    complete = generator.complete

    def shifted(connection, version, request, decoding, stop_ids):
        reply = complete(connection, version, request, decoding, stop_ids)
        if decoding.temperature != 0.9:
            return reply
        return replace(reply, log_probabilities=[-4.0 - token % 7 / 2 for token in reply.sampled])

    with patch.object(generator, "complete", shifted), stopping_often():
        return online_step(spec, host)


@pytest.mark.cases(fast=1, ci=1)
@pytest.mark.parametrize("layout", [(1,), (4, "parallel.context=2"), (3, LORA)])
def test_each_token_is_weighted_by_its_capped_ratio_to_the_sampler(model, server, tmp_path, layout):
    job = served_job(tmp_path, model, server.url)
    job["sampling"] |= {"temperature": 0.9, "max_new_tokens": 9}
    step = step_on(layout[0], job, *layout[1:], task=misreported_step)[0]
    plain = reference_for(job, step)
    episodes = [episode for group in step.groups for episode in group]
    total, weights = 0, []
    for episode, advantage in zip(episodes, advantages_of(step.rewards), strict=True):
        new = log_probabilities(plain, episode, 0.9, None, text_logits)
        weight = (new.detach() + 4 + torch.tensor(episode[0][1]) % 7 / 2).exp().clamp(max=3)
        total -= (weight * advantage * (new - new.detach()).exp()).sum()
        weights += weight.tolist() if advantage else []
    total = total / sum(len(episode[0][1]) for episode in episodes)
    named = {name: parameter for name, parameter in plain.named_parameters() if parameter.requires_grad}
    gradients = dict(zip(named, torch.autograd.grad(total, list(named.values())), strict=True))
    assert min(weights) < 0.5 and max(weights) == 3 and len({len(episode[0][1]) for episode in episodes}) > 2
    assert step.updates[0].loss == pytest.approx(total.item(), abs=1e-5)
    assert reference.distance(step.updates[0].gradients, gradients) < 1e-4
    assert step.metrics["sampling/importance_sampling_ratio/mean"] == pytest.approx(np.mean(weights), rel=1e-4)


@pytest.mark.cases(fast=0, ci=1)
@pytest.mark.parametrize("method", METHODS)
def test_a_server_that_dies_in_mid_step_loses_nothing(serve, model, tmp_path, method):
    server = serve(model, compute=torch.float32)  # in which no batch rounds a token another way
    settings = (METHODS[method], "train.learning_rate=1e-2", "parallel.timeout=60")
    expected = train_served(2, served_job(tmp_path / "unbroken", model, server.url), *settings)
    assert max(line[DIFFERENCE] for line in expected.lines) < 0.01
    assert f"loads the {'adapter' if method == 'lora' else 'whole model'}" in expected.notices

    runs = tmp_path / "broken/runs"
    own = runs / ".raytrain-weights/notes.txt"
    own.parent.mkdir(parents=True)
    own.touch()
    server.restart()
    server.adapters["of the user"] = {}
    on_reply(server, 12 + 7, partial(take_down, server, seconds=0.3))
    run = train_served(2, served_job(tmp_path / "broken", model, server.url), *settings)
    assert run.notices.count("Waiting for it") == 1
    assert [row["completion"] for row in rollouts_of(run.folder)] == [
        row["completion"] for row in rollouts_of(expected.folder)
    ]
    assert run.losses == pytest.approx(expected.losses, abs=1e-5)
    assert reference.distance(weights_of(run.folder), weights_of(expected.folder)) < 1e-2
    assert list(own.parent.iterdir()) == [own] and not server.adapters
    assert ("/v1/unload_lora_adapter", {"lora_name": "of the user"}) not in server.requests


@pytest.mark.release
@pytest.mark.parametrize("method", METHODS)
def test_a_restart_that_breaks_no_connection_is_noticed(model, server, tmp_path, method):
    on_reply(server, 12 + 1, server.restart)
    job = served_job(tmp_path, model, server.url, steps=2)
    run = train_served(1, job, METHODS[method], "train.learning_rate=1e-6")
    assert run.notices.count("Waiting for it") == 1
    assert sum(is_of_a_step(*request) for request in server.requests) > 2 * 12


@pytest.mark.cases(fast=0, ci=1)
@pytest.mark.parametrize("method", METHODS)
def test_a_server_that_ignores_a_tiny_update_is_caught_and_the_run_continues_without_it(
    model, server, tmp_path, method
):
    job = served_job(tmp_path, model, server.url)
    settings = (METHODS[method], "train.learning_rate=1e-6")
    on_reply(server, 24, lambda: setattr(server, "ignores_updates", True))
    for _ in range(2):  # on resuming too, when nothing is known of the server's weights
        with pytest.raises(RunError, match=r"accepted new weights but does not use them.*Step 2 is saved"):
            train_served(1, job, *settings)
    assert sum(is_of_a_step(*request) for request in server.requests) == 24
    run = train_served(1, job, *settings, "sampling.server=null")
    assert "Resuming after step 2" in run.notices
    assert [DIFFERENCE in line for line in run.lines] == [True, True, False]


def stopped_while_waiting(spec, host):
    """Only the last rank hears of it, and only once the run has been saved."""
    is_last = dist.get_rank() == dist.get_world_size() - 1
    host.stop_requested = lambda: "interrupted" if is_last and host.registered else None
    return impatiently(spec, host)


@pytest.mark.release
def test_a_run_that_waits_can_be_stopped_and_gives_up_in_time(model, server, tmp_path):
    job = served_job(tmp_path, model, server.url, steps=2)
    on_reply(server, 12 + 3, partial(take_down, server))
    assert train_served(2, job, task=stopped_while_waiting).metrics is None
    assert kept_steps(tmp_path / "runs/run") == [1]
    with pytest.raises(RunError, match=r"awaited for 1 s.*Step 1 is saved, and the same command"):
        train_served(1, job, "parallel.timeout=1")
    server.restart()
    run = train_served(1, job, "train.precision=fp32")
    assert len(run.lines) == 2 and run.lines[1][DIFFERENCE] < 0.02


@pytest.mark.release
def test_a_server_that_hangs_or_keeps_dying_ends_the_run(model, server, tmp_path):
    job = served_job(tmp_path, model, server.url, steps=1)
    released = threading.Event()
    server.on_request = lambda path, body: is_of_a_step(path, body) and released.wait(100)
    with pytest.raises(RunError, match=r"has ended no reply in 3 s.*lost 4 times in one step"):
        train_served(1, job, "parallel.timeout=3")
    released.set()


@pytest.mark.release
def test_a_server_whose_process_is_killed_loses_nothing(model, tmp_path, pytestconfig):
    def start(port):
        command = [sys.executable, "-m", "tests.support.vllm_server", model, f"--port={port}"]
        started.append(subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=pytestconfig.rootpath))
        return started[-1].stdout.readline().strip()

    def kill_and_start():
        wait_until((tmp_path / "runs/run/rollouts/step-000002.jsonl").exists, 300)
        started[0].send_signal(signal.SIGKILL)
        started[0].wait()
        start(url.rpartition(":")[2])

    started = []
    url = start(0)
    killer = threading.Thread(target=kill_and_start)
    killer.start()
    try:
        run = train_served(2, served_job(tmp_path, model, url, steps=8))
    finally:
        killer.join()
        for process in started:
            process.kill()
    assert "Waiting for it" in run.notices
    assert len(rollouts_of(run.folder)) == 8 * 12
    assert max(line[DIFFERENCE] for line in run.lines) < 0.02


def first_batch(spec, host):
    worker = start_worker(spec, host)
    wake_adapters(worker)
    with worker.resources:
        batch_source_for(worker).take(1, save=lambda: None)
    return [event.text for event in host.events if "Sampling on" in getattr(event, "text", "")]


@pytest.mark.release
@pytest.mark.parametrize(
    ("setting", "sent"),
    [
        ("model.quantize=nf4", "whole model"),
        ("model.lora.rslora=true", "adapter"),
        ("model.lora.dora=true", "whole model"),
        ("model.init_from=OTHER", "whole model"),
        ("model.lora.also_train=[lm_head]", "whole model"),
        ("model.lora.train_tokens=['<|im_end|>']", "whole model"),
    ],
)
def test_the_server_computes_what_each_kind_of_adapter_does(model, server, tmp_path, setting, sent):
    setting = setting.replace("OTHER", save_model(tmp_path / "earlier", "llama", torch.bfloat16, seed=1))
    (notice,) = step_on(2, served_job(tmp_path, model, server.url), LORA, setting, task=first_batch)[0]
    assert f"loads the {sent}" in notice
    assert float(notice.partition("are ")[2].split()[0]) < 0.01


@pytest.mark.release
@pytest.mark.parametrize("method", ["parallel.experts=2", "model.lora={rank: 2, experts: true}"])
def test_a_mixtures_experts_reach_the_server(serve, tmp_path, method):
    mixture = save_model(tmp_path / "mixture", "qwen3-moe", torch.bfloat16)
    job = served_job(tmp_path, mixture, serve(mixture, compute=torch.float32).url)
    (notice,) = step_on(2, job, method, task=first_batch)[0]
    assert "whole model" in notice and float(notice.partition("are ")[2].split()[0]) < 0.01


@pytest.mark.release
def test_episodes_are_played_on_the_server_and_survive_its_loss(serve, tmp_path):
    model = save_agent_model(tmp_path / "agent", "qwen3")
    server = serve(model)
    job = agent_job(tmp_path, model, environment="tests.generation.server.game:Again", max_turns=3)
    job["objective"]["rewards"] = ["tests.support.rewards:by_tokens"]
    job["sampling"] |= {"server": server.url, "temperature": 0.9, "max_new_tokens": 40}
    on_reply(server, 8, partial(take_down, server, seconds=0.1))
    step = step_on(2, job, task=episode_step)[0]
    turns = [turn for group in step.groups for episode in group for turn in episode]
    asked = [body["prompt"] for path, body in server.requests if is_of_a_step(path, body)]
    assert max(len(episode) for group in step.groups for episode in group) == 3
    assert all(prompt in asked for prompt, _ in turns) and len(asked) > len(turns)
    assert step.metrics[DIFFERENCE] < 0.02


def episode_step(spec, host):
    with stopping_often(), patch.object(link, "_SECONDS_BETWEEN_TRIES", 0.02):
        return online_step(spec, host)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["objective=sft", "data.completion='{prompt}'"], "sampling.server: sft samples nothing while it trains"),
        (["sampling.server=http://me:secret@127.0.0.1:1"], "sampling.server: the URI holds credentials"),
        (["sampling.server=http://127.0.0.1:port"], "sampling.server"),
        (["sampling.server_folder=s3://bucket/weights"], "sampling.server_folder: the server loads weights from a"),
        (["sampling.temperature=3"], "sampling.temperature: a server samples only from"),
        (["model.add_tokens=[" + ", ".join(f"new{n}" for n in range(99)) + "]"], "grows the embeddings"),
        (["model.config={num_hidden_layers: 1}"], "model.config: a server takes the model's shape"),
    ],
)
def test_a_job_that_cant_use_a_server_is_refused(model, tmp_path, overrides, message):
    job = served_job(tmp_path, model, "http://127.0.0.1:1")
    if "objective=sft" in overrides:
        del job["objective"]
    with pytest.raises(JobError, match=message) as caught:
        spec_of(job, *overrides)
    assert "secret" not in str(caught.value) and not Path(job["storage"], "run").exists()


def test_an_encoder_decoder_is_refused(tiny, tmp_path):
    with pytest.raises(JobError, match=r"sampling\.server: only a decoder"):
        spec_of(served_job(tmp_path, tiny("t5"), "http://127.0.0.1:1"))
