"""What KubeRay, Kubeflow and the kubelet make of a manifest, going by their source. No operator runs."""

import re
import shlex
import signal
import subprocess
import time

import psutil
import yaml

from tests.support import storage
from tests.support.cluster import FORKING_RAY

SECRETS = {"s3": storage.KEYS}


class Pod:
    def __init__(self, network, objects, template):
        self.spec, self.container = template["spec"], template["spec"]["containers"][0]
        config_maps = {each["metadata"]["name"]: each["data"] for each in objects if each["kind"] == "ConfigMap"}
        volumes, files = {volume["name"]: volume for volume in self.spec.get("volumes", [])}, {}
        for mount in self.container.get("volumeMounts", []):
            if source := volumes[mount["name"]].get("configMap"):
                files |= {f"{mount['mountPath']}/{name}": text for name, text in config_maps[source["name"]].items()}
        self.host = network.add_host(files)

    def start(self, command, **added):
        env = dict.fromkeys(storage.KEYS, "") | environment(self.container) | added
        self.running = self.host.start([expanded(word, env) for word in command], **env)
        return self.running

    def terminate(self):
        """SIGTERM to the first process alone. Returns its exit code, if it ends within the grace period."""
        (first,) = psutil.Process(self.running.process.pid).children()
        first.send_signal(signal.SIGTERM)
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
    """One attempt: a cluster, and the pod that submits to it."""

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
        address = f"--address http://{self.head.host.name}:8265 --submission-id try-{time.time_ns()}"
        command = ["bash", "-c", "--", f"ray job submit {address} -- {spec['entrypoint']} ;"]
        self.log = self.submitter.start(command, PYTHONUNBUFFERED="1", **self._auth)

    def add_worker(self):
        self.workers.append(self._node(self._group, self.head.host.name, [f"--address={self.head.host.name}:6379"]))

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
        command = f"ulimit -n 65536; {shlex.join(FORKING_RAY)} start --block {' '.join(flags)}"
        pod.start(["bash", "-c", "--", command], RAY_ADDRESS=f"{head}:6379", **self._auth)
        return pod


def torchrun_pods(network, manifest):
    """Of a PyTorchJob or a TrainJob, started. The first is the master."""
    objects = list(yaml.safe_load_all(manifest))
    spec = objects[-1]["spec"]
    if is_pytorchjob := objects[-1]["kind"] == "PyTorchJob":
        roles, each = spec["pytorchReplicaSpecs"], spec["nprocPerNode"]
        templates = [roles[role]["template"] for role in ("Master", "Worker") for _ in range(roles[role]["replicas"])]
    else:
        (runtime,) = (
            o for o in objects if (o["kind"], o["metadata"]["name"]) == ("TrainingRuntime", spec["runtimeRef"]["name"])
        )
        (job,) = runtime["spec"]["template"]["spec"]["replicatedJobs"]
        templates, each = (
            [job["template"]["spec"]["template"]] * spec["trainer"]["numNodes"],
            spec["trainer"]["numProcPerNode"],
        )
    pods = [Pod(network, objects, template) for template in templates]
    for rank, pod in enumerate(pods):
        master = {"MASTER_ADDR": pods[0].host.name, "MASTER_PORT": 23456}
        options = master | {"NNODES": len(pods), "NPROC_PER_NODE": each, "NODE_RANK": rank}
        env = {f"PET_{name}": value for name, value in options.items()}
        env |= master | {"RANK": rank, "WORLD_SIZE": len(pods) * int(each)} if is_pytorchjob else {}
        pod.start(pod.container["command"], **{name: str(value) for name, value in env.items()})
    return pods
