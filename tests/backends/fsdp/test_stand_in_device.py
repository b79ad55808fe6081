"""Whole steps on a device that is not the CPU."""

from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from raytrain_app.backends.fsdp import sizing, starting
from raytrain_app.backends.tasks import run_training
from raytrain_app.reporting.events import StepDone
from raytrain_app.training.metrics import meter
from tests.support import fake_device
from tests.support.cuda_branch import KERNELS
from tests.support.jobs import LORA, spec_of
from tests.support.ranks import PlainHost, on_a_new_process
from tests.training.test_prefixes import NESTED


class Enough(Exception):
    pass


def steps_on_a_fake_device(cases):
    """For each job, what its second and third steps read from the device, and how many operations they issue."""
    mode, found = fake_device.FakeDevice(), []

    def on_event(event):
        if isinstance(event, StepDone):
            counts.append((mode.reads, mode.operations))
            if len(counts) == 3:
                raise Enough

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    new_group = dist.new_group
    with (
        patch.object(dist.ProcessGroup, "set_timeout"),  # a fake group has none
        patch.object(dist, "new_group", lambda *_, **__: new_group()),
        patch.object(starting, "_trusted_kernels", lambda *_: KERNELS),
        patch.object(
            starting,
            "choose_memory_settings",
            lambda _, untuned, *__: sizing.Sizing(replace(untuned, device="cuda"), None),
        ),
        patch("torch.distributed.fsdp._fully_shard._fsdp_init._move_states_to_device"),  # buffers are moved later
        patch.object(meter, "peak_flops", lambda *_: 1.0),
    ):
        for spec in cases:
            counts = []
            with spec.folder.claim(spec.job, spec.record), mode, pytest.raises(Enough):
                run_training(spec, PlainHost(mode.device, "node", on_event=on_event))
            found.append(np.diff(counts, axis=0).tolist())
    return found


@pytest.mark.slow
def test_no_cpu_tensor_meets_a_device_tensor_and_a_step_reads_the_device_once(job_for):
    fixed = "train={precision: bf16, steps: 5, micro_tokens: 99, recompute: 2, share_prefixes: true, compile: false}"
    cases = [
        spec_of(job_for("llama", rows=NESTED), fixed, "name=full"),
        spec_of(job_for("llama", rows=NESTED), fixed, "name=lora", LORA),
        spec_of(job_for("gemma2"), fixed, "name=gemma2"),
        spec_of(job_for("t5"), fixed, "name=t5", "model.config={dropout_rate: 0.1}", "train.share_prefixes=false"),
    ]
    for steps in on_a_new_process(steps_on_a_fake_device, cases):
        assert [reads for reads, _ in steps] == [1, 1] and all(operations > 500 for _, operations in steps)
