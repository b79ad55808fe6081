"""Against a real API server, with the operators' resource definitions."""

import json
import os
import subprocess
import sys

import pytest
import yaml
from kubernetes.utils import parse_quantity

from tests.launch.kubernetes.jobs import AWKWARD, JOB, OBJECT_KINDS, SERVER, objects_of, pod_templates, text_of
from tests.launch.kubernetes.planned import planned_manifests, training_pods
from tests.support.apiserver import apiserver
from tests.support.commands import wait_until

pytestmark = pytest.mark.slow

PARAMETERS = {"8B": 8_030_261_248, "70B": 70_553_706_496}
ADAPTER_PARAMETERS = {"8B": 41_943_040, "70B": 207_093_760}
GIB = 1 << 30
TEAM = "cluster.namespace=team"
EVERYTHING = [
    "name=A (long) name_" + "x" * 60,
    "cluster.secrets={HF_TOKEN: hub/token}",
    "cluster.pull_secrets=[registry]",
    "cluster.volume_claim=runs",
    "cluster.service_account=trainer",
    "cluster.queue=gpus",
    "cluster.labels={example.com/team: nlp, budget: 2026}",
    "cluster.job_patch={metadata: {annotations: {owner: me}}}",
    "cluster.worker_patch={spec: {tolerations: [{operator: Exists}], containers: [{resources: {limits: {cpu: 1}}}]}}",
]
VARIANTS = [[], ["parallel.device=cpu", "cluster.secrets=[s3]"], EVERYTHING, [*EVERYTHING, "cluster.scheduler=volcano"]]


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    with apiserver(tmp_path_factory.mktemp("kubernetes")) as started:
        yield started


def as_pods(text):
    templates = pod_templates(list(yaml.safe_load_all(text)))
    named = {"generateName": "pod-", "namespace": "team"}
    return [{"apiVersion": "v1", "kind": "Pod", **each, "metadata": each["metadata"] | named} for each in templates]


def test_the_server_accepts_every_kind_and_pod_and_rejects_mistakes(kubectl, pytestconfig):
    texts = [text_of(kind, TEAM, *variant) for kind in OBJECT_KINDS for variant in VARIANTS]
    texts += [text_of(kind, TEAM, "parallel.workers=[2, 8]", *EVERYTHING) for kind in OBJECT_KINDS[:2]]
    four_hosts = "parallel={device: xla, workers: 4}", "cluster.tpu=v6e", "cluster.topology=4x4"
    four_hosts += ("cluster.workers_per_node=1",)
    texts += [text_of(kind, TEAM, *four_hosts) for kind in OBJECT_KINDS[:2]]
    texts += [text_of("pytorchjob", TEAM, "parallel.workers=2")]
    texts += [text_of("rayjob", TEAM, *SERVER, *variant) for variant in ([], [*EVERYTHING, "model.lora={}"])]
    texts += [path.read_text() for path in pytestconfig.rootpath.glob("kuberay/*.yaml")]
    pods = [pod for text in texts for pod in as_pods(text)]
    done = kubectl.dry_run("---\n".join([*texts, yaml.safe_dump_all(pods)]))
    assert (done.returncode, done.stderr) == (0, "") and done.stdout.count('"kind": "Pod"') == len(pods) > len(texts)

    misspelt = [text_of(kind, "cluster.worker_patch={spec: {nodeSelecter: {a: b}}}") for kind in OBJECT_KINDS]
    done = kubectl.dry_run("---\n".join(misspelt))
    assert done.returncode and done.stderr.count("strict decoding error") == len(misspelt)
    pods[0]["spec"]["volumes"], pods[1]["spec"]["securityContext"] = [], {}
    done = kubectl.dry_run(yaml.safe_dump_all(pods[:2]))
    assert 'volumeMounts[0].name: Not found: "job"' in done.stderr and "runAsNonRoot" in done.stderr

    values = dict(zip("ABCDEFG", ["y", "0o17", "1_0", "1e3", "12:30", "~", "2026-01-01"], strict=True))
    job = JOB | {"data": JOB["data"] | {"system": AWKWARD}, "cluster": JOB["cluster"] | {"env": values}}
    stored = map(
        json.loads, kubectl.dry_run(text_of("raycluster", job=job)).stdout.replace("\n}\n", "\n}\0").split("\0")[:-1]
    )
    config_map, cluster = stored
    assert yaml.safe_load(config_map["data"]["job.yaml"])["data"]["system"] == AWKWARD
    env = pod_templates(cluster)[0]["spec"]["containers"][0]["env"]
    assert {each["name"]: each["value"] for each in env if each["name"] in values} == values


