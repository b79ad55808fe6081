"""`model.weights: random` on several workers."""

import os
from unittest.mock import patch

import torch.distributed as dist
from safetensors.torch import load_file

from tests.support.jobs import spec_of
from tests.support.ranks import on_ranks


def draw_on_a_node_of_its_own(spec, caches, host):
    with patch.dict(os.environ, XDG_CACHE_HOME=str(caches / str(dist.get_rank()))):
        (path,) = spec.source.files.weight_paths()
    return {name: tensor.tolist() for name, tensor in load_file(path).items()}


def test_every_node_draws_the_same_weights_with_or_without_rank_zero(job_for, tmp_path):
    spec = spec_of(job_for("llama"), "model.weights=random")
    first, second = on_ranks(2, draw_on_a_node_of_its_own, spec, tmp_path)
    assert first and first == second
