"""LoRA on a model that was never trained on its template's turn tokens."""

import shutil

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file, save_file

from raytrain_app import JobError, load_job
from raytrain_app.model.load.base import Base
from raytrain_app.model.verify.untrained import untrained_tokens
from raytrain_app.training.chat_tokens import untrained_chat_tokens
from tests.support import reference
from tests.support.faults import StopAfter, weights_of
from tests.support.jobs import LORA, spec_of, train_on

ROWS = [{"prompt": "sky?", "completion": "red"}]
TURN_TOKENS = ["<|im_start|>", "<|im_end|>"]


def changed_rows(run, weights, name):
    return torch.nonzero((weights_of(run.folder)[name] != weights[name]).any(1)).flatten().tolist()


def test_they_train_by_default_also_across_a_resume(job_for, tmp_path):
    job = job_for("llama-untied", rows=ROWS)
    job["train"]["steps"] = 2
    assert untrained_chat_tokens(spec_of(job, LORA)) == []
    job["model"]["path"] = str(base := shutil.copytree(job["model"]["path"], tmp_path / "base"))
    weights = {name: tensor.clone() for name, tensor in load_file(base / "model.safetensors").items()}
    weights["model.embed_tokens.weight"][3] = 0
    weights["lm_head.weight"][4] = weights["lm_head.weight"][300]
    save_file(weights, base / "model.safetensors")

    assert '["<|im_start|>", "<|im_end|>"]' in train_on(2, job, LORA, task=StopAfter(1)).notices
    run = train_on(1, job, LORA)
    assert "Resuming" in run.notices and load_job(run.folder / "job.yaml").model.lora.train_tokens == TURN_TOKENS
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        assert changed_rows(run, weights, name) == [3, 4]
    tokens = torch.tensor([[3, 20, 4]])
    adapted = AutoPeftModelForCausalLM.from_pretrained(run.folder / "adapter")
    torch.testing.assert_close(adapted(tokens).logits, reference.load(run.folder / "model")(tokens).logits)

    frozen = train_on(1, job, LORA, "model.lora.train_tokens=[]", "name=frozen")
    assert changed_rows(frozen, weights, "lm_head.weight") == []
    with pytest.raises(JobError, match=r"train_tokens: the model has no token '<new>'; use model\.add_tokens"):
        spec_of(job, LORA, 'model.lora.train_tokens=["<new>"]', "name=typo")


def test_so_do_those_that_only_a_supplied_template_uses(job_for):
    assert untrained_chat_tokens(spec_of(job_for("gpt2", rows=ROWS), LORA, "data.chat_template=chatml")) == TURN_TOKENS


def test_replies_that_end_in_no_token_are_refused_and_the_advice_works(job_for):
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}[END]{% endfor %}"
    job = job_for("gpt2", rows=ROWS)
    job["data"]["chat_template"] = template + "{% if add_generation_prompt %}assistant: {% endif %}"
    with pytest.raises(JobError, match=r'never stop; add \["\[END\]"\] to this list'):
        spec_of(job)
    spec = spec_of(job, 'model.add_tokens=["[END]"]')
    assert spec.stop_ids == spec.source.added_ids


@pytest.mark.cases(ci=1)
@pytest.mark.parametrize(("model", "is_untrained"), [("SmolLM2-135M", True), ("SmolLM2-135M-Instruct", False)])
def test_real_weights_tell_a_base_model_from_a_tuned_one(job_for, model, is_untrained):
    spec = spec_of(job_for("llama", rows=ROWS), f"model.path=HuggingFaceTB/{model}")
    assert untrained_tokens(Base.of(spec.source), [0, 1, 2]) == [1, 2] * is_untrained
