"""Memory per worker, on models of real size. Run with -s for the figures."""

import os
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

from raytrain_app.backends.tasks import start_worker
from raytrain_app.parallel.sharding import local_shard
from raytrain_app.planning.allocator import keeping_freed_memory
from raytrain_app.training.export.from_workers import export
from raytrain_app.training.metrics.history import History
from tests.support.jobs import LORA, job_dict, spec_of, token_rows
from tests.support.models import save_model
from tests.support.ranks import close_pools, on_ranks

pytestmark = pytest.mark.skipif(not Path("/proc/self/statm").exists(), reason="reads Linux's /proc")
MB = 1e6


@pytest.fixture(autouse=True)
def fresh_processes():
    """Memory that an earlier test freed would be reused without showing."""
    close_pools()
    yield
    close_pools()


def private_bytes():
    """Resident and not backed by a file."""
    _, resident, shared = map(int, Path("/proc/self/statm").read_text().split()[:3])
    return (resident - shared) * os.sysconf("SC_PAGE_SIZE")


@contextmanager
def peak_rise(rises, name):
    start, done = private_bytes(), threading.Event()
    rises[name] = 0

    def watch():
        while not done.wait(0.001):
            rises[name] = max(rises[name], private_bytes() - start)

    watcher = threading.Thread(target=watch)
    watcher.start()
    yield
    done.set()
    watcher.join()


def _load(spec, host, rises):
    spec.train.lengths()  # pyarrow imports pandas when it first makes an array, which takes 40 MB
    with peak_rise(rises, "load"):
        return start_worker(spec, host)


def _load_and_export(spec, host):
    rises = {}
    worker = _load(spec, host, rises)
    with keeping_freed_memory("cpu"):  # as the loop does in between
        pass
    with peak_rise(rises, "export"):
        export(worker, History.of(worker.job, {}, [{"tokens": 1, "loss": 1.0}]))
    return rises, sum(local_shard(parameter).nbytes for parameter in worker.engine.root.parameters())


@pytest.fixture(scope="module")
def big_model(tmp_path_factory):
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 16, "vocab_size": 16000}
    folder = tmp_path_factory.mktemp("big")
    yield save_model(folder, "llama", num_attention_heads=16, num_key_value_heads=16, **sizes)
    (folder / "model.safetensors").unlink()


@pytest.mark.cases(ci=1)
@pytest.mark.parametrize("method", [[], [LORA]], ids=["full", "lora"])
def test_loading_and_exporting_take_a_shard_and_two_units_at_most(big_model, tmp_path, method):
    size, unit = Path(big_model, "model.safetensors").stat().st_size, 4 * (4 * 1024**2 + 3 * 1024 * 4096)
    spec = spec_of(job_dict(tmp_path, big_model, token_rows()), *method)
    ranks = on_ranks(4, _load_and_export, spec)

    exported = Path(spec.folder.model, "model.safetensors")
    assert exported.stat().st_size == pytest.approx(size, rel=1e-4) and size > 1e9
    exported.unlink()
    for rises, shard in ranks:
        print(
            f"model {size / MB:.0f} MB, bound {(shard + 2 * unit) / MB:.0f}:",
            {k: round(v / MB) for k, v in rises.items()},
        )
        assert shard == pytest.approx(size / 4, rel=0.01)
        assert 0.9 * shard < rises["load"] <= shard + 2 * unit
        assert rises["export"] <= shard + 2 * unit


def _load_quantized(spec, host):
    rises = {}
    worker = _load(spec, host, rises)
    return rises["load"], sum(local_shard(parameter).nbytes for parameter in worker.engine.root.parameters())


@pytest.mark.release
def test_loading_in_4_bits_takes_a_shard_and_two_tensors_at_most(big_model, tmp_path):
    spec, tensor = spec_of(job_dict(tmp_path, big_model, token_rows()), LORA, "model.quantize=nf4"), 4 * 1024 * 4096
    for rise, shard in on_ranks(4, _load_quantized, spec):
        print(f"shard {shard / MB:.0f} MB, bound {(shard + 2 * tensor) / MB:.0f}, load {rise / MB:.0f}")
        assert shard < 55 * MB and 0.9 * shard < rise <= shard + 2 * tensor


def _activation_bytes(spec, host):
    """Everything that the forward pass keeps for the backward pass, bar the parameters."""
    worker, kept = start_worker(spec, host), {}
    batch = worker.engine.collator(spec.train.take([0]))
    parameters = set()
    for module in worker.engine.root.modules():  # they are other tensors while gathered
        module.register_forward_pre_hook(
            lambda m, _: parameters.update(p.untyped_storage()._cdata for p in m.parameters(False))
        )

    def keep(tensor):
        storage = tensor.untyped_storage()
        kept[storage._cdata] = storage.nbytes()
        return tensor

    before = private_bytes()
    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        loss = worker.engine.root(batch)
    grown = private_bytes() - before
    assert loss.requires_grad
    return sum(size for key, size in kept.items() if key not in parameters), grown


@pytest.mark.release
def test_four_context_peers_each_hold_under_40_percent_of_the_activations(tmp_path):
    job = job_dict(tmp_path, "HuggingFaceTB/SmolLM2-135M", token_rows([(1, 4095)]))
    job["train"]["recompute"] = "none"
    ((alone, alone_grown),) = on_ranks(1, _activation_bytes, spec_of(job))
    close_pools()
    peer, peer_grown = map(max, zip(*on_ranks(4, _activation_bytes, spec_of(job, "parallel.context=4")), strict=True))
    print(f"saved for backward: {alone / MB:.0f} MB alone, {peer / MB:.0f} MB a peer, {peer / alone:.1%}")
    print(f"growth: {alone_grown / MB:.0f} MB alone, {peer_grown / MB:.0f} MB a peer, {peer_grown / alone_grown:.1%}")
    assert peer <= 0.4 * alone and peer_grown <= 0.4 * alone_grown
