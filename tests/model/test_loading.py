"""From the meta device to the same model that `from_pretrained` gives."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from raytrain_app import JobError
from raytrain_app.backends.tasks import start_worker
from raytrain_app.model.load.base import Base
from raytrain_app.parallel.sharding import full_tensor
from tests.support import reference
from tests.support.jobs import assert_step_is_exact, job_dict, spec_of, step_on, token_rows
from tests.support.models import save_model
from tests.support.ranks import on_ranks

ROPES = {
    "llama3": {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32},
    "yarn": {"factor": 4.0, "original_max_position_embeddings": 64},
}


def _loaded(spec, host):
    torch.use_deterministic_algorithms(True)  # fills fresh storage with NaN, so nothing is right by chance
    try:
        assert torch.empty(3).isnan().all()
        worker = start_worker(spec, host)
    finally:
        torch.use_deterministic_algorithms(False)
    model = worker.engine.model
    weights = {name: full_tensor(parameter, worker.mesh).clone() for name, parameter in model.named_parameters()}
    with torch.no_grad():
        loss = worker.engine.root(worker.engine.collator(spec.train.take([0])), 1 / 60).item()
    return weights, dict(model.named_buffers()), loss


def assert_loads_as_from_pretrained(job, pair=False):
    expected = reference.load(job["model"]["path"])
    for weights, buffers, loss in on_ranks(4, _loaded, spec_of(job)):
        torch.testing.assert_close(weights, dict(expected.named_parameters()), rtol=0, atol=0)  # ties included
        torch.testing.assert_close(buffers, dict(expected.named_buffers()), rtol=0, atol=0)
        assert loss == pytest.approx(reference.loss(expected, token_rows(pair=pair)[:1]).item(), rel=1e-5)


@pytest.mark.cases(fast=1)
@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma3", "gpt-neox", "mixtral", "t5", "flan-t5"])
def test_every_rank_loads_what_from_pretrained_does(job_for, family):
    assert_loads_as_from_pretrained(job_for(family), pair="t5" in family)


@pytest.mark.parametrize("kind", ROPES)
def test_scaled_rope_survives_the_meta_device(tmp_path, kind):
    rope = {"rope_type": kind, "rope_theta": 500.0, **ROPES[kind]}
    model = save_model(tmp_path / "model", "llama", dtype=torch.bfloat16, rope_parameters=rope)
    assert_loads_as_from_pretrained(job_dict(tmp_path, model, token_rows()))


@pytest.mark.parametrize(("family", "key"), [("gpt-neox", "embed_out.weight"), ("mixtral", "experts.2.w3.weight")])
def test_the_tiny_checkpoints_really_have_other_keys_than_their_models(tiny, family, key):
    assert any(name.endswith(key) for name in load_file(f"{tiny(family)}/model.safetensors"))


def test_a_rank_reads_only_its_own_experts(job_for, monkeypatch):
    weights, read = Base.of(spec_of(job_for("mixtral")).source).weights, []
    monkeypatch.setattr(weights, "read_key", lambda key, real=weights.read_key: read.append(key) or real(key))
    assert weights.read("model.layers.0.mlp.experts.gate_up_proj", slice(1, 2)).shape == (1, 80, 48)
    assert [key.partition("experts.")[2] for key in read] == ["1.w1.weight", "1.w3.weight"]


@pytest.fixture
def copy_of(tiny, tmp_path):
    def copy_of(family, change=lambda weights: weights, **settings):
        folder = shutil.copytree(tiny(family), tmp_path / "model")
        save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors", {"format": "pt"})
        (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | settings))
        return job_dict(tmp_path, str(folder), token_rows())

    return copy_of


def test_keys_without_the_models_prefix_and_stale_buffers_load(copy_of):
    def as_on_the_hub(weights):
        return {k.removeprefix("transformer."): v for k, v in weights.items()} | {
            "h.0.attn.bias": torch.ones(1, 1, 4, 4)
        }

    assert_step_is_exact(2, copy_of("gpt2", as_on_the_hub))


def test_a_missing_tensor_is_named(copy_of):
    job = copy_of("llama", lambda weights: {k: v for k, v in weights.items() if k != "model.norm.weight"})
    with pytest.raises(JobError, match=r"has no weights for model\.norm\.weight"):
        step_on(1, job)


def test_a_config_that_does_not_fit_the_weights_is_named(job_for):
    with pytest.raises(JobError, match=r"is \[40, 48\] in .* but the config makes it \[44, 48\]"):
        step_on(1, job_for("llama"), "model.config.intermediate_size=44")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["model.config.atention_dropout=0.1"], "model.config.atention_dropout: .* did you mean attention_dropout"),
        (["model.config.hidden_size=wide"], "model.config: .*hidden_size"),
        (["model.lora.targets=[qproj]"], "model.lora.targets: .* did you mean q_proj"),
        (["model.lora.targets=[lm_head]"], "model.lora.targets: the blocks have no linear layer named lm_head"),
        (["parallel.wrap=[LlamaMlp]"], "parallel.wrap: the model has no LlamaMlp to wrap; did you mean LlamaMLP"),
        (["model.path=./nowhere"], "model.path: nowhere is not a folder"),
        (["data.max_target_length=5"], "only encoder-decoders"),
        (["eval.metrics=[bleu]"], "data.eval: missing"),
    ],
)
def test_a_job_that_does_not_fit_its_model_is_refused(job_for, settings, message):
    with pytest.raises(JobError, match=message):
        spec_of(job_for("llama"), *settings)


def test_max_length_past_learned_positions_is_refused(job_for):
    with pytest.raises(JobError, match=r"data\.max_length: 129 is too long; use 128 or less"):
        spec_of(job_for("gpt2"), "data.max_length=129")


_OWN_CODE = """
from pathlib import Path
from transformers import LlamaConfig, LlamaForCausalLM
Path({ran!r}).touch()
class OwnConfig(LlamaConfig):
    model_type = "own"
class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""


def test_a_models_own_code_runs_only_when_trusted(copy_of, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    auto_map = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    job = copy_of("llama", model_type="own", auto_map=auto_map)
    (tmp_path / "model/own.py").write_text(_OWN_CODE.format(ran=str(tmp_path / "ran")))
    with pytest.raises(JobError, match=r"set model\.trust_remote_code: true"):
        spec_of(job)
    assert not (tmp_path / "ran").exists()
    step = step_on(2, job, "model.trust_remote_code=true")[0]
    reference.assert_equal(step, *reference.gradients(reference.load(tiny("llama")), token_rows()))
