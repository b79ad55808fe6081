"""The parts that all kinds of manifest share: the job's name in Kubernetes, its nodes and its ConfigMap."""

import base64
import math
import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from raytrain_app.config import yaml_text
from raytrain_app.config.loading import MAX_JOB_BYTES
from raytrain_app.config.schema.job import ClusterSection, Job
from raytrain_app.config.tpus import Slice
from raytrain_app.errors import JobError, counted
from raytrain_app.launch.kubernetes.devices import DEFAULTS, check_gpu_keys, tpu_slice_of
from raytrain_app.launch.kubernetes.sizes import PodSizes
from raytrain_app.launch.pod.error_log import ERROR_LOG
from raytrain_app.launch.portable_job import portable_settings, without_data
from raytrain_app.launch.submit.modules import INSTALL_INSTEAD, users_modules, zipped
from raytrain_app.planning.choices import choose_workers_per_node
from raytrain_app.reporting.events import Report
from raytrain_app.run.status import HOW_TO_DELETE
from raytrain_app.storage.location import Location

Object = dict[str, Any]

JOB_FOLDER = "/etc/raytrain"
MODULES_FILE = "modules.zip"
MODULES_VARIABLE = "RAYTRAIN_MODULES"  # holds that file for a pipeline's steps, which have no ConfigMap
# A pipeline passes the file in base64 as one argument or variable, and Linux allows those 128 KiB.
MAX_ZIPPED_MODULE_BYTES = 64 << 10

_CACHE_VARIABLES = ("XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE")
_ERRORS_FOLDER = ".raytrain-errors"
_LONGEST_NAME = 47  # KubeRay's limit for a RayJob, which also leaves room for Kubeflow's pod names


