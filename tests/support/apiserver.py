"""A real kube-apiserver on loopback, with the operators' resource definitions and no operator."""

import json
import os
import secrets
import shutil
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.support.commands import Background, free_port, needs, wait_until


class Kubectl:
    def __init__(self, config):
        self.config = config

    def __call__(self, *arguments, input=None):
        command = ["kubectl", f"--kubeconfig={self.config}", f"--cache-dir={self.config.parent / 'cache'}", *arguments]
        return subprocess.run(command, input=input, capture_output=True, text=True, timeout=120)

    def get(self, *arguments):
        done = self("get", *arguments, "--output=json")
        return None if done.returncode else json.loads(done.stdout)

    def dry_run(self, text):
        return self("create", "--dry-run=server", "--validate=strict", "--output=json", "--filename=-", input=text)


@contextmanager
def apiserver(folder):
    """Its namespace `team` enforces the restricted Pod Security Standard."""
    needs(all(map(shutil.which, ("kube-apiserver", "kubectl", "etcd"))), "kube-apiserver, kubectl and etcd on the PATH")
    definitions = Path(os.environ.get("RAYTRAIN_CRDS", "missing"))
    needs(definitions.is_dir(), "a folder of KubeRay's and Kubeflow's CRDs in RAYTRAIN_CRDS")
    token, port = secrets.token_hex(16), free_port()
    store, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    (folder / "tokens").write_text(f"{token},admin,1,system:masters\n")
    subprocess.run(["openssl", "genrsa", "-out", folder / "key", "2048"], check=True, capture_output=True)
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": "test",
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "clusters": [
            {"name": "test", "cluster": {"server": f"https://127.0.0.1:{port}", "insecure-skip-tls-verify": True}}
        ],
        "users": [{"name": "test", "user": {"token": token}}],
    }
    (folder / "config").write_text(json.dumps(config))
    etcd = {"data-dir": folder / "etcd", "listen-client-urls": store, "advertise-client-urls": store}
    etcd |= {"listen-peer-urls": peer, "initial-advertise-peer-urls": peer, "initial-cluster": f"default={peer}"}
    server = {
        "etcd-servers": store,
        "bind-address": "127.0.0.1",
        "advertise-address": "127.0.0.1",
        "secure-port": port,
        "endpoint-reconciler-type": "none",
        "disable-admission-plugins": "ServiceAccount",
        "allow-privileged": "true",
        "cert-dir": folder / "certificates",
        "token-auth-file": folder / "tokens",
        "service-account-issuer": "test",
        "service-account-key-file": folder / "key",
        "service-account-signing-key-file": folder / "key",
    }
    with ExitStack() as stack:
        for program, flags in (("etcd", etcd), ("kube-apiserver", server)):
            command = [program, *(f"--{name}={value}" for name, value in flags.items())]
            stack.callback(Background(command, folder / f"{program}.log").kill)
        kubectl = Kubectl(folder / "config")
        wait_until(lambda: kubectl("get", "--raw=/readyz").returncode == 0, 180)
        kubectl("apply", "--server-side", f"--filename={definitions}").check_returncode()
        wait_until(lambda: kubectl("wait", "--for=condition=Established", "crd", "--all").returncode == 0, 180)
        kubectl("create", "namespace", "team").check_returncode()
        kubectl("label", "namespace", "team", "pod-security.kubernetes.io/enforce=restricted").check_returncode()
        yield kubectl


def job_controller(kubectl):
    """Starts Kubernetes' own controller of Jobs. It makes their pods, which no kubelet runs."""
    needs(shutil.which("kube-controller-manager"), "kube-controller-manager on the PATH")
    flags = [f"--kubeconfig={kubectl.config}", "--controllers=job", "--leader-elect=false", "--secure-port=0"]
    return Background(["kube-controller-manager", *flags], kubectl.config.parent / "controller.log")
