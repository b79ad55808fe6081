"""The `restricted` Pod Security Standard, which raytrain's pods meet until a patch changes them.

A namespace that enforces it accepts the job's object and refuses only the pods, so the job waits with no error.
"""

from collections.abc import Iterator

from raytrain_app.launch.kubernetes.deployment import Object

_VOLUMES = {
    *("configMap", "csi", "downwardAPI", "emptyDir", "ephemeral", "image"),
    *("persistentVolumeClaim", "projected", "secret"),
}
_SYSCTLS = {
    "kernel.shm_rmid_forced",
    *(f"net.ipv4.ip_{name}" for name in ("local_port_range", "local_reserved_ports", "unprivileged_port_start")),
    *(f"net.ipv4.tcp_keepalive_{name}" for name in ("time", "intvl", "probes")),
    *(f"net.ipv4.{name}" for name in ("ping_group_range", "tcp_syncookies", "tcp_fin_timeout", "tcp_rmem", "tcp_wmem")),
}
_CONFINED = ("RuntimeDefault", "Localhost")
_SELINUX_TYPES = (None, "", "container_t", "container_init_t", "container_kvm_t", "container_engine_t")


def breaches(pod: Object) -> list[str]:
    """Returns the fields of a pod's spec that the standard forbids, or that it requires and the pod lacks."""
    security = pod.get("securityContext", {})
    found = [name for name in ("hostNetwork", "hostPID", "hostIPC") if pod.get(name)]
    for volume in pod.get("volumes", []):
        found += [f"a volume of type {kind}" for kind in volume if kind not in ("name", *_VOLUMES)]
    found += [f"the sysctl {each['name']}" for each in security.get("sysctls", []) if each["name"] not in _SYSCTLS]
    found += _forbidden_values(security)
    for container in (*pod["containers"], *pod.get("initContainers", [])):
        found += [f"{breach} in {container['name']}" for breach in _container_breaches(container, security)]
    return found


def _container_breaches(container: Object, of_pod: Object) -> Iterator[str]:
    security = container.get("securityContext", {})
    capabilities = security.get("capabilities", {})
    yield from _forbidden_values(security)
    yield from (f"the capability {name}" for name in capabilities.get("add", []) if name != "NET_BIND_SERVICE")
    if any(port.get("hostPort") for port in container.get("ports", [])):
        yield "a hostPort"
    required = {
        "capabilities.drop: [ALL]": "ALL" in capabilities.get("drop", []),
        "allowPrivilegeEscalation: false": security.get("allowPrivilegeEscalation") is False,
        "runAsNonRoot": "runAsNonRoot" in of_pod | security,
        "seccompProfile": "seccompProfile" in of_pod | security,
    }
    yield from (f"no {name}" for name, is_there in required.items() if not is_there)


def _forbidden_values(security: Object) -> list[str]:
    """Checks the fields of a security context, whether it is a pod's or a container's."""
    selinux = security.get("seLinuxOptions", {})
    is_forbidden = {
        "privileged": security.get("privileged"),
        "runAsUser: 0": security.get("runAsUser") == 0,
        "runAsNonRoot: false": security.get("runAsNonRoot") is False,
        "procMount": security.get("procMount", "Default") != "Default",
        "seLinuxOptions": selinux.get("user") or selinux.get("role") or selinux.get("type") not in _SELINUX_TYPES,
    }
    for name in ("seccompProfile", "appArmorProfile"):
        is_forbidden[f"an unconfined {name}"] = name in security and security[name].get("type") not in _CONFINED
    return [name for name, holds in is_forbidden.items() if holds]
