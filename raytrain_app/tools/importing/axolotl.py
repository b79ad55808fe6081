"""Translates an Axolotl config."""

import re
from typing import Any

from raytrain_app.config.schema.objective import settings_class
from raytrain_app.tools.importing import objectives
from raytrain_app.tools.importing.common import (
    mark_remaining_keys,
    placeholder,
    quantize,
    set_global_batch,
    translate_common,
    upload,
)
from raytrain_app.tools.importing.translation import NOT_NEEDED, Translation

SAME_VALUE = {
    "base_model": "model.path",
    "revision_of_model": "model.revision",
    "overrides_of_model_config": "model.config",
    "model_config": "model.config",
    "tokens": "model.add_tokens",
    "lora_model_dir": "model.init_from",
    "sequence_len": "data.max_length",
    "chat_template_kwargs": "data.chat_template_args",
    "default_system_message": "data.system",
    "shuffle_merged_datasets": "data.shuffle",
    "num_epochs": "train.epochs",
    "context_parallel_size": "parallel.context",
    "sequence_parallel_degree": "parallel.context",
    "expert_parallel_size": "parallel.experts",
    "wandb_project": "report.project",
    "wandb_entity": "report.entity",
    "mlflow_experiment_name": "report.project",
}
LORA = {
    "lora_r": "model.lora.rank",
    "lora_alpha": "model.lora.alpha",
    "lora_dropout": "model.lora.dropout",
    "peft_use_dora": "model.lora.dora",
    "peft_use_rslora": "model.lora.rslora",
    "lora_modules_to_save": "model.lora.also_train",
}
_SOURCE_KEYS = {"name": "config", "split": "split", "revision": "revision", "field_messages": "messages"}
_DETECTED_TYPES = ("chat_template", "sharegpt", "input_output")
# For a dataset's keys, the values that describe how raytrain reads rows by default.
_DEFAULT_DATASET_VALUES: dict[str, tuple[object, ...]] = {
    r"message_field_role|message_property_mappings\.role": ("role", "from"),
    r"message_field_content|message_property_mappings\.content": ("content", "value"),
    r"field_thinking|template_thinking_key": ("reasoning_content", "reasoning", "thinking"),
    "field_tools": ("tools",),
    "field_system": ("system",),
    "message_field_training": ("train", "training"),
    "message_field_training_detail": ("train_detail",),
    "roles_to_train": (["assistant"], ["gpt"], ["assistant", "gpt"], ["gpt", "assistant"]),
    "train_on_eos|train_on_eot": ("turn",),
    "split_thinking": (True,),
    "chat_template": ("tokenizer_default",),
}
_FILE_LOADERS = ("json", "csv", "parquet", "text", "arrow")  # as a `path`, these name a format and not a folder
_HUB_NAME = re.compile(r"\w[\w.-]*/(?!.*\.(jsonl?|csv|parquet|txt)$)[\w.-]+")
_SPEED_PLUGINS = re.compile(r"liger|cut_cross_entropy|kernels", re.IGNORECASE)


def translate(translation: Translation) -> None:
    """Fills the translation's settings and outcomes from an Axolotl config."""
    translation.carry_all(SAME_VALUE)
    translate_common(translation)
    objectives.translate_axolotl(translation)
    _translate_lora(translation)
    _translate_data(translation)
    context = translation.number("context_parallel_size") or translation.number("sequence_parallel_degree", 1)
    set_global_batch(translation, "micro_batch_size", default=1, context=int(context))
    for key, target in (("evals_per_epoch", "eval.every"), ("saves_per_epoch", "checkpoint.every")):
        if translation.number(key):
            note = "" if translation.get(key) == 1 else "once an epoch; for more, give a number of steps"
            translation.carry(key, target, "epoch", note)
    for key in translation.expand("fsdp_config"):
        if key.endswith("offload_params") and translation.get(key):
            translation.carry(key, "parallel.offload")
    _translate_upload(translation)
    _translate_trackers(translation)
    for key in translation.expand("plugins"):
        if _SPEED_PLUGINS.search(str(translation.get(key))):
            translation.mark_not_needed(key, "it only affects speed or memory")
    translation.mark_matching(NOT_NEEDED, {r"loss_watchdog_\w+": "a run stops if its loss is not finite"})
    mark_remaining_keys(translation)


