"""Models with a vision tower train on text, and their exports load on the architecture that their config names."""

import re
from functools import cache
from unittest.mock import patch

import pytest
import torch
import transformers as tf
from safetensors.torch import load_file, save_file

from raytrain_app import JobError
from raytrain_app.model.transforms.tuning import lora_config
from raytrain_app.prepare.used_model.finished import FinishedRun
from raytrain_app.tools.inference.local_model import LocalModel
from raytrain_app.training.export.from_checkpoint import export_checkpoint
from tests.support import reference
from tests.support.faults import StopAfter, weights_of
from tests.support.jobs import LORA, job_dict, read_lines, run_plainly, spec_of, token_rows, train_on
from tests.support.models import WITH_TOWER, save_model_with_tower

ROWS = token_rows([(3, 20), (1, 1), (17, 2)])
CHAT = {"prompt": "sky?", "completion": "blue"}


@pytest.fixture(scope="module")
def base_of(tmp_path_factory):
    return cache(lambda model_type: save_model_with_tower(tmp_path_factory.mktemp(model_type), model_type))


@pytest.fixture
def job_of(base_of, tmp_path):
    def job_of(model_type, rows=ROWS):
        job = job_dict(tmp_path, base_of(model_type), rows)
        job["data"]["eval"] = job["data"]["train"]
        job["train"] |= {"steps": 2, "learning_rate": 1e-2}
        return job

    return job_of


def load_as_the_card_says(folder):
    code = re.search(r"```python\n(.*)```", (folder / "README.md").read_text(), re.DOTALL)[1]
    variables = {}
    exec(code.replace("THIS_FOLDER", str(folder)), variables)
    return variables["model"].eval()


def layers_of(adapter):
    return {key.removeprefix("base_model.model.").partition(".lora_")[0] for key in adapter if ".lora_" in key}


@pytest.mark.cases(fast=1, ci=3)
@pytest.mark.parametrize("model_type", WITH_TOWER)
def test_a_full_run_is_exported_whole(job_of, model_type):
    job = job_of(model_type)
    run = train_on(2, job, f"parallel.context={2 if model_type == 'mistral3' else 1}")

    assert weights_of(run.folder).keys() == load_file(f"{job['model']['path']}/model.safetensors").keys()
    base = tf.AutoModelForImageTextToText.from_pretrained(job["model"]["path"]).eval()
    assert run.metrics["eval_loss"] < run.metrics["initial_eval_loss"] - 1e-3
    for model, metric in ((base, "initial_eval_loss"), (load_as_the_card_says(run.folder / "model"), "eval_loss")):
        assert reference.loss(model, ROWS).item() == pytest.approx(run.metrics[metric], rel=1e-5)


@pytest.mark.cases(fast=1, ci=2)
@pytest.mark.parametrize("model_type", ["gemma3", "llama4", "mistral3", "qwen3_5"])
def test_an_adapter_is_on_the_language_model_under_the_whole_models_names(job_of, model_type):
    rows = [row | {"input_ids": [331, *row["input_ids"][1:]]} for row in ROWS]  # the added token
    job = job_of(model_type, rows)
    run = train_on(2, job, LORA, 'model.add_tokens=["<a>"]')

    whole = tf.AutoModelForImageTextToText.from_pretrained(job["model"]["path"])
    linear = {name for name, module in whole.named_modules() if isinstance(module, torch.nn.Linear)}
    in_blocks = {
        name for name in linear if re.search(r"language_model\.(model\.)?layers", name) and "router" not in name
    }
    assert layers_of(weights_of(run.folder, "adapter")) == in_blocks
    adapted = load_as_the_card_says(run.folder / "adapter")
    assert type(adapted.get_base_model()) is type(whole)
    assert layers_of(adapted.state_dict()) == in_blocks
    assert run.metrics["eval_loss"] < run.metrics["initial_eval_loss"] - 1e-3
    for model in (adapted, load_as_the_card_says(run.folder / "model")):
        assert reference.loss(model, rows).item() == pytest.approx(run.metrics["eval_loss"], rel=1e-5)


def test_a_model_that_needs_an_image_is_refused(tmp_path):
    tf.Blip2Config().save_pretrained(tmp_path / "base")
    save_file({}, tmp_path / "base/model.safetensors")
    with pytest.raises(JobError, match=r"model\.path: can't build .* as a language model"):
        spec_of(job_dict(tmp_path, str(tmp_path / "base"), ROWS))


