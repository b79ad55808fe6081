"""`raytrain import`."""

import json
from pathlib import Path

import pytest
import yaml
from typer.testing import CliRunner

from raytrain_app import JobError, load_job
from raytrain_app.cli.main import app
from raytrain_app.tools.importing import axolotl, common, import_config, llama_factory
from raytrain_app.tools.importing.axolotl.grpo import SAME_VALUE as AXOLOTL_GRPO
from raytrain_app.tools.importing.axolotl.tuning import LORA as AXOLOTL_LORA
from raytrain_app.tools.importing.llama_factory.tuning import LORA as LLAMA_FACTORY_LORA
from raytrain_app.tools.importing.translation import CARRIED, DIFFERENT, NOT_NEEDED, UNSUPPORTED
from tests.support.commands import write_job
from tests.support.jobs import spec_of, write_rows

AXOLOTL = """
base_model: owner/model
adapter: qlora
load_in_4bit: true
load_in_8bit: false
lora_r: 8
peft_use_dora: true
lora_modules_to_save: [lm_head]
optimizer: paged_adamw_8bit
adam_beta2: 0.95
cosine_min_lr_ratio: 0.1
lora_alpha: 16
lora_target_modules: [q_proj, v_proj]
datasets:
  - {path: talks.jsonl, type: chat_template, split: train, field_messages: turns, roles_to_train: [assistant]}
  - {path: owner/sums, name: main, split: "train[:5%]", shards: 4, type: {field_instruction: q, field_output: a}}
val_set_size: 0.1
sequence_len: 512
sample_packing: true
micro_batch_size: "2"
gradient_accumulation_steps: 4
context_parallel_size: 2
num_epochs: 2
max_steps: 30
learning_rate: 2e-4
lr_scheduler: one_cycle
weight_decay: -1
evals_per_epoch: 1
fsdp_config: {offload_params: true, state_dict_type: FULL_STATE_DICT}
wandb_project: sums
wandb_entity:
hf_hub_token: hunter2
output_dir: ./out/first try
"new\\nname: injected": 1
"""


def keys_with_outcome(translation, kind):
    return {key for key, outcome in translation.outcomes.items() if outcome.kind == kind}


def test_axolotls_settings_for_experts_are_carried_over(tmp_path):
    config = {"base_model": "owner/model", "datasets": [{"path": "talks.jsonl", "type": "chat_template"}]}
    config |= {"adapter": "lora", "lora_target_linear": True, "expert_parallel_size": 2}
    config["lora_target_parameters"] = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    done = CliRunner().invoke(app, ["import", str(write_job(tmp_path / "config.yml", config)), "--workers=8"])
    job = load_job(yaml.safe_load(done.stdout))
    assert job.model.lora.experts and job.parallel.experts == 2


