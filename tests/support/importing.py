"""Other trainers' configs through `raytrain import`."""

import json
from pathlib import Path

import yaml

from raytrain_app import load_job
from raytrain_app.tools.importing import import_config
from tests.support.commands import write_job

AXOLOTL = {"base_model": "a/b", "datasets": [{"path": "rows.jsonl", "type": "chat_template"}]}
LLAMA_FACTORY = {"model_name_or_path": "a/b", "dataset": "rows"}


def config_file(folder, config, entry=None):
    """Writes a config, and for LLaMA-Factory the catalog in which `entry` describes the dataset `rows`."""
    if "model_name_or_path" in config:
        (folder / "dataset_info.json").write_text(json.dumps({"rows": {"file_name": "rows.jsonl", **(entry or {})}}))
        config = {"dataset_dir": str(folder)} | config
    return Path(write_job(folder / "config.yml", config))


def imported(folder, config, entry=None):
    """The job that is printed for a config, and the heading that each of its keys is listed under."""
    translation = import_config(config_file(folder, config, entry), None)
    headings = {key: outcome.kind for key, outcome in translation.outcomes.items()}
    return load_job(yaml.safe_load(translation.job_file())), headings
