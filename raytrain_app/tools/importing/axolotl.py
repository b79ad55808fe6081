"""Axolotl's keys."""

import re
from typing import Any

from raytrain_app.config.registry import OBJECTIVES
from raytrain_app.tools.importing import objectives
from raytrain_app.tools.importing.common import judge_the_rest, quantize, set_global_batch, translate_common, upload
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
_SOURCE = {"name": "config", "split": "split", "revision": "revision", "field_messages": "messages"}
_DETECTED = ("chat_template", "sharegpt", "input_output")
# The values for which rows are read here as they are there.
_AS_USUAL = {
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
_HUB_NAME = re.compile(r"\w[\w.-]*/(?!.*\.(jsonl?|csv|parquet|txt)$)[\w.-]+")
_SPEED_PLUGINS = re.compile(r"liger|cut_cross_entropy|kernels", re.IGNORECASE)


def translate(t: Translation) -> None:
    t.carry_all(SAME_VALUE)
    translate_common(t)
    objectives.translate_axolotl(t)
    _lora(t)
    _data(t)
    context = int(t.number("context_parallel_size", t.number("sequence_parallel_degree", 1)))
    set_global_batch(t, "micro_batch_size", 1, context)
    for key, target in (("evals_per_epoch", "eval.every"), ("saves_per_epoch", "checkpoint.every")):
        if t.number(key):
            t.carry(key, target, "epoch", "" if t.get(key) == 1 else "once an epoch; for more, give a number of steps")
    for key in t.expand("fsdp_config"):
        if key.endswith("offload_params") and t.get(key):
            t.carry(key, "parallel.offload")
    _upload(t)
    _trackers(t)
    for key in t.expand("plugins"):
        if _SPEED_PLUGINS.search(str(t.get(key))):
            t.not_needed(key, "it only affects speed or memory")
    t.judge_by_name(NOT_NEEDED, {r"loss_watchdog_\w+": "a run stops if its loss is not finite"})
    judge_the_rest(t)


def _upload(t: Translation) -> None:
    upload(t, "hub_model_id")
    if "export.hub" in t.settings and t.is_off("hub_private_repo"):
        t.unsupported("hub_private_repo", "Axolotl uploads privately all the same; to publish, set export.private")
    elif "export.hub" in t.settings:
        t.not_needed("hub_private_repo", "a repository is private by default")


def _trackers(t: Translation) -> None:
    trackers = [name for name in ("mlflow", "tensorboard") if t.is_on(f"use_{name}")]
    if t.get("wandb_mode") in ("disabled", "offline", "dryrun"):
        for key in ("wandb_mode", "use_wandb"):
            t.unsupported(key, "nothing is sent to W&B; to log offline, add the tracker and set WANDB_MODE=offline")
    elif t.is_on("use_wandb") or (t.get("wandb_project") and not t.is_off("use_wandb")):
        trackers.insert(0, "wandb")
    if trackers:
        t.settings["report.trackers"] = trackers
    for name in trackers:
        t.used(f"use_{name}", "report.trackers")
    for key in ("wandb_name", "mlflow_run_name"):
        t.not_needed(key, "the run's name is used")


def _lora(t: Translation) -> None:
    if t.get("adapter") not in ("lora", "qlora"):
        t.judge_by_name(NOT_NEEDED, {r"lora_\w+": "there is no adapter"})
        return
    t.carry("adapter", "model.lora", {})
    if t.get("adapter") == "qlora" or t.get("load_in_4bit"):
        quantize(t, "load_in_4bit")
    t.carry_all(LORA)
    parameters = t.get("lora_target_parameters")
    if isinstance(parameters, list) and parameters and all("experts." in str(name) for name in parameters):
        t.carry("lora_target_parameters", "model.lora.experts", True, "every matrix of every expert is adapted")
    if t.get("lora_target_linear"):
        t.carry("lora_target_linear", "model.lora.targets", "all-linear")
        t.not_needed("lora_target_modules", "every linear layer is a target")
    elif isinstance(t.get("lora_target_modules"), list):
        t.carry("lora_target_modules", "model.lora.targets")
    else:
        t.unsupported(
            "lora_target_modules",
            "it is a regular expression; every linear layer is a target, unless you list patterns",
        )


def _data(t: Translation) -> None:
    for key, target in (
        ("pretraining_dataset", "data.train"),
        ("datasets", "data.train"),
        ("test_datasets", "data.eval"),
    ):
        if sources := [source for item in t.expand(key) for source in _sources(t, item, target)]:
            t.settings[target] = sources
    t.settings["data.overlong"] = "drop"
    overlong = {"drop": "drop", "truncate": "truncate", "raise": "error"}
    t.choose("excess_length_strategy", "data.overlong", overlong, "long rows are dropped")
    if 0 < t.number("val_set_size") < 1:
        t.carry("val_set_size", "data.eval_fraction")
    elif t.number("val_set_size"):
        t.unsupported("val_set_size", "it counts rows; give data.eval_fraction as a fraction")
    t.choose("train_on_inputs", "data.targets", {True: "all", False: "replies"}, "only replies are targets")
    template = t.get("chat_template")
    if t.get("chat_template_jinja"):
        t.carry("chat_template_jinja", "data.chat_template")
        t.used("chat_template", "data.chat_template")
    elif template == "chatml":
        t.carry("chat_template", "data.chat_template")
    elif str(template).startswith("tokenizer_default"):
        t.not_needed("chat_template", "the tokenizer's own template is the default")
    else:
        t.unsupported("chat_template", "the tokenizer's own template is used; for another, set data.chat_template")
    t.not_needed("eot_tokens", "the end-of-turn token is found in the chat template")
    for key in t.expand("special_tokens"):
        if key.endswith((".pad_token", ".eos_token")):
            t.not_needed(key, "nothing is padded, and the token that ends the replies becomes a stop token")


def _sources(t: Translation, item: str, target: str) -> list[dict[str, Any]]:
    """Returns the sources that one entry of `datasets` stands for."""
    given = t.get(item)
    if not isinstance(given, dict) or "path" not in given:
        return []
    keys = t.expand(item)
    source = {ours: given[theirs] for theirs, ours in _SOURCE.items() if given.get(theirs)}
    for name in ("path", *_SOURCE):
        t.used(f"{item}.{name}", target)
    source |= _templates(t, item, given, target)
    t.not_needed(f"{item}.ds_type", "the format is detected")
    keys += t.expand(f"{item}.message_property_mappings")
    for key in keys:
        usual = next((values for names, values in _AS_USUAL.items() if re.fullmatch(names, key[len(item) + 1 :])), ())
        if key not in t.verdicts and t.get(key) in usual:
            t.not_needed(key, "rows are read that way by default")
    paths, files = [given["path"]], given.get("data_files")
    if files and not _HUB_NAME.fullmatch(str(given["path"])) and isinstance(files, str | list):
        folder = "" if given["path"] in ("json", "csv", "parquet", "text", "arrow") else f"{given['path']}/"
        paths = [f"{folder}{file}" for file in ([files] if isinstance(files, str) else files)]
        t.used(f"{item}.data_files", target)
    is_on_hub = paths == [given["path"]] and _HUB_NAME.fullmatch(str(given["path"]))
    if source.get("split") == "train" and not is_on_hub:  # `datasets` calls any file that
        del source["split"]
    return [{"path": path, **source} for path in paths]


def _templates(t: Translation, item: str, given: dict[str, Any], target: str) -> dict[str, str]:
    kind, key = given.get("type"), f"{item}.type"
    if OBJECTIVES[objectives.kind_of(t)].rows != "replies":
        return _judged_templates(t, item, given, target)
    if kind in ("completion", "pretrain"):
        column = next((name for name in ("field", "text_column") if given.get(name)), None)
        t.used(key, target)
        t.used(f"{item}.{column}", target)
        return {"text": f"{{{given[column] if column else 'text'}}}"}
    if isinstance(kind, dict):
        fields = {name: kind.get(f"field_{name}") or name for name in ("instruction", "input", "output")}
        prompt = str(kind.get("format") or "{instruction}")
        prompt = re.sub(r"\{(instruction|input)\}", lambda found: f"{{{fields[found[1]]}}}", prompt)
        t.used(key, target, "the prompt also goes through the model's chat template, if it has one")
        system = {"system": kind["system_prompt"]} if kind.get("system_prompt") else {}
        return {"prompt": prompt, "completion": f"{{{fields['output']}}}", **system}
    if kind in _DETECTED:
        t.not_needed(key, "the format is detected")
    elif str(kind).startswith("alpaca"):
        t.used(key, target, "rows go through the model's chat template, not through Alpaca's prompt")
    else:
        t.unsupported(key, "the format is detected instead; check the result with raytrain data")
    return {}


def _judged_templates(t: Translation, item: str, given: dict[str, Any], target: str) -> dict[str, str]:
    """Returns the templates for the columns of a preference data set, which its `type` or its own keys may name."""
    kind, is_pair = given.get("type"), OBJECTIVES[objectives.kind_of(t)].rows == "pairs"
    parts = ("prompt", *(("chosen", "rejected") if is_pair else ("completion", "label")))
    fields = {**given, **kind} if isinstance(kind, dict) else given
    named = {part: fields[f"field_{part}"] for part in parts if isinstance(fields.get(f"field_{part}"), str)}
    for part in named:
        t.used(f"{item}.field_{part}", target)
    if isinstance(kind, dict):
        t.used(f"{item}.type", target, "its columns go through the model's chat template, in place of its formats")
    else:
        t.not_needed(f"{item}.type", "the columns are detected, and go through the model's chat template")
    return {part: f"{{{column}}}" for part, column in named.items()}
