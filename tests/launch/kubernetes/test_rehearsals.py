"""Generated manifests, acted out on hosts that share nothing but object storage."""

import json
import re

import pytest

from raytrain_app.planning.choices import usable_cores
from tests.launch.kubernetes.jobs import AWKWARD, text_of
from tests.support import terminations
from tests.support.commands import COMMAND, wait_until
from tests.support.jobs import train_on
from tests.support.operators import RayJob, TorchrunJob
from tests.support.terminations import SECONDS_TO_LEAVE, seconds_to_leave, steps_made, terminate, wait_until_training

pytestmark = [pytest.mark.slow, pytest.mark.release]

NAME = "A (b)"
STEPS = 600
RUN = [f"train.steps={STEPS}", "train.batch_size=3", "data.shuffle=true", f"name={NAME}"]
ENDLESS = "train.steps=1000000"


@pytest.fixture
def job(job_for):
    return job_for("llama")


@pytest.fixture
def manifest(job, network):
    away = terminations.manifest_overrides(network, job)
    job = job | {"cluster": {"env": {"NOTE": AWKWARD}}}
    return lambda kind, *overrides: text_of(kind, *RUN, *away, *overrides, job=job)


def without_threads(manifest):
    """Leaves the threads to the workers, as a job that is submitted to a raycluster does."""
    changed, count = re.subn(r" +threads: \d+\n", "", manifest)
    assert count == 1
    return changed


def step_in(said, phrase):
    return int(re.findall(rf"{phrase} step (\d+)", said)[-1])


def state_of(network):
    (run,) = json.loads(network.run([*COMMAND, "runs", network.uri("runs"), "--json"]).stdout)
    return run["state"]


def stop(network):
    return network.run([*COMMAND, "stop", network.uri(f"runs/{NAME}")]).stderr


def test_a_rayjob_saves_and_leaves_whichever_pods_are_terminated(network, job, manifest):
    """No checkpoint is periodic, so each one comes from a notice."""

    def assert_saved_and_gone(attempt, kind):
        wait_until_training(attempt)
        ended = terminate(attempt, kind)
        print(kind, ended)
        assert ended.saved_step == steps_made(network, NAME) and ended.seconds_to_leave < SECONDS_TO_LEAVE
        return ended.saved_step

    first = RayJob(network, manifest("rayjob"))
    first.log.wait_for("Shard groups: [0, 1] on host")
    saved = assert_saved_and_gone(first, "worker")
    first.add_worker()
    first.log.wait_for(f"Resuming after step {saved},")
    saved = assert_saved_and_gone(first, "head")
    assert "Retry" not in first.log.said and first.probe_submitter() != 0

    second = RayJob(network, manifest("rayjob"))
    second.log.wait_for(f"Resuming after step {saved},")
    saved = assert_saved_and_gone(second, "all")
    assert state_of(network) == "stopped"

    third = RayJob(network, manifest("rayjob"))
    third.log.wait_for(f"Resuming after step {saved},")
    assert third.job_status() == "SUCCEEDED"
    assert seconds_to_leave(third.nodes) < SECONDS_TO_LEAVE
    said = first.log.said + second.log.said + third.log.said
    assert not terminations.differences(network, NAME, train_on(2, job, *RUN).folder, said)


def test_a_rayjob_that_is_stopped_or_invalid_ends_as_stopped_which_is_not_retried(network, manifest):
    stopped = RayJob(network, without_threads(manifest("rayjob", ENDLESS, "parallel.workers=1", "cluster.cpus=2")))
    wait_until_training(stopped)
    assert f"threads {min(2, usable_cores())}" in stopped.log.said
    assert stopped.probe_submitter() == 0
    said = stop(network)
    stopped.log.process.wait(60)  # and not the grace period, for which Ray would wait for a zombie
    assert stopped.job_status() == "STOPPED" and state_of(network) == "stopped"
    for text in (said, stopped.log.said):
        assert "`kubectl delete rayjob,configmap -l raytrain/run=a-b-" in text and "same command" not in text
    assert seconds_to_leave([stopped.head]) < SECONDS_TO_LEAVE
    assert seconds_to_leave(stopped.workers) < SECONDS_TO_LEAVE  # though their head has gone

    invalid = RayJob(network, manifest("rayjob", "parallel.workers=1", "name=typo", "data.prompt='{nope}'"))
    assert invalid.job_status() == "STOPPED" and "nope" in invalid.log.said
    assert "nope" in (network.download("runs") / ".raytrain-errors/typo.log").read_text()


def test_a_pytorchjob_counts_a_killed_pod_but_no_eviction_and_ends_as_a_trainjob(network, job, manifest):
    pytorchjob = TorchrunJob(network, manifest("pytorchjob"))
    master, worker = pytorchjob.pods
    master.running.wait_for("Shard groups: [0, 1] on host1 (0), host2 (1)", "tokens/s")
    assert worker.terminate() == 130
    saved = step_in(master.running.said, "saved up to")
    assert saved == steps_made(network, NAME)

    pytorchjob.replace_worker(1)
    master.running.wait_for(f"Resuming after step {saved},", "tokens/s")  # in the same container
    pytorchjob.pods[1].running.kill()
    assert master.running.process.wait(120) == 1 and "Worker 0 lost the others" in master.running.said

    master, worker = TorchrunJob(network, manifest("trainjob")).pods
    assert [pod.running.process.wait(400) for pod in (master, worker)] == [0, 0]
    assert step_in(master.running.said, "Resuming after") == saved
    said = master.running.said + worker.running.said
    assert not terminations.differences(network, NAME, train_on(2, job, *RUN).folder, said)


def test_kubeflows_pods_say_when_a_run_is_stopped_or_invalid_and_do_not_start_it_again(network, manifest):
    def exit_codes(pods):
        wait_until(lambda: all(pod.exit_code is not None for pod in pods))
        return [pod.exit_code for pod in pods]

    pods = TorchrunJob(network, manifest("pytorchjob", ENDLESS)).pods
    pods[0].running.wait_for("tokens/s")
    assert "`kubectl delete pytorchjob,configmap -l raytrain/run=" in stop(network)
    assert exit_codes(pods) == [3, 3]
    for pod in pods:
        pod.restart()
    assert exit_codes(pods) == [3, 3] and "does not start again" in pods[0].running.said
    assert state_of(network) == "stopped"

    pods = TorchrunJob(network, manifest("trainjob", "name=typo", "data.prompt='{nope}'")).pods
    assert exit_codes(pods) == [2, 2]
