"""The user's patch, merged into a pod template, and the rules that the result has to keep."""

import re
from typing import Any

from raytrain_app.job.errors import JobError
from raytrain_app.launch.kubernetes.deployment import Object, present

_MERGED_BY = dict.fromkeys(("containers", "initContainers", "env", "volumes", "imagePullSecrets", "ports"), "name")
_MERGED_BY["volumeMounts"] = "mountPath"
_ADDED_TO = ("envFrom",)
_UNITS = {"": 1, "m": 1e-3, "k": 1e3, "M": 1e6, "G": 1e9, "T": 1e12, "Ki": 2**10, "Mi": 2**20, "Gi": 2**30, "Ti": 2**40}


def patched(template: Object, patch: Object, key: str, reserved: str) -> Object:
    """Mappings merge, null deletes, and lists merge by name. A container without a name is raytrain's own.

    `reserved` matches the variables that the operator sets or forbids.
    """
    if stray := next((name for name in patch if name not in ("metadata", "spec")), None):
        raise JobError(f"{key}.{stray}: a pod template has only metadata and spec; did you mean spec.{stray}?")
    ours = template["spec"]["containers"][0]
    try:
        result = _merged(template, patch, "", ours["name"])
        _check(result["spec"], template["spec"], key, reserved)
    except (AttributeError, KeyError, TypeError, IndexError, ValueError):
        raise JobError(
            f"{key}: this does not have a pod template's shape; write it as in "
            "{spec: {nodeSelector: {pool: gpu}, containers: [{env: [{name: A, value: b}]}]}}."
        ) from None
    return result


def _merged(base: Any, patch: Any, field: str, our_name: str) -> Any:
    if isinstance(patch, dict):
        merged = (base or {}) | {name: _merged((base or {}).get(name), patch[name], name, our_name) for name in patch}
        return {name: value for name, value in merged.items() if value is not None}
    if patch is None or field not in (*_MERGED_BY, *_ADDED_TO):
        return patch
    if field in _ADDED_TO:
        return (base or []) + patch
    by = _MERGED_BY[field]
    items = {item[by]: item for item in base or []}
    for item in patch:
        name = item.get(by, our_name if field == "containers" else object())
        # A variable or volume has one source, so a new one replaces the old.
        items[name] = _merged(items.get(name) if field == "containers" else None, item, "", our_name)
    return list(items.values())


def _check(spec: Object, unpatched: Object, key: str, reserved: str) -> None:
    ours, before = spec["containers"][0], unpatched["containers"][0]
    if any(ours.get(field) != before.get(field) for field in ("command", "args")):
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
        if mount := next((each for each in container.get("volumeMounts", []) if each["name"] not in volumes), None):
            raise JobError(f"{key}: {mount['name']} is mounted but is not a volume; add it to spec.volumes.")
    given = {variable["name"] for variable in before.get("env", [])}
    for name in (variable["name"] for variable in ours.get("env", [])):
        if re.fullmatch(reserved, name):
            raise JobError(f"{'cluster.env' if name in given else key}: {name} is the operator's to set; take it out.")
    texts = [*spec.get("nodeSelector", {}).values(), *(each["mountPath"] for each in ours.get("volumeMounts", []))]
    if (value := next((each for each in texts if not isinstance(each, str)), None)) is not None:
        raise JobError(f"{key}: Kubernetes takes only text where this has {value!r}; put it in quotes.")
    if not all(isinstance(each, dict) for each in spec.get("tolerations", [])):
        raise TypeError
    ours["resources"] = _paired(ours["resources"], before["resources"]["limits"])


def _paired(resources: Object, before: Object) -> Object:
    """Where a patch changes or deletes only a limit or only its request, the other follows, or the pod is invalid."""
    requests, limits = (dict(resources.get(kind, {})) for kind in ("requests", "limits"))
    for name, amount in before.items():
        if requests.get(name) == amount and (name in limits or "/" in name):  # a CPU's request needs no limit
            requests[name] = limits.get(name)
        elif limits.get(name) == amount and name in requests:
            limits[name] = requests[name] if "/" in name else max(requests[name], amount, key=_number)
    return resources | {"requests": present(requests), "limits": limits}


def _number(quantity: object) -> float:
    digits = str(quantity).rstrip("mkKMGTi")
    return float(digits) * _UNITS[str(quantity).removeprefix(digits)]
