"""Every adapter gets a gradient, whichever kernels a state-space mixer has."""

import pytest
import torch
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model
from transformers.models.granitemoehybrid import modeling_granitemoehybrid as granite
from transformers.models.mamba import modeling_mamba as mamba

from raytrain_app import JobError
from raytrain_app.model.kinds import kind_of
from raytrain_app.model.loss.root import ModelWithLoss
from tests.support import reference
from tests.support.jobs import LORA, example_of, spec_of, token_rows


def adapted(job, *settings):
    spec = spec_of(job, LORA, *settings)
    model = reference.load(job["model"]["path"])
    spec.tuning_method.apply(model, torch.float32)
    for name, parameter in model.named_parameters():
        if "lora_" in name:
            torch.utils.swap_tensors(parameter, torch.nn.Parameter(0.1 * torch.randn(parameter.shape)))
    return model.train()


def layers_without_a_gradient(model):
    pack = [example_of(**row) for row in token_rows()[2:4]]
    root = ModelWithLoss(model, packed=True)
    root(kind_of(model.config).collator(model.config, torch.device("cpu"))(pack)).backward()
    return [name for name, each in model.named_parameters() if each.requires_grad and each.grad is None]


def fused_mamba_2(projected, *_, outproj_weight, **__):
    """Like mamba-ssm's kernel, it ends with the output projection, by the weight alone."""
    return F.linear(projected[..., : outproj_weight.shape[1]], outproj_weight)


def fused_mamba(projected, conv_weight, conv_bias, x_weight, dt_weight, out_weight, *_, **__):
    return F.linear(projected.mT[..., : out_weight.shape[1]], out_weight)


@pytest.mark.parametrize(("family", "layer"), [("granite4", "mamba.out_proj"), ("mamba", "mixer.x_proj")])
def test_every_adapter_trains_though_the_fused_kernels_are_installed(job_for, monkeypatch, family, layer):
    model = adapted(job_for(family))
    monkeypatch.setattr(granite, "mamba2_split_conv1d_scan_combined", fused_mamba_2)
    monkeypatch.setattr(mamba, "mamba_inner_fn", fused_mamba)
    assert any(f"{layer}.lora_A" in name for name, _ in model.named_parameters())
    assert layers_without_a_gradient(model) == []


def test_a_mixer_that_bypasses_an_adapter_in_any_other_way_is_an_error(job_for):
    model = adapted(job_for("granite4"))
    mixer = model.model.layers[0].mamba
    mixer.forward = lambda hidden_states, **_: fused_mamba_2(
        mixer.in_proj(hidden_states), outproj_weight=mixer.out_proj.weight
    )
    with pytest.raises(JobError, match=r"weight of model\.layers\.0\.mamba\.out_proj without calling"):
        model(torch.tensor([[5, 6, 7]]), use_cache=False)


def test_naming_a_layer_that_is_never_called_is_refused(job_for):
    with pytest.raises(JobError, match="its adapter would never train; list the targets without dt_proj"):
        spec_of(job_for("mamba"), LORA, "model.lora.targets=[in_proj, dt_proj]")


def test_an_earlier_adapter_with_such_a_layer_can_be_trained_further(job_for, tmp_path):
    job = job_for("mamba")
    config = LoraConfig(r=3, lora_alpha=5, target_modules=["in_proj", "x_proj", "dt_proj"])
    get_peft_model(reference.load(job["model"]["path"]), config).save_pretrained(tmp_path / "adapter")
    assert spec_of(job, LORA, f"model.init_from={tmp_path / 'adapter'}").source.adapter
