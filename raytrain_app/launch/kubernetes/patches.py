"""Merges the user's patches into a pod template or the job's object, and validates the result."""

import re
from collections.abc import Iterator
from typing import Any

from raytrain_app.errors import JobError
from raytrain_app.launch.kubernetes.deployment import Object, present
from raytrain_app.launch.kubernetes.sizes import number_of

OWN_COMMAND = "ray.io/overwrite-container-cmd"  # KubeRay then passes its `ray start` command in a variable
_MERGED_BY = dict.fromkeys(("containers", "initContainers", "env", "volumes", "imagePullSecrets", "ports"), "name")
_MERGED_BY["volumeMounts"] = "mountPath"
_NOT_FOR_JOB_PATCH = ("entrypoint", "command", "args", "template", "submitterPodTemplate")


def patched(template: Object, patch: Object, key: str, reserved: str) -> Object:
    """Returns the patched pod template. Mappings merge, null deletes, and lists merge by name.

    A container without a name is raytrain's own. `reserved` matches the variables that the operator sets or forbids.
    """
    _refuse_stray_fields(patch, key)
    main_name = template["spec"]["containers"][0]["name"]
    try:
        result = _merged(template, patch, "", main_name)
        _validate(result["spec"], template["spec"], key, reserved)
        _keep_own_command(result, template, key)
    except (AttributeError, KeyError, TypeError, IndexError, ValueError):
        raise JobError(
            f"{key}: this does not have a pod template's shape; write it as in "
            "{spec: {nodeSelector: {pool: gpu}, containers: [{env: [{name: A, value: b}]}]}}."
        ) from None
    return result


def patched_workload(workload: Object, patch: Object) -> Object:
    """Merges `cluster.job_patch` into the object that runs the job, such as the RayJob."""
    key = "cluster.job_patch"
    _refuse_stray_fields(patch, key)
    try:
        result = _merged(workload, patch, "", "")
        metadata = result["metadata"]
        is_renamed = any(metadata.get(name) != workload["metadata"].get(name) for name in ("name", "namespace"))
        commands = list(_commands_and_templates(result["spec"]))
        runs_the_same = commands == list(_commands_and_templates(workload["spec"]))
        texts = [*metadata.get("labels", {}).values(), *metadata.get("annotations", {}).values()]
    except (AttributeError, KeyError, TypeError):
        raise JobError(
            f"{key}: this does not have a {workload['kind']}'s shape; write it as in "
            "{metadata: {annotations: {owner: me}}, spec: {activeDeadlineSeconds: 600}}."
        ) from None
    if is_renamed:
        raise JobError(f"{key}: the job's objects share a name and a namespace; set name or cluster.namespace.")
    if not runs_the_same:
        raise JobError(
            f"{key}: the command and the pod templates stay as they are; "
            "change the pods with cluster.head_patch and cluster.worker_patch."
        )
    _require_strings(texts, key)
    return result


def _commands_and_templates(value: Any) -> Iterator[Any]:
    """Yields the commands and the pod templates, at any depth."""
    entries = value.items() if isinstance(value, dict) else enumerate(value)
    for name, item in entries:
        if name in _NOT_FOR_JOB_PATCH:
            yield item
        elif isinstance(item, dict | list):
            yield from _commands_and_templates(item)


def _refuse_stray_fields(patch: Object, key: str) -> None:
    stray = next((name for name in patch if name not in ("metadata", "spec")), None)
    if stray:
        raise JobError(f"{key}.{stray}: a patch has only metadata and spec; did you mean spec.{stray}?")


def _require_strings(values: list[Any], key: str) -> None:
    value = next((item for item in values if not isinstance(item, str)), None)
    if value is not None:
        raise JobError(f"{key}: Kubernetes takes only text where this has {value!r}; put it in quotes.")


def _merged(base: Any, patch: Any, field: str, main_name: str) -> Any:
    if isinstance(patch, dict):
        base = base or {}
        merged = base | {name: _merged(base.get(name), patch[name], name, main_name) for name in patch}
        return {name: value for name, value in merged.items() if value is not None}
    if patch is None or field not in (*_MERGED_BY, "envFrom"):
        return patch
    if field == "envFrom":
        return (base or []) + patch
    merge_key = _MERGED_BY[field]
    items = {item[merge_key]: item for item in base or []}
    for item in patch:
        name = item.get(merge_key, main_name if field == "containers" else object())
        # A variable or volume has one source, so a new one replaces the old.
        old = items.get(name) if field == "containers" else None
        items[name] = _merged(old, item, "", main_name)
    return list(items.values())


def _validate(spec: Object, unpatched: Object, key: str, reserved: str) -> None:
    main = spec["containers"][0]
    before = unpatched["containers"][0]
    if any(main.get(field) != before.get(field) for field in ("command", "args")):
        raise JobError(f"{key}: raytrain's container keeps its own command; prepare things in an init container.")
    if spec.get("restartPolicy", "Never") != unpatched.get("restartPolicy", "Never"):
        raise JobError(
            f"{key}: retries depend on restartPolicy staying as it is; take it out, and set parallel.retries."
        )
    volumes = {volume["name"] for volume in spec.get("volumes", [])}
    for container in spec["containers"] + spec.get("initContainers", []):
        if not container.get("image"):
            raise JobError(
                f"{key}: the container {container['name']} has no image; give it one, or leave out its name to patch "
                "raytrain's container."
            )
        for mount in container.get("volumeMounts", []):
            if mount["name"] not in volumes:
                raise JobError(f"{key}: {mount['name']} is mounted but is not a volume; add it to spec.volumes.")
    given = {variable["name"] for variable in before.get("env", [])}
    for name in (variable["name"] for variable in main.get("env", [])):
        if re.fullmatch(reserved, name):
            raise JobError(f"{'cluster.env' if name in given else key}: {name} is the operator's to set; take it out.")
    texts = [*spec.get("nodeSelector", {}).values(), *(mount["mountPath"] for mount in main.get("volumeMounts", []))]
    _require_strings(texts, key)
    if not all(isinstance(toleration, dict) for toleration in spec.get("tolerations", [])):
        raise TypeError
    main["resources"] = _reconciled(main["resources"], before["resources"]["requests"])
    for limit in main["resources"]["limits"].values():
        number_of(limit)  # raises if the limit is not a quantity


def _keep_own_command(result: Object, unpatched: Object, key: str) -> None:
    wanted = unpatched["metadata"]["annotations"].get(OWN_COMMAND)
    if result.get("metadata", {}).get("annotations", {}).get(OWN_COMMAND) != wanted:
        raise JobError(f"{key}: raytrain's command depends on the annotation {OWN_COMMAND}; leave that as it is.")


def _reconciled(resources: Object, before: Object) -> Object:
    """Keeps requests and limits consistent where a patch changes or deletes only one, which would be invalid."""
    requests = dict(resources.get("requests", {}))
    limits = dict(resources.get("limits", {}))
    for name, amount in before.items():
        if requests.get(name) == amount and (name in limits or "/" in name):  # a CPU's request needs no limit
            requests[name] = limits.get(name)
        elif limits.get(name) == amount and name in requests:
            limits[name] = requests[name] if "/" in name else max(requests[name], amount, key=number_of)
    return resources | {"requests": present(requests), "limits": limits}
