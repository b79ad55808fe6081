"""Translates a LLaMA-Factory config, and the entries of `dataset_info.json` that it names."""

import json
from pathlib import Path
from typing import Any

from raytrain_app.config.schema.objective import settings_class
from raytrain_app.errors import JobError, first_line
from raytrain_app.storage.small_files import read_small
from raytrain_app.storage.text import decode
from raytrain_app.tools.importing import objectives
from raytrain_app.tools.importing.common import (
    mark_remaining_keys,
    placeholder,
    quantize,
    set_global_batch,
    translate_common,
    upload,
)
from raytrain_app.tools.importing.hiding import with_secrets_hidden
from raytrain_app.tools.importing.translation import NOT_NEEDED, Translation

SAME_VALUE = {
    "model_name_or_path": "model.path",
    "model_revision": "model.revision",
    "adapter_name_or_path": "model.init_from",
    "cutoff_len": "data.max_length",
    "default_system": "data.system",
    "num_train_epochs": "train.epochs",
}
LORA = {
    "lora_rank": "model.lora.rank",
    "lora_alpha": "model.lora.alpha",
    "lora_dropout": "model.lora.dropout",
    "use_dora": "model.lora.dora",
    "use_rslora": "model.lora.rslora",
}
# LLaMA-Factory's defaults, where they differ from raytrain's.
_DEFAULTS = {
    "data.max_length": 2048,
    "data.overlong": "truncate",
    "train.epochs": 3,
    "train.learning_rate": 5e-5,
    "train.schedule": "linear",
    "train.warmup": 0,
}
_ALPACA_COLUMNS = {"prompt": "instruction", "query": "input", "response": "output"}
_PREFERENCE_COLUMNS = {"chosen": "chosen", "rejected": "rejected", "kto_tag": "label"}
_TRACKERS = ("tensorboard", "mlflow", "wandb")


def translate(translation: Translation) -> None:
    """Fills the translation's settings and outcomes from a LLaMA-Factory config."""
    translation.settings |= _DEFAULTS
    translation.carry_all(SAME_VALUE)
    translate_common(translation)
    set_global_batch(translation, "per_device_train_batch_size", default=8)
    objectives.translate_llama_factory(translation)
    if translation.get("use_muon"):
        translation.carry("use_muon", "train.optimizer.kind", "muon")
    _translate_method(translation)
    _translate_data(translation)
    _translate_upload(translation)
    _translate_trackers(translation)
    mark_remaining_keys(translation)


def _translate_trackers(translation: Translation) -> None:
    requested = _names(translation.get("report_to", []))
    trackers = [name for name in requested if name in _TRACKERS]
    if trackers:
        translation.carry("report_to", "report.trackers", trackers)
    if requested == ["none"]:
        translation.mark_not_needed("report_to", "there are no trackers by default")
    elif trackers != requested:
        translation.mark_unsupported("report_to", f"the trackers are {', '.join(_TRACKERS)}")
    translation.mark_not_needed("run_name", "the run's name is used")


def _names(value: object) -> list[str]:
    """Returns the names in a list, or in a comma-separated string."""
    names = value if isinstance(value, list) else str(value).split(",")
    return [str(name).strip() for name in names]


def _translate_upload(translation: Translation) -> None:
    """Translates the Hub settings.

    LLaMA-Factory's trainer uploads only with `push_to_hub`. Its export command uploads whenever a repository is named.
    """
    if translation.is_on("push_to_hub") and translation.get("hub_model_id"):
        upload(translation, "hub_model_id")
        translation.mark_unsupported("export_hub_model_id", "a job uploads to one repository, which is hub_model_id")
    else:
        upload(translation, "export_hub_model_id")
        translation.mark_not_needed("hub_model_id", "push_to_hub is not on, so nothing is uploaded there")
    if translation.is_on("push_to_hub") and "export.hub" in translation.settings:
        translation.carry("hub_private_repo", "export.private")
    else:
        translation.mark_not_needed(
            "hub_private_repo", "it applies only with push_to_hub, and a repository is private by default"
        )


def _translate_method(translation: Translation) -> None:
    method = translation.get("finetuning_type", "lora")
    if method != "lora":
        translation.carry("finetuning_type", "model.lora", None)
        if method != "full":
            translation.mark_unsupported(
                "finetuning_type", "all weights are trained; or set model.freeze or model.lora"
            )
        translation.mark_matching(NOT_NEEDED, {r"lora_\w+": "there is no adapter"})
        return
    rank = translation.number("lora_rank", 8)
    translation.settings |= {"model.lora.rank": rank, "model.lora.alpha": 2 * rank}
    translation.mark_carried("finetuning_type", "model.lora")
    translation.carry_all(LORA)
    targets = _names(translation.get("lora_target"))
    translation.carry("lora_target", "model.lora.targets", "all-linear" if targets == ["all"] else targets)
    translation.carry("additional_target", "model.lora.also_train", _names(translation.get("additional_target")))
    is_bnb = translation.get("quantization_method", "bnb") in ("bnb", "bitsandbytes")
    if translation.number("quantization_bit") == 4 and is_bnb and translation.get("quantization_type", "nf4") == "nf4":
        quantize(translation, "quantization_bit", "quantization_method", "quantization_type")


