"""Whole weights reach a 16-bit server with the updates that are smaller than its rounding."""

from functools import partial

import pytest
import torch
from safetensors.torch import load_file

from raytrain_app.backends.tasks import start_worker
from raytrain_app.parallel.sharding import local_shard
from raytrain_app.training.server.weights import WeightsWriter
from tests.support.jobs import job_dict, step_on, token_rows
from tests.support.models import save_model

UPDATE = 1e-5


def write_after_a_small_update(spec, host, folder):
    worker = start_worker(spec, host)
    for parameter in worker.engine.model.parameters():
        local_shard(parameter).add_(UPDATE)
    writer = WeightsWriter(worker, may_be_an_adapter=False)
    if worker.is_rank_zero:
        writer.write(folder)
    else:
        writer.help()


def test_an_update_of_fp32_workers_survives_bf16(tmp_path):
    model = save_model(tmp_path / "base", "llama", dtype=torch.bfloat16)
    folder = tmp_path / "sent"
    folder.mkdir()
    step_on(3, job_dict(tmp_path, model, token_rows()), task=partial(write_after_a_small_update, folder=folder))
    base, sent = (load_file(each / "model.safetensors") for each in (tmp_path / "base", folder))
    changes = torch.cat([(sent[name].float() - base[name].float()).flatten() for name in base])
    assert {tensor.dtype for tensor in sent.values()} == {torch.bfloat16}
    assert changes.mean().item() == pytest.approx(UPDATE, rel=0.2)
