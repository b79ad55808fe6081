"""Checks that pods can reach the job's storage, data and model."""

import posixpath
import re
from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath
from urllib.parse import unquote

from raytrain_app.config.schema.data import listed
from raytrain_app.config.schema.job import Job, model_locations
from raytrain_app.data.readers.finding.paths import is_on_hub
from raytrain_app.errors import JobError
from raytrain_app.launch.kubernetes.deployment import Object
from raytrain_app.launch.portable_job import is_uri, model_folders, template_file

_LOOPBACK = re.compile(r"[?&]endpoint_override=(\w+://)?(localhost|127(\.\d+){3}|0\.0\.0\.0|\[::1\])(:|&|$)", re.I)
_POD_LOCAL_VOLUMES = {"emptyDir", "ephemeral", "configMap", "secret", "projected", "downwardAPI", "image"}
_PERSISTENT_KEYS = ("storage", "cluster.pipeline.publish", "sampling.server_folder")
_CACHE = "cluster.model_cache"


def refuse_out_of_reach(job: Job, reader: Object | None, *others: Object, publishing: bool = False) -> None:
    """Raises unless the pods can reach the job's files. Only `reader` reads data; if None, `submit` sends the data."""
    for key, location in _locations(job, publishing):
        templates = (reader,) if key.startswith("data.") else (reader, *others)
        pods = [template["spec"] for template in templates if template]
        if not pods:
            continue
        if not is_uri(location):
            _check_path(key, location, pods, job.cluster.image_paths)
        elif location.startswith(("http://", "https://")):
            raise JobError(f"{key}: a web address can't be read; use object storage, such as s3://bucket/path.")
        elif _LOOPBACK.search(unquote(location)) and not all(map(_may_serve_loopback, pods)):
            raise JobError(f"{key}: in a pod, this endpoint is the pod itself; give the server's name in the cluster.")


def refuse_unshared_weights(job: Job, server: Object) -> None:
    """Raises unless the server's pod can read the model, and the weights that the workers write."""
    for key, location in _locations(job, publishing=False):
        if key in ("model.path", _CACHE, "sampling.server_folder" if job.sampling.server_folder else "storage"):
            _check_path(key, location, [server["spec"]], image_paths=())


def _locations(job: Job, publishing: bool) -> Iterator[tuple[str, str]]:
    yield "storage", job.storage
    if job.sampling.server and job.sampling.server_folder:
        yield "sampling.server_folder", job.sampling.server_folder
    if publishing and job.cluster.pipeline.publish:
        yield "cluster.pipeline.publish", job.cluster.pipeline.publish
    if job.cluster.model_cache:
        yield _CACHE, job.cluster.model_cache
    for key in ("train", "eval"):
        sources = listed(getattr(job.data, key))
        yield from ((f"data.{key}", source.path) for source in sources if not is_on_hub(source))
    for section in (job.data, *listed(job.data.train), *listed(job.data.eval)):
        if section.image_root:
            yield "data.image_root", section.image_root
    file = template_file(job)
    if file:
        yield "data.chat_template", file
    for key, location in model_locations(job).items():
        if key in model_folders(job) or is_uri(location):
            yield key, location


def _check_path(key: str, location: str, pods: Sequence[Object], image_paths: Sequence[str]) -> None:
    path = PurePosixPath(posixpath.normpath(location.removeprefix("file://")))
    volumes = [_volume_at(path, pod) for pod in pods]
    if key == _CACHE:  # each node may have its own
        if not all(volume and _POD_LOCAL_VOLUMES.isdisjoint(volume) and not volume["readOnly"] for volume in volumes):
            raise JobError(
                f"{key}: {location} is not on a volume that every pod can write and that outlives them; "
                "set cluster.volume_claim, and use a folder in cluster.volume_path."
            )
    elif key in _PERSISTENT_KEYS:
        is_shared = all(volume and volume == volumes[0] for volume in volumes)
        if not is_shared or not _POD_LOCAL_VOLUMES.isdisjoint(volumes[0]) or volumes[0]["readOnly"]:
            raise JobError(
                f"{key}: {location} is not on a volume that every pod can write and that outlives them; use object "
                "storage such as s3://bucket/runs, or set cluster.volume_claim and use a folder in cluster.volume_path."
            )
    elif not all(volumes) and not any(path.is_relative_to(folder) for folder in image_paths):
        raise JobError(
            f"{key}: a pod can't reach {location}; use object storage or the hub, or an absolute path that is in "
            "cluster.volume_path (with cluster.volume_claim set) or in the image (listed in cluster.image_paths)."
        )


def _volume_at(path: PurePosixPath, pod: Object) -> Object:
    """Returns the volume that is mounted at `path` and how it is mounted, or an empty dict."""
    mounts = [item for item in pod["containers"][0].get("volumeMounts", []) if path.is_relative_to(item["mountPath"])]
    if not mounts:
        return {}
    mount = max(mounts, key=lambda item: len(item["mountPath"]))
    volume = next(item for item in pod["volumes"] if item["name"] == mount["name"])
    inside = PurePosixPath(mount.get("subPath", ""), path.relative_to(mount["mountPath"]))
    return volume | {"name": None, "inside": inside, "readOnly": bool(mount.get("readOnly"))}


def _may_serve_loopback(pod: Object) -> bool:
    return bool(pod.get("hostNetwork") or pod.get("initContainers") or pod["containers"][1:])
