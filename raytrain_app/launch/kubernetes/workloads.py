"""A RayJob or PyTorchJob, created through the Kubernetes API and waited for."""

import hashlib
import json
import signal
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from kubernetes import client, config
from urllib3.exceptions import HTTPError

from raytrain_app.errors import RunError, first_line
from raytrain_app.launch.kubernetes.deployment import Object

_CHECKSUM = "raytrain/checksum"
_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_POLL_SECONDS = 2
_SECONDS_TO_RECONNECT = 600
_SECONDS_TO_ANSWER = 60


def run_to_completion(config_map: Object, manifest: Object) -> None:
    """Creates the workload, or adopts one that is still running, and waits. Ending this step deletes the workload."""
    config.load_config()
    own_namespace = _OWN_NAMESPACE.read_text().strip() if _OWN_NAMESPACE.exists() else "default"
    workload = _Workload(manifest, manifest["metadata"].get("namespace", own_namespace))
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        workload.start(config_map)
        try:
            workload.wait()
        except KeyboardInterrupt:
            workload.call("delete")
            raise
    except client.ApiException as error:
        raise RunError(
            f"Kubernetes refused {workload} ({error.reason}: {str(error.body)[:500]}). Its operator must be installed, "
            f"and the pipeline's service account must be allowed to manage {workload.plural} and configmaps."
        ) from None


@dataclass
class _Workload:
    manifest: Object
    namespace: str

    def __str__(self) -> str:
        return f"the {self.manifest['kind']} {self.namespace}/{self.manifest['metadata']['name']}"

    @property
    def plural(self) -> str:
        return f"{self.manifest['kind'].lower()}s"

    def call(self, verb: str) -> Object | None:
        """Gets, creates or deletes the workload through the API. Returns None if it does not exist."""
        method = getattr(client.CustomObjectsApi(), f"{verb}_namespaced_custom_object")
        subject = self.manifest if verb == "create" else self.manifest["metadata"]["name"]
        try:
            place = (*self.manifest["apiVersion"].split("/"), self.namespace, self.plural)
            return method(*place, subject, _request_timeout=_SECONDS_TO_ANSWER)
        except client.ApiException as error:
            if error.status == 404 and verb != "create":
                return None
            raise

    def start(self, config_map: Object) -> None:
        checksum = hashlib.sha256(json.dumps([config_map, self.manifest]).encode()).hexdigest()[:16]
        self.manifest["metadata"].setdefault("annotations", {})[_CHECKSUM] = checksum
        found = self.call("get")
        if found:
            if _outcome(found) is None and "deletionTimestamp" not in found["metadata"]:
                if found["metadata"].get("annotations", {}).get(_CHECKSUM) == checksum:
                    return
                raise RunError(f"name: {self} is running another job; wait for it, delete it, or use another name.")
            self.call("delete")
            deadline = time.monotonic() + _SECONDS_TO_RECONNECT
            while self.call("get") and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)
        try:
            client.CoreV1Api().create_namespaced_config_map(self.namespace, config_map)
        except client.ApiException as error:
            if error.status != 409:
                raise
            self._replace(config_map)
        self.call("create")

    def _replace(self, config_map: Object) -> None:
        name = config_map["metadata"]["name"]
        try:
            client.CoreV1Api().replace_namespaced_config_map(name, self.namespace, config_map)
        except client.ApiException as error:
            if "immutable" not in str(error.body):
                raise
            raise RunError(
                f"name: a manifest for this run has left its job file in the cluster. Once that job has ended, run "
                f"`kubectl delete configmap {name} -n {self.namespace}`, and run the pipeline again."
            ) from None

    def wait(self) -> None:
        print(f"Waiting for {self}. Its pods have the training log.", file=sys.stderr, flush=True)
        last_contact = time.monotonic()
        outcome = None
        while outcome is None:
            time.sleep(_POLL_SECONDS)
            try:
                found = self.call("get")
                last_contact = time.monotonic()
                outcome = _outcome(found) if found else "it was deleted"
            except (client.ApiException, HTTPError) as error:
                if time.monotonic() - last_contact > _SECONDS_TO_RECONNECT:
                    raise RunError(f"Lost sight of {self} ({first_line(error)}); run the pipeline again.") from None
        if outcome is not True:
            raise RunError(f"Training as {self} failed: {outcome}")


def _outcome(workload: Object) -> bool | str | None:
    """Returns None while the workload runs, True if it succeeded, and otherwise the cause of its failure."""
    status = workload.get("status", {})
    if status.get("jobDeploymentStatus") in ("Complete", "Failed", "ValidationFailed"):
        if status.get("jobStatus") == "SUCCEEDED":
            return True
        if status.get("jobStatus") == "STOPPED":
            return "the run was stopped, or the job is invalid; the submitter pod's log says which"
        return status.get("message") or status.get("jobStatus") or "no cause"
    for condition in status.get("conditions", []):
        if condition["type"] in ("Succeeded", "Failed") and condition["status"] == "True":
            if condition["type"] == "Succeeded":
                return True
            return condition.get("message") or "no cause"
    return None
