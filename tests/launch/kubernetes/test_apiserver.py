"""Against a real API server, with the operators' resource definitions."""

import json
import os
import re
import shlex
import subprocess
import sys

import pytest
import yaml
from kubernetes.utils import parse_quantity

from raytrain_app.launch.kubernetes.checks.pod_security import breaches
from tests.launch.kubernetes.jobs import AWKWARD, JOB, OBJECT_KINDS, SERVER, objects_of, pod_templates, text_of
from tests.launch.kubernetes.planned import planned_manifests, training_pods
from tests.launch.kubernetes.test_pipeline import arguments
from tests.support.apiserver import apiserver, job_controller
from tests.support.commands import wait_until
from tests.support.operators import environment, job_set_action, job_set_of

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
    "cluster.priority=urgent",
    "cluster.deadline=86400",
    "cluster.rdma={rdma/ib: 1, vpc.amazonaws.com/efa: 32}",
    "cluster.model_cache=/mnt/raytrain/cache",
    "cluster.gpu=NVIDIA-H100-80GB-HBM3",
    "cluster.labels={example.com/team: nlp, budget: 2026}",
    "cluster.job_patch={metadata: {annotations: {owner: me}}}",
    "cluster.worker_patch={spec: {tolerations: [{operator: Exists}], containers: [{resources: {limits: {cpu: 1}}}]}}",
]
VARIANTS = [[], ["parallel.device=cpu", "cluster.secrets=[s3]"], EVERYTHING, [*EVERYTHING, "cluster.scheduler=volcano"]]


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    with apiserver(tmp_path_factory.mktemp("kubernetes")) as started:
        started("create", "priorityclass", "urgent", "--value=1000").check_returncode()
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


def in_container(**security):
    return {"containers": [{"securityContext": security}]}


SPEC_PATCHES = [
    {},
    *({name: True} for name in ("hostNetwork", "hostPID", "hostIPC", "shareProcessNamespace")),
    *(in_container(capabilities={"add": [name]}) for name in ("IPC_LOCK", "NET_BIND_SERVICE")),
    in_container(capabilities=None),
    in_container(privileged=True, allowPrivilegeEscalation=True),
    in_container(allowPrivilegeEscalation=None),
    in_container(runAsUser=0),
    in_container(runAsUser=2000),
    in_container(seccompProfile={"type": "Unconfined"}),
    in_container(appArmorProfile={"type": "Unconfined"}),
    in_container(seLinuxOptions={"type": "spc_t"}),
    in_container(seLinuxOptions={"level": "s0:c1"}),
    {"securityContext": {"runAsNonRoot": None}},
    {"securityContext": {"runAsNonRoot": None}} | in_container(runAsNonRoot=True),
    {"securityContext": {"runAsNonRoot": False}} | in_container(runAsNonRoot=True),
    {"securityContext": {"seccompProfile": None}},
    *(
        {"securityContext": {"sysctls": [{"name": name, "value": "1"}]}}
        for name in ("net.core.somaxconn", "net.ipv4.tcp_syncookies")
    ),
    {"containers": [{"ports": [{"containerPort": 80, "hostPort": 80}]}]},
    {"initContainers": [{"name": "prepare", "image": "i"}]},
    {"volumes": [{"name": "v", "hostPath": {"path": "/data"}}]},
    {"volumes": [{"name": "v", "nfs": {"server": "files", "path": "/"}}]},
    {"volumes": [{"name": "v", "csi": {"driver": "files"}}]},
]


def test_the_pods_that_are_said_to_break_restricted_are_those_that_the_server_refuses(kubectl):
    pods = [as_pods(text_of("trainjob", f"cluster.worker_patch.spec={json.dumps(each)}"))[0] for each in SPEC_PATCHES]
    for number, pod in enumerate(pods):
        pod["metadata"]["name"] = f"patch-{number}"
    done = kubectl.dry_run(yaml.safe_dump_all(pods))
    refused = [int(number) for number in re.findall(r'"patch-(\d+)" is forbidden: violates PodSecurity', done.stderr)]
    assert refused == [number for number, pod in enumerate(pods) if breaches(pod["spec"])]
    assert done.stdout.count('"kind": "Pod"') == len(pods) - len(refused) == 8


