"""The memory of what scores and plays a run's samples: reward models, and the processes of the user's code."""

import math
from contextlib import suppress

from raytrain_app.config.resolved import Execution
from raytrain_app.config.schema.job import Job, reward_lists
from raytrain_app.config.schema.model import ModelSection
from raytrain_app.config.schema.rewards import RewardEntry, reward_entries
from raytrain_app.errors import JobError, first_line
from raytrain_app.model.load.building import meta_model
from raytrain_app.model.load.source import resolve_source
from raytrain_app.run.folder import RunFolder

# These are allowances, not measurements. docs/planning.md lists them.
_FUNCTION_BYTES = 2 << 30  # for the processes of one reward, of which a node starts up to eight
_POOL_BYTES = 512 << 20  # a worker's Ray actor, and the process that imports the tools and the environment
_EPISODE_BYTES = 32 << 20  # what a forked process adds to its parent
_EPISODES_AT_ONCE = 256  # on a worker


def reward_model_bytes(job: Job, execution: Execution) -> int:
    """Returns the size of the weights of those reward models that can be read here."""
    itemsize = 4 if execution.device == "cpu" or execution.precision == "fp16" else 2  # fp16 means a GPU without bf16
    parameters = 0
    for run in _runs(job):
        with suppress(JobError):
            parameters += _parameters(run)
    return itemsize * parameters


def notes_on_reward_models(job: Job) -> list[str]:
    """Returns a note for each reward model that can't be read, since a plan may be made before it is trained."""
    notes = []
    for run in _runs(job):
        try:
            _parameters(run)
        except JobError as error:
            notes.append(f"The memory of the reward model {run} is not counted ({first_line(error)}).")
    return notes


def scoring_bytes(job: Job, execution: Execution, models: int, workers: int) -> dict[str, int]:
    """Returns the CPU memory that a node of `workers` workers needs for its rewards and its environments."""
    parts = {}
    functions = sum(map(_has_processes, _used_rewards(job)))
    if functions or models:  # a GPU's reward model also passes through CPU memory as it is loaded
        parts["rewards"] = functions * _FUNCTION_BYTES + models
    if job.online and job.online.has_episodes:
        episodes = math.ceil(job.train.batch_size * job.online.group_size / execution.workers)
        parts["environments"] = workers * (_POOL_BYTES + min(episodes, _EPISODES_AT_ONCE) * _EPISODE_BYTES)
    return parts


def _used_rewards(job: Job) -> list[RewardEntry]:
    """Returns the rewards that a run loads. Any others are only for `predict`."""
    if not (job.online or job.eval.reward_metrics):
        return []
    return [entry for rewards in reward_lists(job).values() for entry in reward_entries(rewards)]


def _has_processes(entry: RewardEntry) -> bool:
    return entry.is_users or entry.function == "number" or "pattern" in entry.arguments


def _runs(job: Job) -> list[str]:
    return [entry.model for entry in _used_rewards(job) if entry.model]


def _parameters(run: str) -> int:
    """Counts a reward model's parameters without its head, which is tiny, and without reading its weights."""
    folder, trained, _ = RunFolder.find(run)
    model = trained.model
    if folder.model.is_dir():
        model = ModelSection(path=str(folder.model), trust_remote_code=model.trust_remote_code)
    source, _ = resolve_source(model, weights=False)
    return meta_model(source.config(), source.trust_remote_code).base_model.num_parameters()