def test_an_axolotl_config_becomes_a_job_and_every_key_is_accounted_for(tmp_path):
    (file := tmp_path / "config.yml").write_text(AXOLOTL)
    done = CliRunner().invoke(app, ["import", str(file), "--workers=8"], catch_exceptions=False)
    job = yaml.safe_load(done.stdout)
    assert all("history" in source.pop("ignore") for source in job["data"]["train"])
    lora = {"rank": 8, "alpha": 16, "targets": ["q_proj", "v_proj"], "dora": True, "also_train": ["lm_head"]}
    prompt = "{if system}{system}{end if}{if input}{q} {input} {else}{q} {end if}"
    assert job == {
        "name": "first try",
        "storage": "./out",
        "seed": 42,
        "model": {
            "path": "owner/model",
            "quantize": "nf4",
            "lora": lora | {"train_tokens": []},
        },
        "data": {
            "train": [
                {"path": "talks.jsonl", "messages": "turns"},
                {"path": "owner/sums", "config": "main", "split": "train[:5%]", "prompt": prompt, "completion": "{a}"},
            ],
            "eval_fraction": 0.1,
            "max_length": 512,
            "overlong": "drop",
            "special_tokens": "keep",
        },
        "train": {
            "batch_size": 2 * 4 * 8 // 2,
            "epochs": 2,
            "steps": 30,
            "learning_rate": 2e-4,
            "warmup": 0.03,
            "optimizer": {"kind": "adamw8bit", "betas": [0.9, 0.95]},
        },
        "parallel": {"context": 2, "offload": True},
        "checkpoint": {"every": "epoch", "keep": 4},
        "eval": {"every": 0.5},
        "report": {"trackers": ["wandb"], "project": "sums"},
    }
    assert all(f"#   {key}" in done.stdout for key in yaml.safe_load(AXOLOTL) if "\n" not in key)
    assert "hunter2" not in done.output and "packed sequences" in done.stderr and "lr_scheduler" in done.stderr
    translation = import_config(file, None)
    assert keys_with_outcome(translation, UNSUPPORTED) == {"datasets[1].shards", "new\nname: injected"}
    assert {"lr_scheduler", "weight_decay", "sample_packing"} <= keys_with_outcome(translation, DIFFERENT)
    assert {"load_in_8bit", "wandb_entity", "datasets[0].roles_to_train"} <= keys_with_outcome(translation, NOT_NEEDED)
    with pytest.raises(JobError, match="a config for Axolotl, not a job file; convert it with: raytrain import"):
        load_job(file)


def test_a_llama_factory_config_keeps_its_defaults_and_trains_on_its_catalogs_files(tiny, tmp_path):
    (data := tmp_path / "data").mkdir()
    write_rows(data / "sums.jsonl", [{"q": f"{n}+1", "a": str(n + 1)} for n in range(9)])
    write_rows(data / "talks.jsonl", [{"log": [{"from": "human", "value": "sky?"}, {"from": "gpt", "value": "red"}]}])
    catalog = {
        "sums": {"file_name": "sums.jsonl", "columns": {"prompt": "q", "response": "a"}},
        "talks": {"file_name": "talks.jsonl", "formatting": "sharegpt", "columns": {"messages": "log"}},
    }
    (data / "dataset_info.json").write_text(json.dumps(catalog))
    (tmp_path / "examples").mkdir()
    config = {"model_name_or_path": tiny("llama"), "stage": "sft", "dataset": "sums, talks", "max_samples": 5}
    config |= {"lora_rank": 4, "per_device_train_batch_size": 2, "mask_history": True, "output_dir": f"{tmp_path}/a/b"}
    config |= {"quantization_bit": 4, "use_rslora": True, "additional_target": "lm_head,norm", "use_muon": True}
    translation = import_config(Path(write_job(tmp_path / "examples/sft.yaml", config)), None)
    assert keys_with_outcome(translation, CARRIED) >= config.keys()
    (tmp_path / "job.yaml").write_text(translation.job_file())
    job = (spec := spec_of(tmp_path / "job.yaml")).job
    assert spec.train.rows_by_source() == (5, 1) and spec.folder.path.text == f"{tmp_path}/a/b"
    assert (job.model.lora.alpha, job.train.steps, job.train.learning_rate, job.data.targets) == (8, 9, 5e-5, "last")
    assert (job.model.quantize, job.model.lora.also_train, spec.optimizer.name) == ("nf4", ["lm_head", "norm"], "Muon")

    unlisted = import_config(Path(write_job(tmp_path / "sft.yaml", config | {"dataset": "other"})), None)
    assert keys_with_outcome(unlisted, UNSUPPORTED) == {"dataset"}


@pytest.mark.parametrize(
    ("text", "message"),
    [("model: {path: a}", "neither Axolotl's base_model"), ("base_model: a/b", "data.train: missing")],
)
def test_what_makes_no_job_is_refused(tmp_path, text, message):
    (tmp_path / "config.yml").write_text(text)
    with pytest.raises(JobError, match=message):
        import_config(tmp_path / "config.yml", None)


