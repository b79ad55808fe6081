"""Whole steps on a device that is not the CPU."""

from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from raytrain_app.backends.fsdp import sizing, starting
from raytrain_app.backends.tasks import run_training, start_worker
from raytrain_app.generation import ReplyRequest
from raytrain_app.generation.paged import scheduler
from raytrain_app.model.loss.distribution import Decoding
from raytrain_app.reporting.events import StepDone
from raytrain_app.training.metrics import meter
from tests.support import fake_device
from tests.support.cuda_branch import KERNELS
from tests.support.jobs import LORA, spec_of
from tests.support.ranks import PlainHost, on_a_new_process
from tests.training.test_prefixes import NESTED


class Enough(Exception):
    pass


@contextmanager
def as_a_gpus_worker():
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
        yield


def steps_on_a_fake_device(cases):
    """For each job, what its second and third steps read from the device, and how many operations they issue."""
    mode, found = fake_device.FakeDevice(), []

    def on_event(event):
        if isinstance(event, StepDone):
            counts.append((mode.reads, mode.operations))
            if len(counts) == 3:
                raise Enough

    with as_a_gpus_worker():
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


def generations_on_a_fake_device(cases):
    """For each job, the reads from the device while replies of two rounds of steps are sampled, and their lengths."""
    mode, found = fake_device.FakeDevice(), []
    steps = scheduler.STEPS_BETWEEN_READS["cuda"]
    prefix = tuple(range(5, 45))
    requests = [ReplyRequest((*prefix, *range(50, 52 + row // 2)), 2 * steps, (row,)) for row in range(4)]
    with as_a_gpus_worker(), patch.dict(scheduler.STEPS_BETWEEN_READS, cpu=steps):  # whatever is not CUDA is "cpu"
        for spec in cases:
            with mode:
                generator = start_worker(spec, PlainHost(mode.device, "node")).generator
                generator.generate([ReplyRequest(prefix, 1)])  # an encoder-decoder reads its first token, once
                before = mode.reads
                replies = generator.generate(requests, Decoding(0.7, top_p=0.9, top_k=20))
            found.append((generator.fallback, mode.reads - before, [len(reply.sampled) for reply in replies]))
    return found


@pytest.mark.cases(ci=1)
@pytest.mark.parametrize("families", [["llama", "t5"], ["gemma2", "gemma3", "qwen3.5"]], ids=str)
def test_generating_mixes_in_no_cpu_tensor_and_reads_the_device_once_for_several_tokens(job_for, families):
    cases = [spec_of(job_for(family), "train.precision=bf16", "train.compile=false") for family in families]
    steps = scheduler.STEPS_BETWEEN_READS["cuda"]
    assert steps > 1
    assert on_a_new_process(generations_on_a_fake_device, cases) == [(None, 2, [2 * steps] * 4)] * len(cases)