def test_listed_targets_are_on_the_tower_only_where_they_name_nothing_else(job_of):
    run = train_on(1, job_of("gemma3"), LORA, "model.lora.targets=[q_proj, fc1]")
    layers = layers_of(weights_of(run.folder, "adapter"))
    assert {("vision" in name, name.rpartition(".")[2]) for name in layers} == {(False, "q_proj"), (True, "fc1")}


def change_adapter(folder, change_weights, change_config=lambda text: text):
    weights, config = folder / "adapter/adapter_model.safetensors", folder / "adapter/adapter_config.json"
    save_file(change_weights(load_file(weights)), weights)
    config.write_text(change_config(config.read_text()))


@pytest.mark.slow
def test_an_adapter_is_continued_and_answers_under_either_naming(job_of):
    job = job_of("qwen3_5", [CHAT])
    settings = [
        LORA,
        'model.add_tokens=["sky?"]',
        "export.merge=false",
        "eval={metrics: [exact_match], max_new_tokens: 4}",
    ]
    first = train_on(1, job, *settings, "name=first")
    (generation,) = read_lines(first.folder / "generations.jsonl")

    def assert_opens(name):
        later = train_on(1, job, *settings, f"name={name}", f"model.init_from={first.folder}", "train.steps=1")
        assert later.metrics["initial_eval_loss"] == pytest.approx(first.metrics["eval_loss"], rel=1e-5)
        assert LocalModel(FinishedRun.open(str(first.folder))).answer("sky?", 4) == generation["text"]

    def shortened(text):
        return text.replace("language_model.", "")

    assert LocalModel(FinishedRun.open(str(first.folder)), base=True).answer("sky?", 4) != generation["text"]
    assert_opens("whole")
    change_adapter(first.folder, lambda weights: {shortened(key): each for key, each in weights.items()}, shortened)
    assert_opens("short")

    on_tower = {"base_model.model.model.visual.blocks.0.attn.qkv.lora_B.weight": torch.ones(48, 3)}
    change_adapter(first.folder, lambda weights: weights | on_tower)
    with pytest.raises(JobError, match=r"that adapter changes model\.visual.*merge it first"):
        spec_of(job, *settings, f"model.init_from={first.folder}")


class AdaptingTheTower:
    """Runs a task with adapters on every linear layer, as runs of format 1 may have them."""

    def __init__(self, task):
        self.task = task

    def __call__(self, spec, host):
        with patch.object(lora_config, "text_modules", lambda model: {name for name, _ in model.named_modules()}):
            return self.task(spec, host)


def test_a_checkpoint_with_adapters_on_the_tower_exports_and_resumes(job_of, tmp_path):
    job = job_of("gemma3")
    paused = train_on(2, job, LORA, task=AdaptingTheTower(StopAfter(1)))
    assert b"vision_tower" in next(paused.folder.glob("checkpoints/*/.metadata")).read_bytes()
    export_checkpoint(str(paused.folder), [], None, str(tmp_path / "out"), print)

    resumed, unbroken = train_on(1, job, LORA), train_on(1, job, LORA, "name=unbroken")
    assert "Resuming after step 1" in resumed.notices
    assert reference.distance(weights_of(resumed.folder, "adapter"), weights_of(unbroken.folder, "adapter")) < 1e-4
    halfway = load_as_the_card_says(tmp_path / "out/adapter")
    assert reference.loss(halfway, ROWS).item() == pytest.approx(unbroken.losses[1], rel=1e-5)


def test_an_earlier_adapter_keeps_only_the_towers_layers_that_it_changes(job_of):
    job = job_of("gemma3")
    first = train_on(1, job, LORA, "name=first", task=AdaptingTheTower(run_plainly))
    earlier = weights_of(first.folder, "adapter")
    changed = next(key for key in earlier if "vision" in key and "q_proj.lora_B" in key)
    value = torch.ones_like(earlier[changed])
    change_adapter(first.folder, lambda weights: weights | {changed: value})
    later = train_on(2, job, LORA, "name=later", f"model.init_from={first.folder}")

    assert later.metrics["initial_eval_loss"] == pytest.approx(first.metrics["eval_loss"], rel=1e-5)
    adapter = weights_of(later.folder, "adapter")
    assert {name for name in layers_of(adapter) if "vision" in name} == layers_of([changed])
    assert torch.equal(adapter[changed], value)