def _translate_data(translation: Translation) -> None:
    folder, catalog = _catalog(translation)
    for key, target in (("dataset", "data.train"), ("eval_dataset", "data.eval")):
        if translation.get(key):
            translation.mark_carried(key, target)
            translation.settings[target] = [
                _source(translation, key, name, folder, catalog) for name in _names(translation.get(key))
            ]
    for key in ("dataset_dir", "max_samples"):
        translation.mark_carried(key, "data.train")
    if 0 < translation.number("val_size") < 1:
        translation.carry("val_size", "data.eval_fraction")
    for key, value in (("train_on_prompt", "all"), ("mask_history", "last")):
        if translation.get(key):
            translation.carry(key, "data.targets", value)
    if translation.get("disable_shuffling"):
        translation.carry("disable_shuffling", "data.shuffle", False)
    translation.carry(
        "enable_thinking", "data.chat_template_args", {"enable_thinking": translation.get("enable_thinking")}
    )
    for key in ("add_tokens", "add_special_tokens"):
        earlier_tokens = translation.settings.get("model.add_tokens", [])
        translation.carry(key, "model.add_tokens", earlier_tokens + _names(translation.get(key)))
    if translation.get("template") in ("default", "empty", "alpaca", "vicuna"):
        translation.mark_unsupported(
            "template", "the tokenizer's own template is used; for another, set data.chat_template"
        )
    elif translation.get("template") == "chatml":
        translation.carry("template", "data.chat_template")
    else:
        translation.mark_not_needed(
            "template", "the tokenizer's own template is used; for a base model, set data.chat_template"
        )


def _source(translation: Translation, key: str, name: str, folder: Path, catalog: dict[str, Any]) -> dict[str, Any]:
    """Returns the source for the dataset called `name`, which the config lists under `key`."""
    entry = with_secrets_hidden(catalog.get(name))
    limits = []
    if translation.number("max_samples"):
        limits.append(int(translation.number("max_samples")))
    source: dict[str, Any]
    if isinstance(entry, dict) and (entry.get("file_name") or entry.get("hf_hub_url")):
        source = {"path": entry.get("hf_hub_url") or str(folder / str(entry["file_name"]))}
        if entry.get("subset"):
            source["config"] = entry["subset"]
        if entry.get("split"):
            source["split"] = entry["split"]
        if isinstance(entry.get("num_samples"), int):
            limits.append(entry["num_samples"])
        source |= _column_settings(translation, key, name, entry)
    else:
        why = f"no file or Hub data set is listed for {name} in dataset_info.json, so its path is a guess"
        translation.mark_unsupported(key, why)
        source = {"path": str(folder / f"{name}.json")}
    if limits:
        source["limit"] = min(limits)
    return source


def _column_settings(translation: Translation, key: str, name: str, entry: dict[str, Any]) -> dict[str, str]:
    """Returns the source settings that read a dataset's `columns`, and reports the columns that are left unread."""
    columns = entry["columns"] if isinstance(entry.get("columns"), dict) else {}
    alpaca_columns = {part: columns.get(part, default) for part, default in _ALPACA_COLUMNS.items()}
    objective = settings_class(objectives.kind_of(translation))
    row_kind = objective.rows
    settings = {}
    if entry.get("formatting") in ("sharegpt", "openai"):
        settings["messages"] = columns.get("messages", "conversations")
    elif translation.get("stage") == "pt":
        settings["text"] = placeholder(alpaca_columns["prompt"])
    elif alpaca_columns != _ALPACA_COLUMNS:
        settings["prompt"] = placeholder(alpaca_columns["prompt"])
        if "query" in columns:
            settings["prompt"] += "\n" + placeholder(alpaca_columns["query"])
        if row_kind != "pairs":
            settings["completion"] = placeholder(alpaca_columns["response"])

    read_parts = {*_ALPACA_COLUMNS, "messages"}
    for part, setting in _PREFERENCE_COLUMNS.items():
        if setting in objective.labelling_keys and columns.get(part):
            settings[setting] = placeholder(columns[part])
            read_parts.add(part)
    if "prompt" not in settings:  # without templates, these columns are detected under their usual names
        read_parts.update(part for part in ("system", "tools", "history") if columns.get(part) == part)
    unread = [str(part) for part in columns if part not in read_parts]
    if unread:
        translation.mark_unsupported(key, f"{name} is carried over without its columns for {', '.join(unread)}")
    return settings


def _catalog(translation: Translation) -> tuple[Path, dict[str, Any]]:
    """Returns the data folder and the contents of its `dataset_info.json`.

    The folder is looked for in the current directory, and then in each folder above the config.
    """
    dataset_dir = Path(str(translation.get("dataset_dir", "data")))
    above_config = [parent / dataset_dir for parent in translation.file.resolve().parents]
    for folder in (dataset_dir, *above_config):
        file = folder / "dataset_info.json"
        if not file.is_file():
            continue
        try:
            text = decode(read_small(file))
            return folder, dict(json.loads(text))
        except (OSError, ValueError, TypeError) as error:
            raise JobError(f"{file}: can't read it ({first_line(error)}); mend it, and import again.") from None
    return dataset_dir, {}
