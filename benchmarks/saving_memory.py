"""The memory that saving a state of 1.2 GB to a slow S3 server takes, beyond the staged copy. Needs minio on the PATH.

The server is MinIO on loopback, behind a relay that passes on one part of an upload at a time. Exits 1 over budget.
"""

import argparse
import multiprocessing
import os
import resource
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

from raytrain_app.backends.fsdp.optimizer import FsdpOptimizer
from raytrain_app.parallel.layout import Layout
from raytrain_app.parallel.mesh import Mesh
from raytrain_app.planning.allocator import CPU_WORKER_ENVIRONMENT, keeping_freed_memory
from raytrain_app.storage.location import Location
from raytrain_app.training.checkpoints.tensors import write_tensors
from raytrain_app.training.optim.adamw import AdamW

sys.path.append(str(Path(__file__).parents[1]))
from tests.support import storage

BUDGET = 256e6
PART_BYTES = 10 << 20


def save(uri: str, layers: int) -> tuple[int, int, float]:
    """Returns the size of the staged copy, the peak of the memory that the save adds to it, and the seconds taken."""
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    linears = [torch.nn.Linear(2048, 2048, bias=False) for _ in range(layers)]
    model = torch.nn.Sequential(torch.nn.Embedding(32768, 2048), *linears)
    mesh = Mesh.of(Layout.of(["node"], 1, "all"), torch.device("cpu"))
    fully_shard(model, mesh=mesh.parameters)
    adamw = FsdpOptimizer(model, AdamW(), weight_decay=0.0, precision="fp32", mesh=mesh)
    adamw.state()  # makes the moments, as a first step would
    staged = 3 * sum(parameter.nbytes for parameter in adamw.parameters)
    before, started = psutil.Process().memory_info().rss, time.perf_counter()

    with keeping_freed_memory("cpu"):  # as a save between steps runs
        files, error = write_tensors(adamw.state(copy=True), Location.of(uri), dist.group.WORLD)
    seconds = time.perf_counter() - started
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    stored = sum(info.size for info in Location.of(uri).listing().values())
    assert error is None and stored == sum(size for size, _ in files.values()) > staged
    return staged, peak - before - staged, seconds


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--speed", type=float, default=25, help="of the server, in MB/s")
    options.add_argument("--layers", type=int, default=8, help="each adds 50 MB to the state")
    args = options.parse_args()
    os.environ.pop("AWS_SESSION_TOKEN", None)
    os.environ.update(storage.KEYS, **CPU_WORKER_ENVIRONMENT, AWS_EC2_METADATA_DISABLED="true")
    one_at_a_time = threading.Lock()

    def slowly(method: str, path: str) -> bool:
        if "partNumber" in path:
            with one_at_a_time:
                time.sleep(PART_BYTES / (args.speed * 1e6))
        return False

    with tempfile.TemporaryDirectory() as scratch, storage.minio(Path(scratch)) as port, storage.Relay(port) as relay:
        relay.refuses = slowly
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            staged, extra, seconds = pool.apply(save, (storage.uri(relay.server_port, "state"), args.layers))
        relay.shutdown()
    print(f"== a state of {staged / 1e6:,.0f} MB took {seconds:.0f} s, and {extra / 1e6:,.0f} MB beyond its copy")
    sys.exit(extra > BUDGET)


if __name__ == "__main__":
    main()
