"""Speed and memory on the CPU as each optimisation is added. Each figure is from one worker in a new process."""

import os
import resource
import tempfile
import time
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import torch
import torch.distributed as dist
import torch.nn.functional as F
from cases import job_of
from common import Timed, parser
from rivals import in_a_new_process

from raytrain_app import load_job
from raytrain_app.backends.fsdp import loading
from raytrain_app.backends.tasks import start_worker
from raytrain_app.data.batching.sampler import sampler_for
from raytrain_app.model import products
from raytrain_app.model.packed.attention import portable
from raytrain_app.planning.allocator import CPU_WORKER_ENVIRONMENT, keeping_freed_memory
from raytrain_app.planning.choices import usable_cores
from raytrain_app.prepare.run import prepare_run
from raytrain_app.run.folder import RunFolder
from raytrain_app.training.loop import accumulate_gradients
from raytrain_app.training.optim.step import Updater

LADDER = ["one example at a time", "packing", "allocator", "layers", "prefixes"]


class Quiet:
    device, node, cores = torch.device("cpu"), "here", usable_cores()

    def report(self, event: object) -> None:
        pass


def timed(job: dict, added: list[str]) -> Timed:
    if "layers" not in added:
        loading.patch_layers, products.USE_ONEDNN, portable.dropout = lambda *_: None, False, F.dropout
    with tempfile.TemporaryDirectory() as folder:
        dist.init_process_group("gloo", Path(folder, "store").as_uri(), world_size=1, rank=0)
        settings = [f"storage={folder}", f"train.share_prefixes={'auto' if 'prefixes' in added else 'false'}"]
        loaded = load_job(job, settings)
        spec = prepare_run(loaded, RunFolder.of(loaded), Quiet().report)
        updater = Updater.of(worker := start_worker(replace(spec, packed="packing" in added), Quiet()))
        order, tokens, seconds = sampler_for(loaded, spec.train.rows_by_source()), [], []
        with keeping_freed_memory("cpu") if "allocator" in added else nullcontext():
            for step in range(1, loaded.train.steps + 1):
                examples, started = spec.train.take_rows(order.rows(step)), time.perf_counter()
                updater.step(accumulate_gradients(worker, examples, step), spec.job.train.learning_rate)
                seconds.append(time.perf_counter() - started)
                tokens.append(sum(example.tokens for example in examples))
    return Timed(tokens, seconds, [], resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10)


def main() -> None:
    options = parser(__doc__)
    options.add_argument("names", nargs="*", metavar="CASE", default=["gsm8k", "gsm8k-lora", "t5"])
    options.add_argument("--steps", type=int, default=3)
    args = options.parse_args()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    for name in args.names:
        for added in (LADDER[: count + 1] for count in range(len(LADDER) - (name == "t5"))):  # T5 shares no prefixes
            with patch.dict(os.environ, CPU_WORKER_ENVIRONMENT if "allocator" in added else {}):
                found = in_a_new_process(timed, job_of(name, args.data, args.steps, on_cpu=True), added)
            print(f"{name}, {'+ ' * (len(added) > 1)}{added[-1]}: {found}", flush=True)


if __name__ == "__main__":
    main()
