"""LLaMA-Factory's keys. Its data sets are named in a `dataset_info.json`."""

import json
from pathlib import Path
from typing import Any

from raytrain_app.config.registry import OBJECTIVES
from raytrain_app.config.schema.data import JUDGING_KEYS
from raytrain_app.errors import JobError, first_line
from raytrain_app.storage import text as encoding
from raytrain_app.storage.small_files import read_small
from raytrain_app.tools.importing import objectives
from raytrain_app.tools.importing.common import judge_the_rest, quantize, set_global_batch, translate_common, upload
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
# Its defaults, where they differ from ours.
_DEFAULTS = {"data.max_length": 2048, "data.overlong": "truncate", "train.epochs": 3, "train.learning_rate": 5e-5}
_DEFAULTS |= {"train.schedule": "linear", "train.warmup": 0}
_ALPACA = {"prompt": "instruction", "query": "input", "response": "output"}
_JUDGING = {"chosen": "chosen", "rejected": "rejected", "kto_tag": "label"}
_TRACKERS = ("tensorboard", "mlflow", "wandb")


def translate(t: Translation) -> None:
    t.settings |= _DEFAULTS
    t.carry_all(SAME_VALUE)
    translate_common(t)
    set_global_batch(t, "per_device_train_batch_size", 8)
    objectives.translate_llama_factory(t)
    if t.get("use_muon"):
        t.carry("use_muon", "train.optimizer.kind", "muon")
    _method(t)
    _data(t)
    _upload(t)
    asked = _names(t.get("report_to", []))
    if trackers := [name for name in asked if name in _TRACKERS]:
        t.carry("report_to", "report.trackers", trackers)
    if asked == ["none"]:
        t.not_needed("report_to", "there are no trackers by default")
    elif trackers != asked:
        t.unsupported("report_to", f"the trackers are {', '.join(_TRACKERS)}")
    t.not_needed("run_name", "the run's name is used")
    judge_the_rest(t)


def _names(value: Any) -> list[str]:
    return [str(name).strip() for name in (value if isinstance(value, list) else str(value).split(","))]


def _upload(t: Translation) -> None:
    """Its trainer uploads only under `push_to_hub`, and its export command whenever a repository is named."""
    if t.is_on("push_to_hub") and t.get("hub_model_id"):
        upload(t, "hub_model_id")
        t.unsupported("export_hub_model_id", "a job uploads to one repository, which is hub_model_id")
    else:
        upload(t, "export_hub_model_id")
        t.not_needed("hub_model_id", "push_to_hub is not on, so nothing is uploaded there")
    if t.is_on("push_to_hub") and "export.hub" in t.settings:
        t.carry("hub_private_repo", "export.private")
    else:
        t.not_needed("hub_private_repo", "it applies only with push_to_hub, and a repository is private by default")


def _method(t: Translation) -> None:
    method = t.get("finetuning_type", "lora")
    if method != "lora":
        t.carry("finetuning_type", "model.lora", None)
        if method != "full":
            t.unsupported("finetuning_type", "all weights are trained; or set model.freeze or model.lora")
        t.judge_by_name(NOT_NEEDED, {r"lora_\w+": "there is no adapter"})
        return
    rank = t.number("lora_rank", 8)
    t.settings |= {"model.lora.rank": rank, "model.lora.alpha": 2 * rank}
    t.used("finetuning_type", "model.lora")
    t.carry_all(LORA)
    targets = _names(t.get("lora_target"))
    t.carry("lora_target", "model.lora.targets", "all-linear" if targets == ["all"] else targets)
    t.carry("additional_target", "model.lora.also_train", _names(t.get("additional_target")))
    is_bnb = t.get("quantization_method", "bnb") in ("bnb", "bitsandbytes")
    if t.number("quantization_bit") == 4 and is_bnb and t.get("quantization_type", "nf4") == "nf4":
        quantize(t, "quantization_bit", "quantization_method", "quantization_type")


