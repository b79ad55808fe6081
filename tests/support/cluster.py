"""A command running in the background, and a Ray cluster of several nodes on loopback."""

import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from raytrain_app.launch.ray.local.session import private_environment
from tests.support.commands import COMMAND, Background, Marked, free_port, wait_until

RAY = Path(sys.executable).with_name("ray")
FORKING_RAY = [sys.executable, "-P", str(Path(__file__).with_name("forking.py"))]
# As ray.cluster_utils adds a node. `ray start --address` would have Ray listen beyond loopback.
_NODE = """
import signal, sys
from tests.support.forking import forking_python

sys.executable = forking_python()
from ray._private.node import Node
from ray._private.parameter import RayParams

ports = {"min_worker_port": 0, "max_worker_port": 0, "dashboard_agent_listen_port": 0}
node = Node(RayParams(gcs_address=sys.argv[1], num_cpus=1, object_store_memory=100 << 20, **ports), head=False)
print("This command will now block", flush=True)
signal.pause()
"""


def workers_of(marked):
    found = []
    for process in marked.processes():
        with suppress(psutil.Error):
            if "RayTrainWorker" in " ".join(process.cmdline()):
                found.append(process)
    return found


class Running(Background):
    """`raytrain train`."""

    def __init__(self, folder, *arguments, **env):
        super().__init__([*COMMAND, "train", *arguments], folder / "stderr", **env)


class Cluster:
    """Its head takes no training work."""

    def __init__(self, folder, scratch):
        (folder / "ray_bootstrap_config.yaml").write_text("{}\n")  # or the head asks the cloud where it is
        self._folder, self._scratch, self.nodes = folder, scratch, []
        self.address = f"127.0.0.1:{free_port()}"
        self.env = private_environment() | {
            "HOME": str(folder),
            "HF_HOME": os.path.expanduser(os.environ["HF_HOME"]),  # noqa: PTH111
            "RAY_USAGE_STATS_REPORT_URL": f"http://127.0.0.1:{free_port()}",
        }

    def start_head(self):
        options = ["--head", f"--port={self.address.partition(':')[2]}", f"--temp-dir={self._scratch}", "--num-cpus=0"]
        self._start([*FORKING_RAY, "start", "--block", *options, "--include-dashboard=false", "--disable-usage-stats"])
        self.env["RAY_ADDRESS"] = self.address

    def add_node(self, wrapper=()):
        """One CPU, with a disk cache of its own."""
        return self._start([*wrapper, sys.executable, "-c", _NODE, self.address])

    def _start(self, command):
        name = f"node{len(self.nodes)}"
        marked, log = (
            Marked(**self.env, XDG_CACHE_HOME=str(self._folder / name), TMPDIR=self._scratch),
            self._folder / f"{name}.log",
        )
        with log.open("w") as output:
            process = subprocess.Popen(command, env=marked.env, stdout=output, stderr=output)
        self.nodes.append((marked, process))
        wait_until(lambda: "This command will now block" in log.read_text() or process.poll() is not None)
        assert process.poll() is None, log.read_text()
        return marked


@contextmanager
def cluster(folder):
    folder.mkdir()
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as scratch:
        started = Cluster(folder, scratch)
        try:
            started.start_head()
            yield started
        finally:
            for marked, process in reversed(started.nodes):
                marked.kill()
                process.wait()
