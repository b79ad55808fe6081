"""Machines made of namespaces, on a bridge that leads nowhere else. They share no disk, but a MinIO server."""

import os
import secrets
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

from tests.support import storage
from tests.support.commands import Background, needs, wait_until

BIN = Path(sys.executable).parent
PACKAGE = Path(__file__).parents[2] / "raytrain_app"

_SUBNET, _HOSTS = "10.77.0", 250
_DISK = "/srv"  # where each host has its own
_COPY = "import sys; from pyarrow import fs; fs.copy_files(*sys.argv[1:], use_threads=False)"
_BOOT = """set -e
hostname "$1"
mount --bind "$2" /srv
mount -t overlay -o lowerdir=/etc,upperdir=/srv/etc,workdir=/srv/work overlay /etc
shift 2
for hidden in /dev/shm "$@"; do mount -t tmpfs none "$hidden"; done
ip link set lo up
echo up
exec sleep infinity
"""


class Network(ExitStack):
    """The test's own commands run beside the bridge, where they see its files and the hosts."""

    def __init__(self, folder, hidden):
        super().__init__()
        can = subprocess.run(["sh", "-c", "unshare --net --mount ip link"], capture_output=True).returncode == 0
        needs(can, "root, unshare and ip")
        folder.mkdir()
        self.folder, self.hidden, self.hosts, self._started = folder, hidden, [], 0
        self.token = secrets.token_hex(16)

    def __enter__(self):
        bridge = f"ip link add br0 type bridge; ip addr add {_SUBNET}.254/24 dev br0; ip link set br0 up"
        switch = self.start(
            ["unshare", "--net", "sh", "-ec", f"{bridge}; ip link set lo up; echo up; exec sleep infinity"]
        )
        switch.wait_for("up")
        self.beside = ["nsenter", f"--target={switch.process.pid}", "--net"]
        minio = self.enter_context(storage.start_minio(self.folder / "minio", f"{_SUBNET}.254:9000", self.beside))
        self.callback(minio.kill)
        wait_until(lambda: ":9000" in self.run(["ss", "-ltn"]).stdout, 60)
        return self

    def start(self, command, **env):
        self._started += 1
        return self.enter_context(Background(command, self.folder / f"{self._started}.log", **env))

    def run(self, command, cwd=None, **env):
        command = [*self.beside, *map(str, command)]
        return subprocess.run(command, cwd=cwd, env=os.environ | env, capture_output=True, text=True, timeout=600)

    def uri(self, path):
        return storage.uri(9000, path, f"{_SUBNET}.254")

    def upload(self, source, path):
        self.run([sys.executable, "-c", _COPY, source, self.uri(path)]).check_returncode()
        return self.uri(path)

    def download(self, path):
        (target := self.folder / "downloaded" / path).mkdir(parents=True)
        self.run([sys.executable, "-c", _COPY, self.uri(path), target]).check_returncode()
        return target

    def add_host(self, files=None, has_raytrain=True):
        """`files` go in its /etc."""
        self.hosts.append(Host(self, len(self.hosts) + 1, files or {}, has_raytrain))
        return self.hosts[-1]


class Host:
    def __init__(self, network, number, files, has_raytrain):
        self._network, self.name, self.ip = network, f"host{number}", f"{_SUBNET}.{number}"
        self.disk = network.folder / self.name
        names = "".join(f"{_SUBNET}.{each} host{each}\n" for each in range(1, _HOSTS))
        etc = {"/etc/hosts": f"127.0.0.1 localhost\n{names}", "/etc/resolv.conf": "nameserver 127.0.0.1\n"}
        own = {"/home/ray_bootstrap_config.yaml": "{}\n", "/tmp/.keep": ""}  # or a head asks the cloud where it is
        for path, text in (etc | own | files).items():
            (self.disk / path[1:]).parent.mkdir(parents=True, exist_ok=True)
            (self.disk / path[1:]).write_text(text)
        (self.disk / "work").mkdir()
        hidden = [network.hidden] + [PACKAGE] * (not has_raytrain)
        holder = network.start(
            ["unshare", "--net", "--uts", "--mount", "sh", "-c", _BOOT, "sh", self.name, self.disk, *hidden]
        )
        holder.wait_for("up")
        self._inside = ["nsenter", f"--target={holder.process.pid}", "--net", "--uts", "--mount"]
        cable = f"ip link add v{number} master br0 up type veth peer name eth0 netns {holder.process.pid}"
        network.run(cable.split()).check_returncode()
        subprocess.run(
            [*self._inside, "sh", "-ec", f"ip addr add {self.ip}/24 dev eth0; ip link set eth0 up"], check=True
        )

    def start(self, command, **env):
        """As a container's first process: when that ends, so does all that it started."""
        own = {
            "PATH": f"{BIN}:{os.environ['PATH']}",
            "HOME": f"{_DISK}/home",
            "XDG_CACHE_HOME": f"{_DISK}/cache",
            "TMPDIR": f"{_DISK}/tmp",
            "HF_HOME": f"{_DISK}/hub",
            "HF_HUB_OFFLINE": "1",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9",
            "RAY_DEFAULT_OBJECT_STORE_MAX_MEMORY_BYTES": str(200 << 20),
        }
        return self._network.start([*self._inside, "unshare", "--pid", "--fork", "--mount-proc", *command], **own | env)