def _translate_upload(translation: Translation) -> None:
    upload(translation, "hub_model_id")
    if "export.hub" in translation.settings and translation.is_off("hub_private_repo"):
        translation.mark_unsupported(
            "hub_private_repo", "Axolotl uploads privately all the same; to publish, set export.private"
        )
    elif "export.hub" in translation.settings:
        translation.mark_not_needed("hub_private_repo", "a repository is private by default")


def _translate_trackers(translation: Translation) -> None:
    trackers = [name for name in ("mlflow", "tensorboard") if translation.is_on(f"use_{name}")]
    if translation.get("wandb_mode") in ("disabled", "offline", "dryrun"):
        for key in ("wandb_mode", "use_wandb"):
            translation.mark_unsupported(
                key, "nothing is sent to W&B; to log offline, add the tracker and set WANDB_MODE=offline"
            )
    elif translation.is_on("use_wandb") or (translation.get("wandb_project") and not translation.is_off("use_wandb")):
        trackers.insert(0, "wandb")
    if trackers:
        translation.settings["report.trackers"] = trackers
    for name in trackers:
        translation.mark_carried(f"use_{name}", "report.trackers")
    for key in ("wandb_name", "mlflow_run_name"):
        translation.mark_not_needed(key, "the run's name is used")


def _translate_lora(translation: Translation) -> None:
    if translation.get("adapter") not in ("lora", "qlora"):
        translation.mark_matching(NOT_NEEDED, {r"lora_\w+": "there is no adapter"})
        return
    translation.carry("adapter", "model.lora", {})
    if translation.get("adapter") == "qlora" or translation.get("load_in_4bit"):
        quantize(translation, "load_in_4bit")
    translation.carry_all(LORA)
    parameters = translation.get("lora_target_parameters")
    if isinstance(parameters, list) and parameters and all("experts." in str(name) for name in parameters):
        translation.carry(
            "lora_target_parameters", "model.lora.experts", True, "every matrix of every expert is adapted"
        )
    if translation.get("lora_target_linear"):
        translation.carry("lora_target_linear", "model.lora.targets", "all-linear")
        translation.mark_not_needed("lora_target_modules", "every linear layer is a target")
    elif isinstance(translation.get("lora_target_modules"), list):
        translation.carry("lora_target_modules", "model.lora.targets")
    else:
        translation.mark_unsupported(
            "lora_target_modules",
            "it is a regular expression; every linear layer is a target, unless you list patterns",
        )


def _translate_data(translation: Translation) -> None:
    for key, target in (
        ("pretraining_dataset", "data.train"),
        ("datasets", "data.train"),
        ("test_datasets", "data.eval"),
    ):
        sources = []
        for item in translation.expand(key):
            sources += _sources(translation, item, target)
        if sources:
            translation.settings[target] = sources
    translation.settings["data.overlong"] = "drop"
    overlong = {"drop": "drop", "truncate": "truncate", "raise": "error"}
    translation.carry_choice("excess_length_strategy", "data.overlong", overlong, "long rows are dropped")
    if 0 < translation.number("val_set_size") < 1:
        translation.carry("val_set_size", "data.eval_fraction")
    elif translation.number("val_set_size"):
        translation.mark_unsupported("val_set_size", "it counts rows; give data.eval_fraction as a fraction")
    translation.carry_choice(
        "train_on_inputs", "data.targets", {True: "all", False: "replies"}, "only replies are targets"
    )
    template = translation.get("chat_template")
    if translation.get("chat_template_jinja"):
        translation.carry("chat_template_jinja", "data.chat_template")
        translation.mark_carried("chat_template", "data.chat_template")
    elif template == "chatml":
        translation.carry("chat_template", "data.chat_template")
    elif str(template).startswith("tokenizer_default"):
        translation.mark_not_needed("chat_template", "the tokenizer's own template is the default")
    else:
        translation.mark_unsupported(
            "chat_template", "the tokenizer's own template is used; for another, set data.chat_template"
        )
    translation.mark_not_needed("eot_tokens", "the end-of-turn token is found in the chat template")
    for key in translation.expand("special_tokens"):
        if key.endswith((".pad_token", ".eos_token")):
            translation.mark_not_needed(
                key, "nothing is padded, and the token that ends the replies becomes a stop token"
            )