@dataclass(frozen=True)
class Deployment:
    """A job with its pods counted and sized."""

    job: Job  # with its device and workers resolved
    name: str
    per_node: int  # workers on each node
    min_nodes: int
    max_nodes: int
    cpus: int  # of each node
    sizes: PodSizes
    reads_inputs: bool = True  # whether the model and the data may be read, to size the pods and check the job
    command: str = "train"
    tpus: Slice | None = None  # with a worker on each host
    modules: str = ""  # the user's, as a zip file in base64
    trials: tuple[Job, ...] = ()  # of a sweep
    sweep_file: str = ""  # the text that lists those trials, which the pods get in place of a job file

    @classmethod
    def of(cls, job: Job, in_one_pod: bool = False, planned: bool = True) -> "Deployment":
        cluster = job.cluster
        parallel = job.parallel
        if cluster.image is None:
            raise JobError(
                "cluster.image: missing; give an image built from kuberay/Dockerfile, as cluster.image=NAME."
            )
        device = "cuda" if parallel.device == "auto" else parallel.device
        tpus = tpu_slice_of(job)
        workers = tpus.hosts if tpus else parallel.workers
        if workers == "auto":  # the fewest whole nodes that the layout fits
            groups = (*parallel.group_sizes().values(), cluster.workers_per_node)
            workers = math.lcm(*(size for size in groups if isinstance(size, int)))
        least, most = workers if isinstance(workers, list) else (workers, workers)
        if in_one_pod and cluster.workers_per_node not in ("auto", most):
            raise JobError(
                f"cluster.pipeline.train: in_place has one pod for all {counted(most, 'worker')}; "
                "take out cluster.workers_per_node, or use rayjob or pytorchjob."
            )
        per_node = most if in_one_pod else choose_workers_per_node(cluster, parallel, device, least, most)
        cpus = DEFAULTS[device].cpus_per_worker * per_node if cluster.cpus == "auto" else cluster.cpus
        threads = parallel.threads
        if device == "cpu" and threads == "auto":
            # A CPU node offers Ray only one CPU for each worker, so the workers can't tell what the pod has.
            threads = max(1, cpus // per_node)
        job = job.derived(parallel={"device": device, "workers": workers, "threads": threads})
        check_gpu_keys(job)
        job = _with_model_cache(job)
        return cls(
            job=job,
            name=_object_name(job.name),
            per_node=per_node,
            min_nodes=math.ceil(least / per_node),
            max_nodes=most // per_node,
            cpus=cpus,
            sizes=PodSizes.of(job, per_node, planned),
            reads_inputs=planned,
            tpus=tpus,
        )

    def for_check(self) -> "Deployment":
        """Returns a deployment of the same pods that runs `raytrain check` once, under a different name."""
        job = without_data(self.job).derived(parallel={"retries": 0})
        if job.cluster.server and job.sampling.server:  # whose host names the server's objects
            job = job.derived(sampling={"server": re.sub(r"^(http://[a-z0-9-]+)", r"\1-check", job.sampling.server)})
        return replace(self, job=job, name=_object_name(f"{job.name}-check"), command="check")

    def for_sweep(self, name: str, trials: Sequence[Job], sweep_file: str) -> "Deployment":
        """Returns a deployment of the same pods that runs `raytrain sweep`, under the sweep's name."""
        return replace(
            self, name=_object_name(f"{name}-sweep"), command="sweep", trials=tuple(trials), sweep_file=sweep_file
        )

    def with_users_modules(self, report: Report) -> "Deployment":
        """Returns a deployment that brings along the modules of the job's metrics, rewards, tools and environment."""
        modules = users_modules(self.job, report, self.trials)
        if not modules:
            return self
        archive = zipped(modules)
        if len(archive) > MAX_ZIPPED_MODULE_BYTES:
            largest = max(modules, key=lambda name: len(modules[name]))
            raise JobError(
                f"{largest}: your modules take {math.ceil(len(archive) / 1024):,} KiB zipped, and a manifest holds "
                f"{MAX_ZIPPED_MODULE_BYTES >> 10} KiB; {INSTALL_INSTEAD}."
            )
        return replace(self, modules=base64.b64encode(archive).decode())

    @property
    def arguments(self) -> tuple[str, ...]:
        """Returns the arguments of `python` or `torchrun`. They hold no user text, since a shell may read them."""
        return "-m", "raytrain_app", self.command, f"{JOB_FOLDER}/{self.file_name}"

    @property
    def file_name(self) -> str:
        return "sweep.yaml" if self.sweep_file else "job.yaml"

    @property
    def cluster(self) -> ClusterSection:
        return self.job.cluster

    @property
    def has_gpus(self) -> bool:
        return self.job.parallel.device == "cuda"

    @property
    def is_elastic(self) -> bool:
        return self.min_nodes < self.max_nodes

    @property
    def labels(self) -> dict[str, str]:
        return self.cluster.labels | {"raytrain/run": self.name}

    def queue(self, scheduler: str) -> str | None:
        return self.cluster.queue if self.cluster.scheduler == scheduler else None

    def object(self, api: str, kind: str, labels: dict[str, str | None] | None = None, **fields: Any) -> Object:
        all_labels = self.labels | present(labels or {})
        metadata = {"name": self.name, "namespace": self.cluster.namespace, "labels": all_labels}
        return {"apiVersion": api, "kind": kind, "metadata": present(metadata), **fields}

    def config_map(self) -> Object:
        text = self.sweep_file or yaml_text.dump(portable_settings(self.job))
        if len(text.encode()) + len(self.modules) > MAX_JOB_BYTES - 1024:
            raise JobError("data: the job is too long for a ConfigMap's 1 MiB; shorten its templates or its lists.")
        config_map = self.object("v1", "ConfigMap", data={self.file_name: text})
        if self.modules:
            config_map["binaryData"] = {MODULES_FILE: self.modules}
        config_map["metadata"]["name"] = self.config_map_name
        return config_map

    @property
    def config_map_name(self) -> str:
        return f"{self.name}-raytrain-job"

    @property
    def error_log(self) -> str:
        """Returns the file in which the pods keep the error that ended their command."""
        storage = self.job.storage
        in_the_pods = (
            Location.of(storage) if "://" in storage else Location(storage)
        )  # this machine's links don't count
        return (in_the_pods / _ERRORS_FOLDER / f"{self.name}.log").text

    def deleting_command(self, *kinds: str) -> str:
        """Returns the command that deletes the objects of these kinds, and the job file with them."""
        namespace = f" -n {self.cluster.namespace}" if self.cluster.namespace else ""
        return f"kubectl delete {','.join(kinds)},configmap -l raytrain/run={self.name}{namespace}"

    def workload_variables(self, *kinds: str) -> dict[str, str]:
        """Returns the variables by which the pods' command knows the objects that run it."""
        return {HOW_TO_DELETE: self.deleting_command(*kinds), ERROR_LOG: self.error_log}

    def describe(self) -> str:
        nodes = counted(self.max_nodes, "pod")
        if self.is_elastic:
            nodes = f"{self.min_nodes} to {nodes}"
        if self.tpus:
            workers = counted(self.tpus.chips_per_host, f"{self.cluster.tpu} chip")
        else:
            workers = counted(self.per_node, "GPU" if self.has_gpus else "worker")
        return (
            f"{self.name}: {self.command}s on {nodes} of {workers}, {counted(self.cpus, 'CPU')}, "
            f"{self.sizes.memory} of memory and {self.sizes.disk} of disk, with {self.sizes.grace:,} s of grace."
        )


def present(fields: dict[str, Any]) -> Object:
    """Returns `fields` without those that are None or empty."""
    return {name: value for name, value in fields.items() if value not in (None, [], {})}


def _with_model_cache(job: Job) -> Job:
    """Points the caches of the hub's client and of raytrain at `cluster.model_cache`."""
    cluster = job.cluster
    if cluster.model_cache is None:
        return job
    other = next((name for name in _CACHE_VARIABLES if name in cluster.env), None)
    if other:
        raise JobError(f"cluster.env.{other}: cluster.model_cache also says where models are kept; take one out.")
    return job.derived(cluster={"env": cluster.env | {"XDG_CACHE_HOME": cluster.model_cache}})


def _object_name(name: str) -> str:
    """Returns a DNS-1035 label. A name that has to be altered gets a checksum, so that no two runs share a label."""
    if len(name) <= _LONGEST_NAME and re.fullmatch(r"[a-z]([a-z0-9-]*[a-z0-9])?", name):
        return name
    stem = re.sub(r"[^a-z0-9]+", "-", name.lower()).strip("-")
    if not stem[:1].isalpha():
        stem = f"run-{stem}"
    stem = stem[: _LONGEST_NAME - 7].rstrip("-")
    checksum = zlib.crc32(name.encode()) & 0xFFFFFF
    return f"{stem}-{checksum:06x}"
