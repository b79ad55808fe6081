"""What KubeRay, Kubeflow and the kubelet make of a manifest. No operator runs.

This follows their source, and what KubeRay 1.7, Training Operator 1.9 and Trainer 2.3 with JobSet 0.12 were seen to do.
"""

import json
import re
import shlex
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import yaml

from tests.support import storage
from tests.support.cluster import FORKING_RAY

SECRETS = {"s3": storage.KEYS}
_READ_JOB = (
    "import os, sys, urllib.request as web; token = {'Authorization': 'Bearer ' + os.environ['RAY_AUTH_TOKEN']}; "
    "print(web.urlopen(web.Request(sys.argv[1], headers=token), timeout=20).read().decode())"
)


class Pod:
    def __init__(self, network, objects, template):
        self.spec, self.container = template["spec"], template["spec"]["containers"][0]
        config_maps = {each["metadata"]["name"]: each["data"] for each in objects if each["kind"] == "ConfigMap"}
        volumes, files = {volume["name"]: volume for volume in self.spec.get("volumes", [])}, {}
        for mount in self.container.get("volumeMounts", []):
            if source := volumes[mount["name"]].get("configMap"):
                files |= {f"{mount['mountPath']}/{name}": text for name, text in config_maps[source["name"]].items()}
        self.host = network.add_host(files)
        self.restarts = 0

    def start(self, command, **added):
        env = dict.fromkeys(storage.KEYS, "") | environment(self.container) | added
        self._started_with = [expanded(word, env) for word in command], env
        self.running = self.host.start(self._started_with[0], **env)
        return self.running

    def restart(self):
        """Starts the container again in the same pod, whose volumes stay."""
        self.restarts += 1
        self.running = self.host.start(self._started_with[0], **self._started_with[1])

    @property
    def exit_code(self):
        return self.running.process.poll()

    def signal(self):
        """SIGTERM to the first process alone."""
        with suppress(psutil.NoSuchProcess):
            for first in psutil.Process(self.running.process.pid).children():
                first.send_signal(signal.SIGTERM)

    def terminate(self):
        """Returns the exit code after SIGTERM, if the container ends within the grace period."""
        self.signal()
        return self.running.process.wait(self.spec["terminationGracePeriodSeconds"])


def environment(container):
    env = {}
    for source in container.get("envFrom", []):
        env |= SECRETS[source["secretRef"]["name"]]
    for variable in container.get("env", []):
        secret = variable.get("valueFrom", {}).get("secretKeyRef")
        env[variable["name"]] = SECRETS[secret["name"]][secret["key"]] if secret else expanded(variable["value"], env)
    return env


def expanded(text, env):
    return re.sub(r"\$\$|\$\((\w+)\)", lambda found: env.get(found[1], found[0]) if found[1] else "$", text)


