"""What a dry run with placeholder weights finds, against real passes of a real one."""

import numpy as np
import pytest
import torch
from peft import LoraConfig, inject_adapter_in_model
from torch.utils.flop_counter import FlopCounterMode

from raytrain_app import load_job
from raytrain_app.config.resolved import Execution
from raytrain_app.model.kinds import kind_of
from raytrain_app.model.load.source import resolve_source
from raytrain_app.model.loss.root import ModelWithLoss
from raytrain_app.planning.estimates.footprint import terms, trace
from tests.support import reference
from tests.support.jobs import LORA, example_of
from tests.support.models import FAMILIES, is_pair

UNPACKED = ("bloom", "mvp")


def traced(job_for, family, *overrides):
    job = load_job(job_for(family), overrides)
    execution = Execution.of(job, workers=1, device="cpu", precision=job.train.precision)
    return trace(
        job, execution, resolve_source(job.model, weights=False)[0], family not in UNPACKED, lambda model: 0
    ), job


def pack_of(family, lengths):
    pair = is_pair(family)
    tokens = np.random.default_rng(0).integers(5, 300, 128, dtype=np.int32)
    return [example_of(tokens[:length], tokens[: length // 3 if pair else length], pair) for length in lengths]


@pytest.mark.parametrize("family", [*FAMILIES, "falcon-h1", "gpt-oss"])
def test_parameters_and_activations_are_those_of_a_real_and_longer_pack(job_for, family):
    footprint, job = traced(job_for, family)
    model, saved = reference.load(job.model.path).train(), {}
    assert footprint.parameters() == model.num_parameters()

    def save(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor
        return tensor

    if not footprint.packed:
        model = type(model).from_pretrained(job.model.path).train()  # with its usual attention
    model.config.output_router_logits = False
    root, pack = ModelWithLoss(model, footprint.packed), pack_of(family, [90, 41, 66] if footprint.packed else [90])
    batch = kind_of(model.config).collator(model.config, torch.device("cpu"), footprint.packed)(pack)
    with torch.autograd.graph.saved_tensors_hooks(save, lambda tensor: tensor):
        root.hidden_states(batch) if footprint.packed else model(**batch.inputs, use_cache=False)
    for parameter in model.parameters():
        saved.pop(parameter.untyped_storage().data_ptr(), None)
    real = sum(tensor.untyped_storage().nbytes() for tensor in saved.values())
    in_mixers = footprint.mixed.sum() * len(batch.sequences.batches.padded)
    assert (footprint.saved.sum(0) + footprint.outside) @ terms(pack) + in_mixers == pytest.approx(real, rel=0.1)


@pytest.mark.parametrize("method", [[], [LORA]], ids=["full", "lora"])
@pytest.mark.parametrize("family", ["llama", "gpt2", "t5", "flan-t5"])
def test_flops_are_those_that_torch_counts_in_plain_transformers(job_for, family, method):
    footprint, job = traced(job_for, family, *method)
    model, pack = reference.load(job.model.path), pack_of(family, [90, 41])
    if method:
        inject_adapter_in_model(LoraConfig(r=3, target_modules="all-linear", fan_in_fan_out=family == "gpt2"), model)
    with FlopCounterMode(display=False) as counter:
        for example in pack:
            tokens, labels = (torch.from_numpy(each).long()[None] for each in (example.input_ids, example.labels))
            model(input_ids=tokens, labels=labels).loss.backward()
    assert footprint.step_flops(pack) == pytest.approx(counter.get_total_flops(), rel=0.03)
