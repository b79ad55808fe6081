"""A whole run under any tuning method and optimizer, against plain `peft`, `bitsandbytes` and torch."""

import warnings

import pytest
import torch
from safetensors.torch import load_file
from transformers import BitsAndBytesConfig
from transformers.pytorch_utils import Conv1D

from raytrain_app.backends.tasks import start_worker
from raytrain_app.parallel.sharding import full_tensor
from tests.support import reference
from tests.support.faults import StopAfter
from tests.support.jobs import spec_of, train_on
from tests.support.ranks import on_ranks

QLORA = "model.quantize=nf4"
LAYOUTS = {1: [], 3: ["train.micro_tokens=40"], 4: ["parallel.context=2", "parallel.shard=2", "train.micro_tokens=32"]}
STEPS = 4


def load_in_4bit(path, dtype=torch.bfloat16, **options):
    """The model as `transformers` quantises it."""
    config = BitsAndBytesConfig(load_in_4bit=True, **{"bnb_4bit_quant_type": "nf4", **options})
    kind = type(reference.load(path))
    model = kind.from_pretrained(path, dtype=dtype, quantization_config=config, device_map="cpu")
    for layer in model.modules():  # on some processors, bitsandbytes would take a kernel that refuses tiny matrices
        layer.support_avx512bf16_for_cpu = False
    return model


def dequantized(path, dtype=torch.bfloat16, **options):
    """The reference model, with the values that `transformers` and bitsandbytes give its 4-bit layers."""
    from bitsandbytes.functional import dequantize_4bit

    model = reference.load(path)
    for name, layer in load_in_4bit(path, dtype, **options).named_modules():
        if state := getattr(getattr(layer, "weight", None), "quant_state", None):
            state.dtype = torch.float32
            weight, plain = dequantize_4bit(layer.weight.data, state), model.get_submodule(name)
            plain.weight.data = weight.T.contiguous() if isinstance(plain, Conv1D) else weight
    return model


def _first_a(spec, host):
    worker = start_worker(spec, host)
    named = worker.engine.model.named_parameters()
    return {name: full_tensor(each, worker.mesh).clone() for name, each in named if "lora_A" in name}


def with_peft(model, job, *settings, **options):
    """Plain peft's adapter on `model`. Only A, which is random, is taken from raytrain."""
    from peft import LoraConfig, get_peft_model

    (first_a,) = on_ranks(1, _first_a, spec_of(job, *settings))
    options = {"target_modules": "all-linear", "fan_in_fan_out": model.config.model_type == "gpt2"} | options
    tuned = get_peft_model(model, LoraConfig(r=3, lora_alpha=5, **options))
    assert first_a.keys() == {name for name, _ in model.named_parameters() if "lora_A" in name}
    model.load_state_dict(first_a, strict=False)
    return tuned.eval()


def with_exported_adapter(model, run):
    """Loads the run's adapter with plain peft, which only warns of a tensor that it misses."""
    from peft import PeftModel

    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*missing.*")
        return PeftModel.from_pretrained(model, run.folder / "adapter").eval()


def train_across(workers, job, *settings):
    """Takes a step or two on each number of workers in turn, and evaluates on the training rows."""
    settings = [f"train.steps={STEPS}", f"data.eval={job['data']['train']}", "export.dtype=fp32", *settings]
    for stop, count in enumerate(workers[:-1], STEPS - len(workers) + 1):
        train_on(count, job, *settings, *LAYOUTS[count], task=StopAfter(stop))
    run = train_on(workers[-1], job, *settings, *LAYOUTS[workers[-1]])
    assert len(workers) == 1 or f"Resuming after step {STEPS - 1}" in run.notices
    return run


def assert_same_steps(run, expected, tolerance=1e-5):
    assert run.losses == pytest.approx([loss for loss, _ in expected], rel=tolerance)
    assert [line["grad_norm"] for line in run.lines] == pytest.approx(
        [norm for _, norm in expected], rel=10 * tolerance
    )
    assert run.losses[0] - run.losses[-1] > 100 * tolerance * run.losses[0], "too little was learned to tell"


def exported_weights(run, folder="model"):
    return load_file(next((run.folder / folder).glob("*.safetensors")))