class RayJob:
    """One attempt: a cluster, and the pod that submits to it.

    KubeRay retries a job whose status is FAILED or whose head was deleted, on a new cluster, and does not wait for the
    old pods. It deletes the cluster for that, on `suspend` and at the end, and stops no job first.
    """

    def __init__(self, network, manifest):
        self._network, self._objects = network, list(yaml.safe_load_all(manifest))
        spec = self._objects[-1]["spec"]
        cluster = spec["rayClusterSpec"]
        (self._group,) = cluster["workerGroupSpecs"]
        self._auth = {"RAY_AUTH_MODE": cluster["authOptions"]["mode"], "RAY_AUTH_TOKEN": network.token}
        self.head = self._node(cluster["headGroupSpec"], "127.0.0.1", ["--head", "--dashboard-host=0.0.0.0"])
        self.head.running.wait_for("will now block")
        self.workers = []
        for _ in range(self._group["replicas"]):
            self.add_worker()
        for worker in self.workers:
            worker.running.wait_for("will now block")
        self.submitter = Pod(network, self._objects, spec["submitterPodTemplate"])
        self._id = f"try-{time.time_ns()}"
        address = f"--address http://{self.head.host.name}:8265"
        submit = f"ray job submit {address} --no-wait --submission-id {self._id} -- {spec['entrypoint']}"
        script = f"if ! ray job status {address} {self._id} >/dev/null 2>&1 ; then {submit} ; fi ; "
        script += f"ray job logs {address} --follow {self._id}"  # which exits with 0 however the job has ended
        self.log = self.submitter.start(["bash", "-ce", "--", script], PYTHONUNBUFFERED="1", **self._auth)

    @property
    def nodes(self):
        return [pod for pod in (self.head, *self.workers) if pod.exit_code is None]

    def add_worker(self):
        self.workers.append(self._node(self._group, self.head.host.name, [f"--address={self.head.host.name}:6379"]))

    def job_status(self):
        """Returns the JOB STATUS that kubectl would show, once the submitter has ended."""
        self.log.process.wait(600)
        url = f"http://{self.head.host.ip}:8265/api/jobs/{self._id}"
        return json.loads(self._network.run([sys.executable, "-c", _READ_JOB, url], **self._auth).stdout)["status"]

    def probe_submitter(self):
        """Runs the submitter's liveness probe on its host, and returns the exit code. A timeout counts as failure."""
        command = self.submitter.container["livenessProbe"]["exec"]["command"]
        running = self.submitter.host.start(command, RAY_DASHBOARD_ADDRESS=f"{self.head.host.name}:8265")
        try:
            return running.process.wait(60)
        except subprocess.TimeoutExpired:
            return 1

    def destroy(self):
        for pod in (*self.workers, self.head, self.submitter):
            pod.running.kill()

    def _node(self, group, head, flags):
        pod = Pod(self._network, self._objects, group["template"])
        limits = pod.container["resources"]["limits"]
        given = {"num-cpus": limits["cpu"], "memory": int(limits["memory"].removesuffix("Gi")) << 30}
        flags += [f"--{name}={value}" for name, value in (given | group["rayStartParams"]).items()]
        ray_start = f"{shlex.join(FORKING_RAY)} start --block {' '.join(flags)}"
        command = ["bash", "-c", "--", f"ulimit -n 65536; {ray_start}"]
        if group["template"]["metadata"]["annotations"].get("ray.io/overwrite-container-cmd") == "true":
            command = pod.container["command"]
        pod.start(command, RAY_ADDRESS=f"{head}:6379", KUBERAY_GEN_RAY_START_CMD=ray_start, **self._auth)
        return pod


class TorchrunJob:
    """The pods of a PyTorchJob or a TrainJob, started. The first is the master.

    A PyTorchJob replaces a deleted pod, and counts each container's restart. A TrainJob replaces all its pods when one
    has failed, if `job_set_action` says so.
    """

    def __init__(self, network, manifest):
        self._network, self._objects = network, list(yaml.safe_load_all(manifest))
        spec = self._objects[-1]["spec"]
        self._is_pytorchjob = self._objects[-1]["kind"] == "PyTorchJob"
        if self._is_pytorchjob:
            roles, self._each = spec["pytorchReplicaSpecs"], spec["nprocPerNode"]
            self._templates = [role["template"] for role in roles.values() for _ in range(role["replicas"])]
        else:
            (job,) = job_set_of(self._objects)["replicatedJobs"]
            self._templates = [job["template"]["spec"]["template"]] * spec["trainer"]["numNodes"]
            self._each = spec["trainer"]["numProcPerNode"]
        self.pods = []
        for rank in range(len(self._templates)):
            self.pods.append(self._start(rank))

    def replace_worker(self, rank):
        self.pods[rank] = self._start(rank)

    def _start(self, rank):
        pod = Pod(self._network, self._objects, self._templates[rank])
        nodes = len(self._templates)
        master = {"MASTER_ADDR": (self.pods[0] if rank else pod).host.name, "MASTER_PORT": 23456}
        options = master | {"NNODES": nodes, "NPROC_PER_NODE": self._each, "NODE_RANK": rank}
        env = {f"PET_{name}": value for name, value in options.items()}
        env |= master | {"RANK": rank, "WORLD_SIZE": nodes * int(self._each)} if self._is_pytorchjob else {}
        pod.start(pod.container["command"], **{name: str(value) for name, value in env.items()})
        return pod


def job_set_of(objects):
    """Returns the spec of the JobSet that a TrainJob's runtime describes."""
    name = objects[-1]["spec"]["runtimeRef"]["name"]
    (runtime,) = (each for each in objects if (each["kind"], each["metadata"]["name"]) == ("TrainingRuntime", name))
    return runtime["spec"]["template"]["spec"]


def job_set_action(job_set, failed):
    """Returns what JobSet does about a Job with this Failed condition. Only RestartJobSet uses up a retry."""
    for rule in job_set["failurePolicy"].get("rules", []):
        has_reason = failed["reason"] in rule.get("onJobFailureReasons", [failed["reason"]])
        patterns = rule.get("onJobFailureMessagePatterns", [""])
        if has_reason and any(re.search(pattern, failed["message"]) for pattern in patterns):
            return rule["action"]
    return "RestartJobSet"
