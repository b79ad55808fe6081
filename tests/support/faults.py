"""Tasks for `train_on` that stop or die at a chosen step."""

import json
import os
import signal
import time
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from unittest.mock import patch

import torch
import torch.distributed as dist
from safetensors.torch import load_file

from raytrain_app.reporting.events import INTERRUPTED, StepDone
from raytrain_app.training.checkpoints import checkpointer, tensors
from raytrain_app.training.metrics.metrics_file import MetricsFile
from tests.support.commands import wait_until
from tests.support.jobs import run_plainly


def is_step(event, step):
    return isinstance(event, StepDone) and event.metrics["step"] == step


def kept_steps(folder):
    return sorted(int(path.parent.name.split("-")[1]) for path in Path(folder).glob("checkpoints/*/checkpoint.json"))


def weights_of(folder, kind="model"):
    (file,) = Path(folder, kind).glob("*.safetensors")
    return load_file(file)


@dataclass
class StopAfter:
    """Only the last rank hears of it."""

    step: int

    def __call__(self, spec, host):
        names = () if spec.folder.is_pending else spec.folder.checkpoints.listing()
        saved = max((int(name.split("-")[1]) for name in names), default=0)
        steps, is_last = count(saved + 1), dist.get_rank() == dist.get_world_size() - 1
        host.stop_requested = lambda: INTERRUPTED if next(steps) == self.step and is_last else None
        with patch.object(checkpointer, "_SECONDS_BETWEEN_ASKING", 0):
            return run_plainly(spec, host)


@dataclass
class DieAt:
    """SIGKILL in that step, once the checkpoint of `saved` counts."""

    step: int
    saved: int

    def __call__(self, spec, host):
        def on_event(event):
            if is_step(event, self.step):
                wait_until(lambda: self.saved in kept_steps(spec.folder.path))
                os.kill(os.getpid(), signal.SIGKILL)

        host.on_event = on_event
        return run_plainly(spec, host)


@dataclass
class DieSaving:
    """SIGKILL on the last rank, part of the way through its shard of that step."""

    step: int

    def __call__(self, spec, host):
        write = tensors._Sink.write

        def dying(sink, data):
            if f"step-{self.step:06}" in sink._stream.name and sink.size > 20_000 and dist.get_rank() == 1:
                os.kill(os.getpid(), signal.SIGKILL)
            return write(sink, data)

        with patch.object(tensors._Sink, "write", dying):
            return run_plainly(spec, host)


@dataclass
class HoldAt:
    """Makes `gate`, and waits in that step until it is removed."""

    step: int
    gate: Path

    def __call__(self, spec, host):
        def on_event(event):
            if is_step(event, self.step):
                self.gate.touch()
                while self.gate.exists():
                    time.sleep(0.05)

        host.on_event = on_event
        return run_plainly(spec, host)


@dataclass
class FreezeLoopThenRaise:
    """In the second step's forward pass, each attempt fails in the next way, and adds a line to `marks`."""

    marks: Path

    def __call__(self, spec, host):
        def fail(module, inputs):
            if not isinstance(module, torch.nn.LayerNorm):
                return
            with self.marks.open("a") as marks:
                print(json.dumps({"time": time.time(), "pid": os.getpid()}), file=marks)
            attempt = len(self.marks.read_text().splitlines())
            if attempt == 1:
                os.kill(os.getpid(), signal.SIGSTOP)
            while attempt == 2:
                time.sleep(0.01)
            torch.ones(2, 3) @ torch.ones(2, 3)

        def report(event):
            if isinstance(event, StepDone):
                torch.nn.modules.module.register_module_forward_pre_hook(fail)
            host.post(event)

        host.report = report
        run_plainly(spec, host)


def lose_the_last_metrics(spec, host):
    with patch.object(MetricsFile, "close", side_effect=OSError("the bucket is away")):
        return run_plainly(spec, host)