@pytest.mark.parametrize("kind", ["rayjob", "pytorchjob", "trainjob"])
def test_a_running_job_keeps_its_job_file_until_it_is_deleted_as_the_log_says(kubectl, kind):
    def apply(*overrides):
        return kubectl("apply", "--filename=-", input=text_of(kind, TEAM, "name=kept", *overrides))

    def job_file():
        return kubectl.get("configmap", "kept-raytrain-job", "--namespace=team")["data"]["job.yaml"]

    assert kubectl("create", "--filename=-", input=text_of(kind, TEAM, "name=kept")).returncode == 0
    again = kubectl("create", "--filename=-", input=text_of(kind, TEAM, "name=kept", "parallel.workers=2"))
    assert not again.stdout and again.stderr.count("AlreadyExists") == len(objects_of(kind))
    assert "immutable" in apply("train.learning_rate=0.5").stderr and "learning_rate" not in job_file()
    container = pod_templates(objects_of(kind, TEAM, "name=kept"))[0]["spec"]["containers"][0]
    _, *deleting = shlex.split(environment(container)["RAYTRAIN_HOW_TO_DELETE"])
    assert kubectl(*deleting).stdout.count("deleted") == len(objects_of(kind))
    assert apply("train.learning_rate=0.5").returncode == 0 and "learning_rate" in job_file()
    kubectl(*deleting).check_returncode()


@pytest.mark.release
def test_a_trainjob_retries_a_failure_and_counts_no_eviction_under_the_real_job_controller(kubectl):
    """The test writes the pods' statuses, as the kubelet would."""
    job_set = job_set_of(objects_of("trainjob"))
    disruption = [{"type": "DisruptionTarget", "status": "True"}]
    cases = [
        (1, [], "RestartJobSet"),
        (137, [], "RestartJobSet"),
        (2, [], "FailJobSet"),
        (3, [], "FailJobSet"),
        (3, disruption, "FailJobSet"),
        (130, [], "RestartJobSetAndIgnoreMaxRestarts"),
        (137, disruption, "RestartJobSetAndIgnoreMaxRestarts"),
    ]

    def action_after(name, code, conditions):
        spec = job_set["replicatedJobs"][0]["template"]["spec"] | {"completionMode": "Indexed", "completions": 1}
        job = {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": name}, "spec": spec}
        kubectl("create", "--filename=-", input=json.dumps(job)).check_returncode()
        wait_until(lambda: kubectl.get("pods", f"--selector=job-name={name}")["items"], 120)
        (pod,) = kubectl.get("pods", f"--selector=job-name={name}")["items"]
        container = {"name": "node", "state": {"terminated": {"exitCode": code}}}
        status = {"status": {"phase": "Failed", "conditions": conditions, "containerStatuses": [container]}}
        patch = ["--subresource=status", "--type=merge", "--patch", json.dumps(status)]
        kubectl("patch", "pod", pod["metadata"]["name"], *patch).check_returncode()
        kubectl("wait", "--for=condition=Failed", f"job/{name}", "--timeout=60s").check_returncode()
        (failed,) = (each for each in kubectl.get("job", name)["status"]["conditions"] if each["type"] == "Failed")
        return job_set_action(job_set, failed)

    with job_controller(kubectl):
        actions = [action_after(f"case-{number}", *case[:2]) for number, case in enumerate(cases)]
    assert actions == [action for *_, action in cases]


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

    def created_by_the_step(*overrides):
        pipeline = next(yaml.safe_load_all(text_of("pipeline", TEAM, f"cluster.pipeline.train={kind}", *overrides)))
        return json.loads(arguments(pipeline, "train")["objects"])

    def step(*overrides):
        command = [sys.executable, "-W", "ignore", "-c", _STEP, json.dumps(created_by_the_step(*overrides))]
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

    config_map = ["configmap", "notes-raytrain-job", "--namespace=team"]
    kubectl("patch", *config_map, "--patch", '{"immutable": true}').check_returncode()  # as a manifest leaves it
    assert "`kubectl delete configmap notes-raytrain-job -n team`" in step()[0].stderr.read()
    kubectl("delete", *config_map).check_returncode()
