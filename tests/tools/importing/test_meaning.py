"""An imported job does what the other trainer does with the config, or the import says that it does not.

The expected values follow the source of Axolotl 0.19.0 and of LLaMA-Factory 0.9.5.
"""

import random
from contextlib import suppress
from operator import attrgetter

import pytest
import torch
import yaml
from transformers import AutoConfig, AutoModelForImageTextToText, TrainingArguments
from typer.testing import CliRunner

from raytrain_app import JobError
from raytrain_app.cli.main import app
from raytrain_app.model.patterns import matched
from raytrain_app.tools.importing import import_config
from raytrain_app.tools.importing.translation import CARRIED, DIFFERENT, NOT_NEEDED, UNSUPPORTED
from raytrain_app.training.optim.schedule import learning_rate
from tests.support.importing import AXOLOTL, LLAMA_FACTORY, config_file, imported
from tests.support.jobs import spec_of, write_rows

LORA = AXOLOTL | {"adapter": "lora", "lora_target_linear": True}
PAIRS = {"ranking": True, "columns": {"prompt": "q", "chosen": "chosen", "rejected": "rejected"}}
IMAGES = {"formatting": "sharegpt", "columns": {"messages": "messages", "images": "images"}}
CHAT = {"messages": [{"role": "user", "content": "sky?"}, {"role": "assistant", "content": "blue"}]}


@pytest.mark.parametrize(
    ("config", "key"),
    [
        (AXOLOTL | {"rl": "gdpo"}, "rl"),
        (AXOLOTL | {"rl": "one_of_next_year"}, "rl"),
        (AXOLOTL | {"rl": "dpo", "dpo_loss_type": ["apo_zero"]}, "dpo_loss_type"),
        (AXOLOTL | {"process_reward_model": True}, "process_reward_model"),
        (AXOLOTL | {"kd_trainer": True}, "kd_trainer"),
        (LLAMA_FACTORY | {"stage": "ppo"}, "stage"),
        (LLAMA_FACTORY | {"stage": "dpo", "pref_loss": "kto_pair"}, "pref_loss"),
    ],
)
def test_an_objective_that_raytrain_lacks_makes_no_job(tmp_path, config, key):
    with pytest.raises(JobError, match=f"makes no job. {key}: "):
        imported(tmp_path, config)


@pytest.mark.parametrize(
    ("config", "entry", "key"),
    [
        (AXOLOTL | {"a_switch_of_next_year": False}, None, "a_switch_of_next_year"),
        (LLAMA_FACTORY | {"a_switch_of_next_year": 0}, None, "a_switch_of_next_year"),
        (LLAMA_FACTORY | {"ignore_pad_token_for_loss": False}, None, "ignore_pad_token_for_loss"),
        (LLAMA_FACTORY | {"do_train": False}, None, "do_train"),
        (LLAMA_FACTORY | {"stage": "kto", "pref_ftx": 0.5}, None, "pref_ftx"),
        (LLAMA_FACTORY | {"stage": "dpo", "pref_loss": "orpo", "pref_ftx": 0.5}, PAIRS, "pref_ftx"),
        (LLAMA_FACTORY, {"num_samples": 5}, "dataset"),
        (LLAMA_FACTORY, {"columns": {"prompt": "q", "response": "a", "videos": "clips"}}, "dataset"),
        (LLAMA_FACTORY | {"lora_rank": -1}, None, "lora_rank"),
        (LLAMA_FACTORY | {"freeze_vision_tower": False}, IMAGES, "freeze_multi_modal_projector"),
        (LORA | {"lora_target_modules": ["embed_tokens"]}, None, "lora_target_modules"),
        (LORA | {"tokens": ["<tool>"]}, None, "tokens"),
        (AXOLOTL | {"rl": "orpo", "datasets": [{"path": "a.jsonl", "type": "chat_template.argilla"}]}, None, "rl"),
        (AXOLOTL | {"val_set_size": 100}, None, "val_set_size"),
    ],
)
def test_a_job_that_may_learn_something_else_is_not_a_success(tmp_path, config, entry, key):
    done = CliRunner().invoke(app, ["import", str(config_file(tmp_path, config, entry))])
    assert done.exit_code == 2 and done.stdout.startswith("# This job does NOT reproduce the config")
    assert done.stderr.partition("Unsupported:\n")[2].startswith(f"  {key}") and "does NOT" in done.stderr


def test_a_job_that_differs_only_in_how_it_gets_there_is_a_success(tmp_path):
    config = LORA | {"optimizer": "lion_8bit", "load_in_8bit": False, "flash_attention": False}
    done = CliRunner().invoke(app, ["import", str(config_file(tmp_path, config))])
    assert done.exit_code == 0 and "  optimizer: " in done.stderr.partition("Different:")[2]
    assert "NOT" not in done.output