@pytest.mark.release
@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.parametrize("method", ["full", "lora"])
@pytest.mark.parametrize("size", ["8B", "70B"])
def test_every_kind_asks_for_at_least_what_the_plan_says_and_is_accepted(kubectl, size, method, offload):
    found, texts = planned_manifests(size, method, offload)
    trained = (PARAMETERS if method == "full" else ADAPTER_PARAMETERS)[size]
    frozen = PARAMETERS[size] * (method == "lora")
    # A pod has half of the 16 workers. A save copies fp32 weights and two moments; offloading also keeps gradients.
    state = (12 * trained + (16 * trained + 2 * frozen) * offload) / 2
    assert state + 8 * 256e6 < found.pod.memory_bytes < 1.25 * state + 60 * GIB
    assert 4 * PARAMETERS[size] < found.pod.disk_bytes < 4 * PARAMETERS[size] + 6 * GIB  # the base and the export
    assert found.pod.grace_seconds > found.checkpoint_bytes / 16 / 100e6

    pipeline = next(yaml.safe_load_all(texts["pipeline"]))
    given = pipeline["root"]["dag"]["tasks"]["train"]["inputs"]["parameters"]["objects"]["runtimeValue"]["constant"]
    for objects in [*(list(yaml.safe_load_all(texts[kind])) for kind in OBJECT_KINDS), json.loads(given)]:
        assert training_pods(objects)
        for spec in training_pods(objects):
            resources = spec["containers"][0]["resources"]
            assert resources["requests"]["memory"] == resources["limits"]["memory"]
            assert parse_quantity(resources["requests"]["memory"]) >= found.pod.memory_bytes
            assert parse_quantity(resources["requests"]["ephemeral-storage"]) >= found.pod.disk_bytes
            assert spec["terminationGracePeriodSeconds"] >= found.pod.grace_seconds
    assert not any("Guessed" in text for text in texts.values())

    manifests = [texts[kind] for kind in OBJECT_KINDS]
    pods = [pod for text in manifests for pod in as_pods(text)]
    done = kubectl.dry_run("---\n".join([*manifests, yaml.safe_dump_all(pods)]))
    assert (done.returncode, done.stderr) == (0, "") and done.stdout.count('"kind": "Pod"') == len(pods) == 8


def condition(kind, message):
    return {"conditions": [{"type": kind, "status": "True", "message": message}], "replicaStatuses": {}}


ENDINGS = {
    "rayjob": (
        {"jobDeploymentStatus": "Failed", "jobStatus": "FAILED", "message": "out of luck"},
        {"jobDeploymentStatus": "Complete", "jobStatus": "SUCCEEDED"},
    ),
    "pytorchjob": (condition("Failed", "out of luck"), condition("Succeeded", "")),
}
_STEP = (
    "import json, sys; from raytrain_app.launch.kubernetes.workloads import *; "
    "run_to_completion(*json.loads(sys.argv[1]))"
)


@pytest.mark.release
@pytest.mark.parametrize("kind", ENDINGS)
def test_a_pipelines_training_step_follows_its_workload(kubectl, kind):
    """The test writes the statuses that the operator would."""

    def step(*overrides):
        command = [sys.executable, "-W", "ignore", "-c", _STEP, json.dumps(objects_of(kind, TEAM, *overrides))]
        env = os.environ | {"KUBECONFIG": str(kubectl.config)}
        started = subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True)
        return started, started.stderr.readline()

    def end(status):
        patch = ["--subresource=status", "--type=merge", "--patch", json.dumps({"status": status})]
        kubectl("patch", *name, *patch).check_returncode()

    name, (failed, succeeded) = [kind, "notes", "--namespace=team"], ENDINGS[kind]
    first, said = step()
    assert said.startswith("Waiting")
    uid = kubectl.get(*name)["metadata"]["uid"]
    first.kill()
    assert "is running another job" in step("seed=1")[0].stderr.read()
    second, _ = step()
    assert kubectl.get(*name)["metadata"]["uid"] == uid
    end(failed)
    assert "out of luck" in second.communicate(timeout=60)[1] and second.returncode

    third, _ = step("seed=1")
    assert "seed: 1" in kubectl.get("configmap", "notes-raytrain-job", "--namespace=team")["data"]["job.yaml"]
    assert "status" not in kubectl.get(*name)
    end(succeeded)
    assert third.wait(60) == 0

    step()[0].terminate()
    wait_until(lambda: kubectl.get(*name) is None, 60)
