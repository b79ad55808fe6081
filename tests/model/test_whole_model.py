"""A model that is loaded for generation, against `from_pretrained`."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from raytrain_app.model.load.whole import load_for_inference
from tests.support.jobs import spec_of


@pytest.mark.parametrize("family", ["llama", "xglm"])  # RoPE's frequencies stay fp32, and XGLM's positions don't
def test_in_half_precision_it_has_the_logits_of_transformers(job_for, family):
    spec, tokens = spec_of(job_for(family)), torch.arange(5, 60)[None]
    ours = load_for_inference(spec.source, spec.tuning_method, torch.bfloat16, torch.device("cpu"))
    theirs = AutoModelForCausalLM.from_pretrained(spec.job.model.path, dtype=torch.bfloat16)
    dtypes = [{name: buffer.dtype for name, buffer in model.named_buffers()} for model in (ours, theirs)]
    assert dtypes[0] == dtypes[1]
    torch.testing.assert_close(ours(tokens).logits, theirs(tokens).logits, atol=0.01, rtol=0.01)