@pytest.mark.parametrize(
    ("config", "setting", "value"),
    [
        (AXOLOTL, "data.max_length", 512),
        (AXOLOTL, "data.special_tokens", "keep"),
        (LORA, "model.lora.train_tokens", []),
        (AXOLOTL | {"shuffle_merged_datasets": False}, "data.shuffle", True),
        (AXOLOTL | {"curriculum_sampling": True}, "data.shuffle", False),
        (AXOLOTL | {"lr_scheduler": "constant", "warmup_steps": 10}, "train.warmup", 0),
        (AXOLOTL | {"lr_scheduler": "constant"}, "train.warmup", 0),
        (AXOLOTL | {"lr_scheduler": "constant_with_warmup", "warmup_steps": 10}, "train.warmup", 10),
        (AXOLOTL | {"warmup_steps": 0, "warmup_ratio": 0.1}, "train.warmup", 0),
        (LLAMA_FACTORY | {"warmup_steps": 0, "warmup_ratio": 0.1}, "train.warmup", 0.1),
        (AXOLOTL | {"warmup_steps": 1}, "train.warmup", 2),
        (AXOLOTL | {"learning_rate": 2e-4, "cosine_min_lr_ratio": 0.1}, "train.min_learning_rate", 2e-5),
        (AXOLOTL | {"bf16": False}, "train.precision", "fp32"),
        (AXOLOTL | {"bf16": "auto", "fp16": True}, "train.precision", "fp16"),
        (AXOLOTL | {"adam_beta1": 0}, "train.optimizer.betas", [0, 0.999]),
        (AXOLOTL | {"activation_checkpointing": True}, "train.recompute", "all"),
        (AXOLOTL | {"fsdp_config": {"fsdp_activation_checkpointing": True}}, "train.recompute", "all"),
        (AXOLOTL | {"processor_type": "AutoProcessor"}, "model.vision", "train"),
        (AXOLOTL | {"model_config": {"output_router_logits": True}}, "train.balancing_loss", "auto"),
        (LORA | {"load_in_4bit": True}, "model.quantize", None),
        (LLAMA_FACTORY | {"add_tokens": "<a>"}, "model.lora.also_train", ["embed_tokens", "lm_head"]),
        (LLAMA_FACTORY | {"val_size": 0.1, "eval_steps": 5}, "eval.every", None),
        (LLAMA_FACTORY | {"template": "qwen3_nothink", "enable_thinking": False}, "data.chat_template_args", {}),
    ],
)
def test_a_key_has_the_meaning_that_the_other_trainer_gives_it(tmp_path, config, setting, value):
    job, headings = imported(tmp_path, config)
    assert attrgetter(setting)(job) == value and UNSUPPORTED not in headings.values()


def test_a_continued_adapter_has_the_bare_base_as_its_reference(tmp_path):
    config = LLAMA_FACTORY | {"stage": "dpo", "adapter_name_or_path": "saves/sft", "model_revision": "v2"}
    job, headings = imported(tmp_path, config, PAIRS)
    assert (job.model.init_from, job.objective.reference, job.objective.revision) == ("saves/sft", "a/b", "v2")
    assert headings["adapter_name_or_path"] == CARRIED
    _, headings = imported(tmp_path, config | {"quantization_bit": 4}, PAIRS)
    assert headings["adapter_name_or_path"] == DIFFERENT


def test_fractions_of_the_run_become_the_steps_that_transformers_makes_of_them(tiny, tmp_path):
    rows = str(write_rows(tmp_path / "rows.jsonl", [CHAT] * 15))
    datasets = [{"path": rows, "type": "chat_template"}]
    config = {"base_model": tiny("llama"), "datasets": datasets, "test_datasets": datasets, "num_epochs": 2}
    config |= {"evals_per_epoch": 4, "saves_per_epoch": 3, "warmup_ratio": 1.0, "learning_rate": 0.3}
    job, _ = imported(tmp_path, config)
    resolved = spec_of(job, f"storage={tmp_path}/runs").job
    # transformers rounds a fraction up, for the warm-up and for intervals alike.
    expected = [TrainingArguments(tmp_path, warmup_steps=1 / times).get_warmup_steps(30) for times in (8, 6)]
    assert resolved.train.steps == 30 and [resolved.eval.every, resolved.checkpoint.every] == expected == [4, 5]
    assert [learning_rate(resolved.train, step) for step in (1, 15, 30)] == pytest.approx([0.01, 0.15, 0.3])


def test_the_size_and_the_folder_of_images_are_carried_over(tmp_path):
    config = LLAMA_FACTORY | {"template": "qwen2_vl", "image_max_pixels": 4096, "media_dir": "pictures"}
    job, headings = imported(tmp_path, config, IMAGES)
    assert (job.model.processor, job.data.train[0].image_root) == ({"max_pixels": 4096}, "pictures")
    assert headings["image_max_pixels"] == headings["media_dir"] == CARRIED

    job, _ = imported(tmp_path, LLAMA_FACTORY | {"template": "qwen2_vl"}, IMAGES)
    assert (job.model.processor, job.data.train[0].image_root) == ({"max_pixels": 768 * 768}, str(tmp_path))

    job, headings = imported(tmp_path, config)
    assert not job.model.processor and headings["image_max_pixels"] == NOT_NEEDED


