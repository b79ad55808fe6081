"""The job keys that each command on a trained model uses. An override of any other key is refused."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Literal

from raytrain_app.config import yaml_text
from raytrain_app.config.keys import all_keys, fields_at, match_spelling
from raytrain_app.config.loading import Overrides, as_list
from raytrain_app.config.schema.job import Job
from raytrain_app.errors import JobError, either
from raytrain_app.planning.choices import usable_cores
from raytrain_app.storage.location import Location

Command = Literal["predict", "evaluate", "generate", "chat"]

_ALL: tuple[Command, ...] = ("predict", "evaluate", "generate", "chat")
_ON_WORKERS: tuple[Command, ...] = ("predict", "evaluate")
_IN_BATCHES: tuple[Command, ...] = ("predict", "evaluate", "generate")
_SAMPLING: tuple[Command, ...] = ("predict", "generate", "chat")
_WITH_EPISODES: tuple[Command, ...] = ("predict", "evaluate", "chat")
_EVALUATE: tuple[Command, ...] = ("evaluate",)

# The commands that use each key. A key that is not listed follows its section, and only training uses the rest.
_USED_BY: dict[str, tuple[Command, ...]] = {
    "seed": _ALL,
    "storage": _EVALUATE,  # for the token cache
    "objective": _EVALUATE,
    "objective.kind": _WITH_EPISODES,
    "objective.rewards": _ON_WORKERS,
    **dict.fromkeys(("objective.tools", "objective.environment", "objective.max_turns"), _WITH_EPISODES),
    **dict.fromkeys(("objective.tool_timeout", "objective.max_tool_output"), _WITH_EPISODES),
    **dict.fromkeys(("objective.group_size", "objective.updates", "objective.scale_rewards", "objective.clip"), ()),
    "model": _ALL,
    "model.freeze": (),
    "model.batch_norm": (),
    "data": _ALL,
    **dict.fromkeys(("data.eval", "data.eval_fraction", "data.targets", "data.label"), _EVALUATE),
    **dict.fromkeys(("data.train", "data.shuffle", "data.augment"), ()),
    **dict.fromkeys(("data.completion", "data.chosen", "data.rejected", "data.references"), _ON_WORKERS),
    **dict.fromkeys(("data.max_length", "data.max_target_length", "data.overlong"), _ON_WORKERS),
    **dict.fromkeys(("data.bad_rows", "data.image_root"), _ON_WORKERS),
    **dict.fromkeys(("data.messages", "data.image", "data.ignore"), _IN_BATCHES),
    "train.precision": _ALL,
    "train.micro_tokens": _ON_WORKERS,
    "train.share_prefixes": _ON_WORKERS,
    "train.batch_size": _EVALUATE,  # of the groups in which a KL term is estimated
    "parallel": _ON_WORKERS,
    "parallel.device": _ALL,
    "parallel.threads": _ALL,
    "eval.metrics": _EVALUATE,
    "eval.batch_size": _IN_BATCHES,
    "eval.max_new_tokens": _ALL,
    "sampling": ("predict",),
    **dict.fromkeys(("sampling.temperature", "sampling.top_p", "sampling.top_k"), _SAMPLING),
    "sampling.max_new_tokens": _SAMPLING,
}
# What differs for a model that generates nothing. `generate` then reads a row as `predict` does.
_WITHOUT_REPLIES: dict[str, tuple[Command, ...]] = {
    **{key: () for key in _USED_BY if key.startswith("sampling")},
    "eval.max_new_tokens": (),
    **dict.fromkeys(("objective", "data.completion", "data.chosen", "data.rejected"), _IN_BATCHES),
    **dict.fromkeys(("data.max_length", "data.overlong", "train.micro_tokens"), _IN_BATCHES),
}
REPLY_LIMITS = ("eval.max_new_tokens", "sampling.max_new_tokens")
_OVERRIDE = re.compile(r"([\w-]+(?:\.[\w-]+)*)=(.*)", re.DOTALL)


def job_for_command(
    command: Command,
    job: Job,
    overrides: Overrides,
    run_threads: int | None,
    storage: Location | None = None,
    runs_tasks: bool = False,
) -> Job:
    """Refuses the overrides of `job` that the command would ignore, and fills in the threads unless they set them.

    `run_threads` is the `parallel.threads` that the user gave the run. It applies if this machine has the cores.
    `storage` is where the command keeps its working files.
    """
    keys = list(overridden_keys(overrides))
    for key in keys:
        is_own_storage = key == "storage" and Location.of(job.storage) == storage
        if not is_own_storage and not (runs_tasks and key == "eval.batch_size"):
            _refuse_if_unused(command, job, key)
    if "sampling.server_folder" in keys and not job.sampling.server:
        raise JobError("sampling.server_folder: only a server reads from it; give sampling.server too, or remove it.")
    if command == "predict" and job.sampling.server:  # the workers load no model, so they need no accelerator
        without_model = {"device": "cpu", "workers": 1}
        job = job.derived(
            parallel={key: value for key, value in without_model.items() if f"parallel.{key}" not in keys}
        )
    return with_threads(job, overrides, run_threads)


def with_threads(job: Job, overrides: Overrides, run_threads: int | None) -> Job:
    if "parallel.threads" in overridden_keys(overrides):
        return job
    workers = job.parallel.workers if isinstance(job.parallel.workers, int) else 1
    if run_threads and run_threads * workers > usable_cores():
        run_threads = None
    threads = _threads_in_environment() or run_threads
    return job.derived(parallel={"threads": threads}) if threads else job


def overridden_keys(overrides: Overrides) -> Iterator[str]:
    """Yields the first two names of each key, as the schema spells them. A mapping gives each key that it sets."""
    for override in as_list(overrides):
        key, value = override.split("=", 1) if isinstance(override, str) else override
        first, *inner = str(key).strip().split(".")
        section = match_spelling(first, fields_at(()))
        fields = fields_at((section,))
        if fields and not inner:
            value = yaml_text.parse(value, section) if isinstance(override, str) else value
            names = list(value) if isinstance(value, Mapping) else [name for name in ("path", "kind") if name in fields]
        else:
            names = inner[:1]
        yield from [f"{section}.{match_spelling(name, fields)}" for name in names] or [section]


def is_an_override(argument: str) -> bool:
    """Tells an override from a prompt. A word such as `temperature=0.7` is one too, with a mistake in its key."""
    found = _OVERRIDE.fullmatch(argument)
    if not found:
        return False
    names = found[1].split(".")
    is_one_word = len(argument.split()) == 1
    if match_spelling(names[0], fields_at(())) in fields_at(()):
        return len(names) > 1 or is_one_word or found[2].startswith("{")
    return is_one_word and any(path[-1] == names[-1] for path in all_keys())


def _refuse_if_unused(command: Command, job: Job, key: str) -> None:
    objective = job.objective_settings
    used_by = _USED_BY if objective.generates else _USED_BY | _WITHOUT_REPLIES
    if job.data.eval_fraction:
        used_by = used_by | {"data.train": _EVALUATE}
    section = key.partition(".")[0]
    has_sampled_metric = any(name == "reward" or name.startswith("pass@") for name in job.eval.metrics)
    is_for_held_out_rewards = job.online and key in ("sampling.rewards", "sampling.max_new_tokens")
    if (
        command == "evaluate"
        and section == "sampling"
        and not key.startswith("sampling.server")
        and (has_sampled_metric or is_for_held_out_rewards)
    ):
        return
    commands = used_by.get(key, used_by.get(section, ()))
    if command == "evaluate" and key in (*REPLY_LIMITS, "eval.batch_size") and command in commands:
        if not job.evaluates_replies:
            raise JobError(f"{key}: without eval.metrics, no reply is generated; remove it, or add a metric.")
    elif command in commands:
        return
    elif not objective.generates and (section == "sampling" or key in REPLY_LIMITS):
        raise JobError(f"{key}: {objective.model_name} generates no text; remove it.")
    elif key == "data.train" and command == "evaluate":
        raise JobError("data.train: evaluate does not read it; give the rows as data.eval.")
    elif command == "generate" and key == section:
        raise JobError(f"{key}: generate does not use this job key; remove it, or pipe it to stdin if it is a prompt.")
    else:
        others = either(commands or ["train"])
        raise JobError(f"{key}: {command} does not use it; remove it, or give it to raytrain {others}.")


def _threads_in_environment() -> int | None:
    """Returns `OMP_NUM_THREADS`. torchrun and Ray's jobs set it to 1 unasked, which says nothing of the user's wish."""
    text = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()  # a list has one for each level of nesting
    is_launched = "TORCHELASTIC_RUN_ID" in os.environ or "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ
    if not text or (text == "1" and is_launched):
        return None
    if not text.isdecimal() or not int(text):
        raise JobError(f"OMP_NUM_THREADS: {text[:80]!r} is not valid; use a whole number above 0, or unset it.")
    return int(text)
