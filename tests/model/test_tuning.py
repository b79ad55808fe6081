"""DoRA, rsLoRA, `also_train`, patterns and `model.freeze`, against plain `peft` and `transformers`."""

import json

import pytest
import torch

from raytrain_app import JobError
from raytrain_app.model.transforms.tuning.dora import Dora
from tests.support import reference
from tests.support.jobs import LORA, read_lines, spec_of, train_on
from tests.support.methods import (
    QLORA,
    STEPS,
    assert_same_steps,
    dequantized,
    exported_weights,
    train_across,
    with_exported_adapter,
    with_peft,
)

DORA, RSLORA = "model.lora.dora=true", "model.lora.rslora=true"
TIED = {"modules_to_save": ["embed_tokens", "norm"], "ensure_weight_tying": True}


@pytest.mark.cases(ci=3)
@pytest.mark.parametrize(
    ("family", "workers", "settings", "options"),
    [
        ("llama-wide", (4, 3, 1), [DORA, QLORA], {"use_dora": True}),
        ("gpt2", (1, 3), [DORA, RSLORA], {"use_dora": True, "use_rslora": True}),
        ("llama", (3, 1, 4), [RSLORA, "model.lora.also_train=[lm_head, norm]"], {"use_rslora": True, **TIED}),
        (
            "phi",
            (1,),
            ["model.lora.also_train=[lm_head, 1.mlp]", "model.lora.targets=['0.*.[qk]_proj', 'mlp.*']"],
            {"modules_to_save": ["lm_head", "1.mlp"], "target_modules": r".*\.0\.\w+\.([qk]_proj|fc\d)"},
        ),
        ("t5", (1,), ["model.lora.also_train=[shared]"], None),
    ],
    ids=["qdora", "dora-conv1d", "rslora-tied-head", "patterns", "t5-tied-thrice"],
)
def test_a_run_equals_peft_across_layouts_and_its_exports_load_and_train_on(
    job_for, family, workers, settings, options
):
    job, settings = job_for(family), [LORA, "train.learning_rate=0.005", *settings]
    path, rows = job["model"]["path"], read_lines(job["data"]["train"])
    load = dequantized if QLORA in settings else reference.load
    run = train_across(workers, job, *settings)

    model = with_peft(load(path), job, *settings, **options or {})
    if options is None:  # peft's own wrappers would untie T5's embeddings
        model.get_input_embeddings().requires_grad_()
    assert_same_steps(run, reference.train(model, [rows] * STEPS, [0.005] * STEPS))
    trained = pytest.approx(reference.loss(model, rows).item(), rel=1e-5)
    assert reference.loss(with_exported_adapter(load(path), run), rows).item() == trained
    assert reference.loss(reference.load(run.folder / "model"), rows).item() == trained
    assert train_on(1, job, *settings, "name=more", f"model.init_from={run.folder}").losses[0] == trained


def test_dora_with_dropout_equals_peft(tiny):
    from peft import LoraConfig, inject_adapter_in_model

    config = LoraConfig(target_modules=["fc1"], use_dora=True, lora_alpha=20, lora_dropout=0.3, init_lora_weights=False)
    layer = inject_adapter_in_model(config, reference.load(tiny("phi"))).train().model.layers[0].mlp.fc1
    layer.lora_magnitude_vector["default"].weight.data *= 1.5
    inputs, outputs = torch.randn(5, 48), []
    for variant in (layer.lora_variant["default"], Dora()):
        layer.lora_variant["default"] = variant
        torch.manual_seed(0)
        outputs.append(layer(inputs))
    torch.testing.assert_close(*outputs)


@pytest.mark.parametrize(("family", "modules"), [("llama", "embed_tokens"), ("llama-untied", "lm_head")])
def test_added_tokens_train_beside_whole_modules(job_for, family, modules):
    rows = [{"input_ids": [5, 331, 7, 331, 9]}]
    job = job_for(family, rows=rows)
    settings = [LORA, f"model.lora.also_train=[{modules}]", "model.add_tokens=[<tool>]", "train.learning_rate=0.01"]
    run = train_across((1,), job, *settings)
    base = reference.load(job["model"]["path"])
    base.resize_token_embeddings(332)
    for model in (with_exported_adapter(base, run), reference.load(run.folder / "model")):
        assert reference.loss(model, rows).item() == pytest.approx(run.metrics["eval_loss"], rel=1e-5)


def test_an_adapter_of_another_kind_is_not_trained_on(job_for, tmp_path):
    from peft import LoraConfig, get_peft_model

    job = job_for("llama")
    config = LoraConfig(r=3, lora_alpha=5, target_modules=["q_proj"], use_dora=True, modules_to_save=["lm_head"])
    get_peft_model(reference.load(job["model"]["path"]), config).save_pretrained(tmp_path / "adapter")
    settings = [LORA, "model.lora.targets=[q_proj]", f"model.init_from={tmp_path / 'adapter'}"]
    with pytest.raises(JobError, match=r'model.lora.also_train: the adapter .* has \["lm_head"\]'):
        spec_of(job, *settings)
    with pytest.raises(JobError, match=r"unties lm_head\.weight from model\.embed_tokens\.weight; merge it first"):
        spec_of(job, *settings, "model.lora.also_train=[lm_head]")
    file = tmp_path / "adapter/adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"modules_to_save": None}))
    with pytest.raises(JobError, match=r"model\.lora\.dora: the adapter .* has True"):
        spec_of(job, *settings)


def test_frozen_parameters_stay_as_they_are_and_the_rest_equal_the_reference(job_for):
    job = job_for("llama")
    run = train_across((4, 3), job, "model.freeze=[lm_head, 'layers.[0]', '*norm.weight']", "train.weight_decay=0.1")

    model, rows = reference.load(job["model"]["path"]), read_lines(job["data"]["train"])
    for name, parameter in model.named_parameters():
        parameter.requires_grad = "layers.1." in name and "norm" not in name
    assert_same_steps(run, reference.train(model, [rows] * STEPS, [1e-3] * STEPS, weight_decay=0.1))
    for name, tensor in exported_weights(run).items():
        expected = model.get_parameter(name)
        torch.testing.assert_close(tensor, expected, rtol=0, atol=1e-4 * expected.requires_grad)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["model.freeze=[embed_token]"], "model.freeze: .* named embed_token; did you mean embed_tokens"),
        (["model.freeze=[norm, 'layers.[2-9]']"], r"model.freeze: .* named layers.\[2-9\]; use \*, \? and"),
        (["model.freeze=['*']"], "model.freeze: these patterns freeze every parameter"),
        (["model.freeze=[lm_head]", "model.add_tokens=[<tool>]"], "model.add_tokens could not be learned"),
        ([LORA, "model.freeze=[norm]"], "model.freeze: LoRA freezes the base already"),
        ([LORA, "model.lora.targets=[q_proj, '.*_proj']"], r"model.lora.targets: .* named .\*_proj; use \*"),
        ([LORA, "model.lora.also_train=[lm_hed]"], "model.lora.also_train: .* did you mean lm_head"),
        ([LORA, "model.lora.also_train=[layers]"], "model.lora.also_train: it holds every target"),
        ([LORA, "model.lora.also_train=['*']"], "model.lora.also_train: .* set model.lora: null"),
    ],
)
def test_a_pattern_that_matches_nothing_or_everything_is_an_error(job_for, settings, message):
    with pytest.raises(JobError, match=message):
        spec_of(job_for("llama"), *settings)