def test_the_manual_lists_every_key_that_is_carried_as_it_is():
    page = (Path(__file__).parents[3] / "docs/migrating.md").read_text()
    tables = (common.SAME_VALUE, axolotl.SAME_VALUE, AXOLOTL_LORA, llama_factory.SAME_VALUE, LLAMA_FACTORY_LORA)
    rows = [line for line in page.splitlines() if line.startswith("|")]
    pairs = [pair for table in tables for pair in table.items()]
    pairs += [(key.removeprefix("trl."), target) for key, target in AXOLOTL_GRPO.items()]
    assert [pair for pair in pairs if not any(all(f"`{key}`" in row for key in pair) for row in rows)] == []


@pytest.mark.parametrize(
    ("config", "objective"),
    [
        ("rl: ipo\nrl_beta: 0.3\nrpo_alpha: 0.2", {"kind": "dpo", "loss": "ipo", "beta": 0.3, "sft_weight": 0.2}),
        ("rl: simpo\ncpo_alpha: 0\nsimpo_gamma: 1", {"kind": "simpo", "beta": 0.1, "sft_weight": 0, "margin": 1}),
        ("rl: dpo\nrl_beta: 0.3\ntrl: {beta: 0.2}\ndpo_label_smoothing: 0.1", {"kind": "dpo", "beta": 0.2}),
        ("reward_model: true\nnum_labels: 1", {"kind": "reward"}),
    ],
)
def test_axolotls_preference_keys_are_carried(tmp_path, config, objective):
    data = "datasets: [{path: p.jsonl, type: chat_template.default, field_messages: talk, field_chosen: good}]"
    (file := tmp_path / "config.yml").write_text(f"base_model: a/b\n{data}\n{config}")
    translation = import_config(file, None)
    job = yaml.safe_load(translation.job_file())
    assert job["objective"] == objective and not keys_with_outcome(translation, UNSUPPORTED)
    (source,) = job["data"]["train"]
    assert (source["messages"], source["chosen"], source["rejected"]) == ("talk", "{good}", "{rejected}")


@pytest.mark.parametrize(
    ("config", "objective", "row"),
    [
        (
            {"stage": "dpo", "pref_loss": "hinge", "pref_ftx": 0.5},
            {"kind": "dpo", "loss": "hinge", "sft_weight": 0.5, "beta": 0.1},
            2,
        ),
        ({"stage": "dpo", "pref_loss": "orpo", "pref_beta": 0.2}, {"kind": "orpo", "beta": 0.2}, 2),
        ({"stage": "rm"}, {"kind": "reward"}, 2),
        ({"stage": "kto", "kto_chosen_weight": 2}, {"kind": "kto", "desirable_weight": 2, "beta": 0.1}, 1),
    ],
)
def test_llama_factorys_stages_become_jobs_that_read_its_data(tiny, tmp_path, config, objective, row):
    asked, reply = {"from": "human", "value": "sky?"}, {"from": "gpt", "value": "blue"}
    pair = {"talk": [asked], "good": reply, "bad": reply | {"value": "red"}}
    write_rows(tmp_path / "rows.jsonl", [pair if row == 2 else {"talk": [asked, reply], "ok": False}])
    columns = {"messages": "talk"} | ({"chosen": "good", "rejected": "bad"} if row == 2 else {"kto_tag": "ok"})
    entry = {"file_name": "rows.jsonl", "formatting": "sharegpt", "ranking": row == 2, "columns": columns}
    (tmp_path / "dataset_info.json").write_text(json.dumps({"mine": entry}))
    config |= {"model_name_or_path": tiny("llama"), "dataset": "mine", "dataset_dir": str(tmp_path)}
    translation = import_config(Path(write_job(tmp_path / "config.yaml", config)), None)
    job = yaml.safe_load(translation.job_file())
    assert job["objective"] == objective and not keys_with_outcome(translation, UNSUPPORTED)
    assert len(spec_of(job, f"storage={tmp_path}/runs").train) == row