def _sources(translation: Translation, item: str, target: str) -> list[dict[str, Any]]:
    """Returns the sources that one entry of `datasets` stands for."""
    entry = translation.get(item)
    if not isinstance(entry, dict) or "path" not in entry:
        return []
    keys = translation.expand(item)
    source = {setting: entry[name] for name, setting in _SOURCE_KEYS.items() if entry.get(name)}
    for name in ("path", *_SOURCE_KEYS):
        translation.mark_carried(f"{item}.{name}", target)
    source |= _templates(translation, item, entry, target)
    translation.mark_not_needed(f"{item}.ds_type", "the format is detected")
    keys += translation.expand(f"{item}.message_property_mappings")
    for key in keys:
        name = key.removeprefix(f"{item}.")
        if key not in translation.outcomes and translation.get(key) in _default_values(name):
            translation.mark_not_needed(key, "rows are read that way by default")
    is_on_hub = bool(_HUB_NAME.fullmatch(str(entry["path"])))
    paths = [entry["path"]]
    files = entry.get("data_files")
    if files and not is_on_hub and isinstance(files, str | list):
        if isinstance(files, str):
            files = [files]
        folder = "" if entry["path"] in _FILE_LOADERS else f"{entry['path']}/"
        paths = [f"{folder}{file}" for file in files]
        translation.mark_carried(f"{item}.data_files", target)
    if source.get("split") == "train" and not is_on_hub:  # `datasets` calls any local file's rows the train split
        del source["split"]
    return [{"path": path, **source} for path in paths]


def _default_values(name: str) -> tuple[object, ...]:
    """Returns the values of a dataset's key that need no setting in raytrain."""
    for pattern, values in _DEFAULT_DATASET_VALUES.items():
        if re.fullmatch(pattern, name):
            return values
    return ()


def _templates(translation: Translation, item: str, entry: dict[str, Any], target: str) -> dict[str, str]:
    """Returns the column templates that a dataset's `type` stands for."""
    kind = entry.get("type")
    key = f"{item}.type"
    if settings_class(objectives.kind_of(translation)).rows != "replies":
        return _preference_templates(translation, item, entry, target)
    if kind in ("completion", "pretrain"):
        column = next((name for name in ("field", "text_column") if entry.get(name)), None)
        translation.mark_carried(key, target)
        translation.mark_carried(f"{item}.{column}", target)
        return {"text": placeholder(entry[column] if column else "text")}
    if isinstance(kind, dict):
        fields = {name: kind.get(f"field_{name}") or name for name in ("instruction", "input", "output")}
        prompt = str(kind.get("format") or "{instruction}")
        prompt = re.sub(r"\{(instruction|input)\}", lambda found: placeholder(fields[found[1]]), prompt)
        translation.mark_carried(key, target, "the prompt also goes through the model's chat template, if it has one")
        templates = {"prompt": prompt, "completion": placeholder(fields["output"])}
        if kind.get("system_prompt"):
            templates["system"] = kind["system_prompt"]
        return templates
    if kind in _DETECTED_TYPES:
        translation.mark_not_needed(key, "the format is detected")
    elif str(kind).startswith("alpaca"):
        translation.mark_carried(key, target, "rows go through the model's chat template, not through Alpaca's prompt")
    else:
        translation.mark_unsupported(key, "the format is detected instead; check the result with raytrain data")
    return {}


def _preference_templates(translation: Translation, item: str, entry: dict[str, Any], target: str) -> dict[str, str]:
    """Returns the templates for the columns of a preference data set, which its `type` or its own keys may name."""
    kind = entry.get("type")
    is_pair = settings_class(objectives.kind_of(translation)).rows == "pairs"
    parts = ("prompt", "chosen", "rejected") if is_pair else ("prompt", "completion", "label")
    fields = {**entry, **kind} if isinstance(kind, dict) else entry
    named = {part: fields[f"field_{part}"] for part in parts if isinstance(fields.get(f"field_{part}"), str)}
    for part in named:
        translation.mark_carried(f"{item}.field_{part}", target)
    if isinstance(kind, dict):
        translation.mark_carried(
            f"{item}.type", target, "its columns go through the model's chat template, in place of its formats"
        )
    else:
        translation.mark_not_needed(
            f"{item}.type", "the columns are detected, and go through the model's chat template"
        )
    return {part: placeholder(column) for part, column in named.items()}