def _data(t: Translation) -> None:
    folder, catalog = _catalog(t)
    for key, target in (("dataset", "data.train"), ("eval_dataset", "data.eval")):
        if t.get(key):
            t.used(key, target)
            t.settings[target] = [_source(t, key, name, folder, catalog) for name in _names(t.get(key))]
    for key in ("dataset_dir", "max_samples"):
        t.used(key, "data.train")
    if 0 < t.number("val_size") < 1:
        t.carry("val_size", "data.eval_fraction")
    for key, value in (("train_on_prompt", "all"), ("mask_history", "last")):
        if t.get(key):
            t.carry(key, "data.targets", value)
    if t.get("disable_shuffling"):
        t.carry("disable_shuffling", "data.shuffle", False)
    t.carry("enable_thinking", "data.chat_template_args", {"enable_thinking": t.get("enable_thinking")})
    for key in ("add_tokens", "add_special_tokens"):
        t.carry(key, "model.add_tokens", [*t.settings.get("model.add_tokens", ()), *_names(t.get(key))])
    if t.get("template") in ("default", "empty", "alpaca", "vicuna"):
        t.unsupported("template", "the tokenizer's own template is used; for another, set data.chat_template")
    elif t.get("template") == "chatml":
        t.carry("template", "data.chat_template")
    else:
        t.not_needed("template", "the tokenizer's own template is used; for a base model, set data.chat_template")


def _source(t: Translation, key: str, name: str, folder: Path, catalog: dict[str, Any]) -> dict[str, Any]:
    entry = with_secrets_hidden(catalog.get(name))
    limits = [int(limit) for limit in (t.number("max_samples"),) if limit]
    if not isinstance(entry, dict) or not (entry.get("file_name") or entry.get("hf_hub_url")):
        t.unsupported(key, f"no file or Hub data set is listed for {name} in dataset_info.json, so its path is a guess")
        return {"path": str(folder / f"{name}.json")} | ({"limit": limits[0]} if limits else {})
    source: dict[str, Any] = {"path": entry.get("hf_hub_url") or str(folder / str(entry["file_name"]))}
    source |= {ours: entry[theirs] for theirs, ours in (("subset", "config"), ("split", "split")) if entry.get(theirs)}
    limits += [entry["num_samples"]] if isinstance(entry.get("num_samples"), int) else []
    columns = entry["columns"] if isinstance(entry.get("columns"), dict) else {}
    named = {part: columns.get(part, usual) for part, usual in _ALPACA.items()}
    rows = OBJECTIVES[objectives.kind_of(t)].rows
    if entry.get("formatting") in ("sharegpt", "openai"):
        source["messages"] = columns.get("messages", "conversations")
    elif t.get("stage") == "pt":
        source["text"] = f"{{{named['prompt']}}}"
    elif named != _ALPACA:
        query = f"\n{{{named['query']}}}" if "query" in columns else ""
        source["prompt"] = f"{{{named['prompt']}}}{query}"
        source |= {} if rows == "pairs" else {"completion": f"{{{named['response']}}}"}
    judging = {theirs: ours for theirs, ours in _JUDGING.items() if rows in JUDGING_KEYS[ours] and columns.get(theirs)}
    source |= {ours: f"{{{columns[theirs]}}}" for theirs, ours in judging.items()}
    is_templated = "prompt" in source
    read = {
        *_ALPACA,
        *judging,
        "messages",
        *(part for part in ("system", "tools", "history") if columns.get(part) == part and not is_templated),
    }
    if unread := [str(part) for part in columns if part not in read]:
        t.unsupported(key, f"{name} is carried over without its columns for {', '.join(unread)}")
    return source | ({"limit": min(limits)} if limits else {})


def _catalog(t: Translation) -> tuple[Path, dict[str, Any]]:
    """Returns the data folder and its catalog. The folder is looked for here, and then above the config."""
    given = Path(str(t.get("dataset_dir", "data")))
    for folder in (given, *(parent / given for parent in t.file.resolve().parents)):
        if (file := folder / "dataset_info.json").is_file():
            try:
                return folder, dict(json.loads(encoding.decode(read_small(file))))
            except (OSError, ValueError, TypeError) as error:
                raise JobError(f"{file}: can't read it ({first_line(error)}); mend it, and import again.") from None
    return given, {}