@pytest.mark.parametrize(
    ("template", "model_type", "projector"),
    [
        ("qwen2_vl", "qwen2_5_vl", "visual.merger"),
        ("qwen3_vl", "qwen3_vl", "visual.merger"),
        ("llava", "llava", "multi_modal_projector"),
    ],
)
def test_an_unfrozen_tower_trains_without_its_projector(tmp_path, template, model_type, projector):
    model_config = AutoConfig.for_model(model_type)
    model_config.text_config.num_hidden_layers = 1
    with torch.device("meta"):
        model = AutoModelForImageTextToText.from_config(model_config)
    names = [name for name, _ in model.named_modules()]
    linear = [name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)]
    config = LLAMA_FACTORY | {"template": template, "freeze_vision_tower": False}

    job, headings = imported(tmp_path, config, IMAGES)
    assert job.model.vision == "train" and headings["freeze_vision_tower"] == CARRIED
    expected = [name for name in linear if projector not in name and name != "lm_head"]
    assert matched("targets", job.model.lora.targets, linear, "") == expected

    job, _ = imported(tmp_path, config | {"finetuning_type": "full"}, IMAGES)
    assert matched("freeze", job.model.freeze, names, "") == [f"model.{projector}"]

    only_projector = {"finetuning_type": "full", "freeze_vision_tower": True, "freeze_multi_modal_projector": False}
    job, _ = imported(tmp_path, config | only_projector, IMAGES)
    frozen = tuple(matched("freeze", job.model.freeze, names, ""))
    trained = [name for name, _ in model.named_parameters() if not name.startswith(frozen)]
    assert all("language_model" in name or "lm_head" in name or projector in name for name in trained)
    assert any(projector in name for name in trained)


@pytest.mark.parametrize("value", [0, 0.5, -2, "two"])
@pytest.mark.parametrize("key", ["context_parallel_size", "tensor_parallel_size", "micro_batch_size"])
def test_a_size_that_is_no_count_is_reported(tmp_path, key, value):
    job, headings = imported(tmp_path, AXOLOTL | {key: value})
    assert headings[key] == DIFFERENT and (job.train.batch_size, job.parallel.context) == (1, 1)


ODD_VALUES = (
    None,
    True,
    False,
    0,
    1,
    -1,
    0.5,
    1e-320,
    1e300,
    float("nan"),
    "",
    "x",
    "{",
    [],
    [None],
    [[]],
    {},
    {1: {}},
)
AXOLOTL_KEYS = """context_parallel_size sequence_parallel_degree tensor_parallel_size batch_size micro_batch_size
gradient_accumulation_steps ray_num_workers evals_per_epoch saves_per_epoch num_epochs warmup_steps warmup_ratio bf16
lr_scheduler lr_scheduler_kwargs cosine_min_lr_ratio learning_rate adapter lora_target_modules lora_target_parameters
lora_model_dir tokens special_tokens model_config pretraining_dataset test_datasets val_set_size chat_template trl
chat_template_jinja fsdp_config plugins output_dir max_steps eval_strategy processor_type dpo_loss_type hub_model_id"""
DATASET_KEYS = "type name split data_files roles message_property_mappings field_messages field_chosen chat_template"
LLAMA_FACTORY_KEYS = """per_device_train_batch_size tensor_model_parallel_size lora_rank lora_target finetuning_type
max_samples add_tokens template image_max_pixels media_dir freeze_vision_tower eval_dataset val_size report_to pref_loss
adapter_name_or_path warmup_steps lr_scheduler_type eval_strategy quantization_bit early_stopping_steps"""
ENTRY_KEYS = "columns tags formatting num_samples split hf_hub_url file_name"


def odd_settings(keys, draw, count):
    return {key: draw.choice(ODD_VALUES) for key in draw.sample(keys.split(), count)}


@pytest.mark.parametrize("rounds", [20, pytest.param(500, marks=pytest.mark.release)])
def test_any_value_gives_a_job_or_an_explanation(tmp_path, rounds):
    draw = random.Random(0)
    jobs = 0
    for _ in range(rounds):
        custom = odd_settings("format field_input system_prompt prompt_format field_system", draw, 2)
        dataset = {"path": "rows.jsonl", "type": draw.choice([custom, "chat_template", "chatml.intel"])}
        datasets = [dataset | odd_settings(DATASET_KEYS, draw, 1)]
        axolotl = LORA | {"rl": draw.choice([None, "dpo", "kto"]), "datasets": datasets}
        llama_factory = LLAMA_FACTORY | {"stage": draw.choice(["sft", "pt", "dpo", "kto"])}
        entry = IMAGES | odd_settings(ENTRY_KEYS, draw, 1)
        for config, keys in ((axolotl, AXOLOTL_KEYS), (llama_factory, LLAMA_FACTORY_KEYS)):
            file = config_file(tmp_path, config | odd_settings(keys, draw, 4), entry)
            with suppress(JobError):
                translation = import_config(file, 4)
                assert "model" in yaml.safe_load(translation.job_file()) and translation.summary()
                jobs += 1
    assert jobs > rounds
