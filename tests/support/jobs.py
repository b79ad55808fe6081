"""Rows, and running a job on real ranks with no launcher."""

import json
import random
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from raytrain_app import load_job
from raytrain_app.backends.tasks import run_training, start_worker
from raytrain_app.data.examples import Example
from raytrain_app.data.tokenize.encoder_decoder import EncoderDecoderExample
from raytrain_app.model.bitsandbytes_import import bitsandbytes
from raytrain_app.parallel.sharding import full_tensor, local_rows, local_shard, with_all_experts
from raytrain_app.prepare.run import prepare_run
from raytrain_app.reporting.events import Notice
from raytrain_app.run.folder import RunFolder
from raytrain_app.training.loop import accumulate_gradients
from raytrain_app.training.optim.step import Updater
from tests.support import reference
from tests.support.models import VOCABULARY
from tests.support.ranks import on_ranks

bitsandbytes()  # before a reference imports it plainly, which may download a kernel

LORA = "model.lora={rank: 3, alpha: 5}"
# (prompt tokens, targets). Rows of equal length would hide every fault of normalisation.
UNEQUAL = [(3, 60), (1, 1), (17, 2), (9, 31), (2, 7), (40, 13), (5, 22), (11, 4)]


def token_rows(shapes=UNEQUAL, pair=False, seed=0):
    generator = random.Random(seed)
    rows = []
    for lengths in shapes:
        prompt, reply = ([generator.randrange(5, VOCABULARY) for _ in range(length)] for length in lengths)
        decoder_row = {"input_ids": prompt + reply, "labels": [-100] * len(prompt) + reply}
        rows.append({"input_ids": prompt, "labels": reply} if pair else decoder_row)
    return rows


def example_of(input_ids, labels, pair=False):
    return (EncoderDecoderExample if pair else Example)(np.array(input_ids, np.int32), np.array(labels, np.int32))


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def job_dict(folder, model, rows):
    return {
        "storage": str(folder / "runs"),
        "model": {"path": model},
        "data": {"train": write_rows(folder / "train.jsonl", rows), "shuffle": False},
        "train": {"precision": "fp32", "learning_rate": 1e-3, "schedule": "constant", "warmup": 0},
    }


def spec_of(job, *overrides, events=None, fresh=False):
    job = load_job(job, overrides)
    return prepare_run(job, RunFolder.of(job), (events if events is not None else []).append, fresh=fresh)


@dataclass
class Trained:
    folder: Path
    lines: list
    metrics: dict | None  # None if it stopped before its end
    notices: str

    @property
    def losses(self):
        return [line["loss"] for line in self.lines]


def run_plainly(spec, host):
    run_training(spec, host)
    return host.events


def train_on(workers, job, *overrides, device="cpu", task=run_plainly, fresh=False):
    events = []
    spec = spec_of(job, f"parallel.workers={workers}", *overrides, events=events, fresh=fresh)
    with spec.folder.claim(spec.job, spec.record, fresh):
        events += on_ranks(workers, task, spec, device=device)[0]
    notices = "\n".join(event.text for event in events if isinstance(event, Notice))
    folder, result = spec.folder.path, spec.folder.result()
    lines = [json.loads(line) for line in spec.folder.metrics.read_bytes().splitlines()]
    return Trained(Path(folder) if folder.is_local else folder, lines, result and result.metrics, notices)


@dataclass
class Step:
    """One rank's view of a step over all the rows."""

    loss: float
    grad_norm: float
    gradients: dict  # whole, before clipping
    adapter: dict
    held: dict  # bytes on this rank, by kind
    total: dict
    dtypes: dict
    shares_prefixes: bool
    compiled_calls: int


def wake_adapters(worker):
    """LoRA's B starts at zero, which makes every gradient of A zero too."""
    for name, parameter in worker.engine.model.named_parameters():
        if "lora_B" in name:
            shape = with_all_experts(parameter, worker.mesh).shape
            values = torch.randn(shape, generator=torch.Generator().manual_seed(zlib.crc32(name.encode())))
            local_shard(parameter).copy_(0.05 * values[local_rows(parameter, worker.mesh)])


def one_step(spec, host):
    worker = start_worker(spec, host)
    updater, mesh = Updater.of(worker), worker.mesh
    wake_adapters(worker)
    trainable = {name: p for name, p in worker.engine.model.named_parameters() if p.requires_grad}
    adapter = {name: full_tensor(p, mesh).cpu().clone() for name, p in trainable.items() if "lora_" in name}
    loss = accumulate_gradients(worker, spec.train.take(range(len(spec.train))), 1, updater.scale)
    gradients = {name: worker.engine.gradient(name) / updater.scale for name in trainable}
    kinds = {
        "gradients": [p.grad for p in trainable.values() if p.grad is not None],
        "trainable": list(trainable.values()),
    }
    update = updater.step(loss, 1e-3)
    kinds["frozen"] = [p for p in worker.engine.root.parameters() if not p.requires_grad]
    states = updater.optimizer.state()["optimizer"].values()
    kinds["optimizer"] = [state[key] for state in states for key in ("exp_avg", "exp_avg_sq")]
    return Step(
        update.loss,
        update.grad_norm,
        gradients,
        adapter,
        held={kind: sum(local_shard(tensor).nbytes for tensor in tensors) for kind, tensors in kinds.items()},
        total={kind: sum(tensor.numel() * tensor.itemsize for tensor in tensors) for kind, tensors in kinds.items()},
        dtypes={kind: {tensor.dtype for tensor in tensors} for kind, tensors in kinds.items()},
        shares_prefixes=worker.execution.share_prefixes,
        compiled_calls=worker.engine.compiler.calls if worker.engine.compiler else 0,
    )


def step_on(workers, job, *overrides, device="cpu", task=one_step):
    return on_ranks(workers, task, spec_of(job, f"parallel.workers={workers}", *overrides), device=device)


def reference_for(job, step):
    model = reference.load(job["model"]["path"])
    return reference.with_lora(model, 3, 5, step.adapter) if step.adapter else model


def assert_step_is_exact(workers, job, *overrides, device="cpu", task=one_step):
    steps = step_on(workers, job, *overrides, device=device, task=task)
    expected = reference.gradients(reference_for(job, steps[0]), read_lines(job["data"]["train"]))
    for step in steps:
        reference.assert_equal(step, *expected)
    return steps
