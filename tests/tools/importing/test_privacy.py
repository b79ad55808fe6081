"""`raytrain import` prints no secret, and makes no job that sends out more than the config did."""

import json

import pytest
import yaml

from raytrain_app import JobError
from raytrain_app.tools.importing import import_config

AXOLOTL = "base_model: a/b\ndatasets: [{path: rows.jsonl, type: alpaca}]\n"
LLAMA_FACTORY = "model_name_or_path: a/b\ndataset: rows\n"
TOKEN = "hf_hunter2" + "a" * 30
HEX = "9f86d081884c7d659a2feaa0c55ad015a3bf4f1b"


def imported(tmp_path, text):
    (file := tmp_path / "config.yml").write_text(text)
    return import_config(file, None)


@pytest.mark.parametrize(
    ("trainer", "settings", "export"),
    [
        (AXOLOTL, "hub_model_id: me/m\npush_to_hub: false\nhub_private_repo: false", None),
        (AXOLOTL, "hub_model_id: me/m\npush_to_hub: 'false'", None),
        (AXOLOTL, "hub_model_id: me/m\nhub_private_repo: false", {"hub": "me/m"}),
        (LLAMA_FACTORY, "hub_model_id: me/m\npush_to_hub: false\nhub_private_repo: false", None),
        (LLAMA_FACTORY, "hub_model_id: me/m\nhub_private_repo: false", None),
        (LLAMA_FACTORY, "export_hub_model_id: me/m\npush_to_hub: false", None),
        (LLAMA_FACTORY, "export_hub_model_id: me/m\nhub_private_repo: false", {"hub": "me/m"}),
        (LLAMA_FACTORY, "push_to_hub: true", None),
        (LLAMA_FACTORY, "hub_model_id: me/m\npush_to_hub: true", {"hub": "me/m"}),
        (LLAMA_FACTORY, "hub_model_id: a/m\npush_to_hub: yes\nhub_private_repo: no", {"hub": "a/m", "private": False}),
    ],
)
def test_the_job_uploads_only_if_the_config_did(tmp_path, trainer, settings, export):
    assert yaml.safe_load(imported(tmp_path, trainer + settings).job_file()).get("export") == export


@pytest.mark.parametrize("off", ["use_wandb: false", "wandb_mode: disabled", "wandb_mode: offline"])
def test_a_tracker_that_is_off_stays_off(tmp_path, off):
    job = yaml.safe_load(imported(tmp_path, f"{AXOLOTL}wandb_project: p\nuse_mlflow: 'false'\n{off}").job_file())
    assert "trackers" not in job["report"]


@pytest.mark.parametrize(
    "text",
    [
        AXOLOTL + "output_dir: s3://bucket/run?secret_key=hunter2",
        AXOLOTL + "output_dir: s3://me:hunter2@bucket",
        AXOLOTL + f"output_dir: out/{TOKEN}",
        AXOLOTL + "overrides_of_model_config: {token: hunter2, deep: {db_password: hunter2}}",
        AXOLOTL + "chat_template_kwargs: {api_key: hunter2}",
        AXOLOTL + "seed: hunter2\nlora_model_dir: [hunter2]",
        AXOLOTL + f"wandb_project: {HEX}\nrevision_of_model: {TOKEN}\n{TOKEN}: 1",
        LLAMA_FACTORY + f"default_system: Call the API with {TOKEN} please",
        AXOLOTL + "hub_token: !hunter2 x",
        AXOLOTL + "hub_token: *hunter2",
        f"base_model: {TOKEN}\ndatasets: [{{path: rows.jsonl}}]",
        LLAMA_FACTORY + "eval_dataset: s3://me:hunter2@bucket/rows",
        LLAMA_FACTORY + "eval_dataset: listed",
    ],
)
def test_no_secret_is_printed(tmp_path, text):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/dataset_info.json").write_text(json.dumps({"listed": {"file_name": "s3://me:hunter2@bucket/a"}}))
    try:
        translation = imported(tmp_path, text)
        printed = translation.job_file() + translation.summary()
        assert "hidden_secret" not in str(yaml.safe_load(translation.job_file()))
    except JobError as error:
        printed = str(error).replace(str(tmp_path), "")
    assert "hunter2" not in printed and HEX not in printed


def test_what_is_no_secret_is_carried_over(tmp_path):
    settings = "overrides_of_model_config: {token: hunter2, pad_token_id: 0, bos_token: <s>, hidden_act: gelu}\n"
    translation = imported(tmp_path, f"{AXOLOTL}{settings}revision_of_model: {HEX}\noutput_dir: out/{HEX}")
    job = yaml.safe_load(translation.job_file())
    assert job["model"]["config"] == {"pad_token_id": 0, "bos_token": "<s>", "hidden_act": "gelu"}
    assert job["model"]["revision"] == job["name"] == HEX and "all but token" in translation.summary()
