"""A run's identity: every setting that affects its result. Files are compared by content, not by name."""

import zlib
from collections.abc import Iterator, Mapping
from typing import Any

from raytrain_app.config.schema.job import Job, meanings_of_best
from raytrain_app.config.schema.train import optimizer_settings
from raytrain_app.run.migrations.job_file import compared_vision

_EXCLUDED_WHOLE = ("name", "storage", "parallel", "checkpoint", "eval", "sampling", "report", "profile", "cluster")
# These are left out: layout, memory and reporting keys, file locations, and `epochs`, which `steps` is derived from.
_EXCLUDED: dict[str, Any] = {
    **dict.fromkeys(_EXCLUDED_WHOLE, True),
    "export": {"hub", "private"},
    "model": {"path", "revision", "init_from", "trust_remote_code"},
    "data": {"train", "eval", "bad_rows", "ignore", "image_root"},
    "train": {"epochs", "micro_tokens", "recompute", "share_prefixes", "compile"},
}
_RESOLVED_BY_WORKERS = ("train.precision", "model.lora.train_tokens")


def differences(old: Job, old_content: Mapping[str, str], new: Job, new_content: Mapping[str, str]) -> list[str]:
    """Returns one line for each difference that makes two resolved jobs different runs.

    Each `*_content` maps a key that names files, such as `data.train`, to a fingerprint of those files.
    """
    before = {**_settings(old), **old_content}
    after = {**_settings(new), **new_content}
    for key in _RESOLVED_BY_WORKERS:
        if before.get(key) == "auto" and key in after:  # no worker has resolved it, so nothing depends on it yet
            after[key] = "auto"
    return [
        f"{key}: was {_shown(before.get(key))}, now {_shown(after.get(key))}"
        for key in {**before, **after}
        if before.get(key) != after.get(key)
    ]


def _settings(job: Job) -> dict[str, Any]:
    settings = job.model_dump(exclude=_EXCLUDED)
    settings["train"]["optimizer"] = optimizer_settings(job.train.optimizer).model_dump()
    settings["model"]["vision"] = compared_vision(job)
    objective = job.objective_settings
    settings["objective"] = objective.kind
    settings |= {f"objective.{key}": value for key, value in objective.hyperparameters.items()}
    sampling_keys = set(objective.sampling_keys)
    if job.eval.patience or job.export.checkpoint == "best":  # then evaluation decides which weights are exported
        deciding = {"every", "best", "direction", "patience"}
        if job.eval.best != "loss":
            deciding.add("max_new_tokens")
        settings["eval"] = job.eval.model_dump(include=deciding)
        sampling_keys |= _deciding_sampling_keys(job)
    settings["sampling"] = job.sampling.model_dump(include=sampling_keys)
    return dict(flat(settings))


def _deciding_sampling_keys(job: Job) -> set[str]:
    """Returns the keys of `sampling` on which the metric `eval.best` depends."""
    keys = set()
    if job.eval.best != "loss" and job.eval.max_new_tokens == "auto":
        keys.add("max_new_tokens")
    if not set(meanings_of_best(job)).isdisjoint(job.eval.pass_at):
        keys |= {"n", "temperature", "top_p", "top_k"}
    return keys


def flat(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in settings.items():
        if isinstance(value, Mapping):
            yield from flat(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def _shown(value: Any) -> str:
    shown = "unset" if value is None else repr(value)
    if len(shown) < 200:
        return shown
    return f"{shown[:60]}... (checksum {zlib.crc32(shown.encode()):08x})"
