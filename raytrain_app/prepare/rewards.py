"""Opens a job's rewards on the driver, against the rows that they will score."""

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from datetime import date
from functools import partial

from raytrain_app.config.schema.data import listed
from raytrain_app.config.schema.rewards import RewardList
from raytrain_app.data.formats.questions import Questions
from raytrain_app.data.preparation import open_data
from raytrain_app.data.readers import Data
from raytrain_app.data.rows import BadRow
from raytrain_app.episodes.agent import Agent
from raytrain_app.errors import JobError
from raytrain_app.model.kinds.choice import source_of
from raytrain_app.model.limits import position_limit
from raytrain_app.model.load.starting_files import Recorded
from raytrain_app.model.transforms.tuning import tuning_method_for, with_train_tokens
from raytrain_app.prepare.data import Inputs
from raytrain_app.prepare.pipeline import OpenedModel
from raytrain_app.prepare.used_model.finished import FinishedRun
from raytrain_app.rewards import GroupFunction, Reward, RewardError, Task
from raytrain_app.rewards.built_in import load_environment_reward
from raytrain_app.rewards.loading import TaskSummary, load_rewards
from raytrain_app.rewards.model import RewardModelFunction
from raytrain_app.rewards.tasks import TaskReader
from raytrain_app.training.rewards import EvalRewards


def tasks_in(
    data: Data, readers: Sequence[TaskReader], numbers: Collection[int]
) -> Iterator[tuple[int, Task, TaskReader]]:
    """Yields the rows with these numbers as tasks, each with its number and its source's reader."""
    sources = zip(data.rows_by_source(), readers, strict=True)
    for number, (row, reader) in enumerate((row, reader) for rows, reader in sources for row in rows):
        if number in numbers:
            try:
                yield number, reader.read(row), reader
            except BadRow as error:
                raise JobError(f"{row.place}: {error}") from None


def opened_rewards(key: str, given: RewardList, rows: TaskSummary, agent: Agent | None = None) -> tuple[Reward, ...]:
    """Returns the rewards that the key lists. The objective's own include the one that its environment gives."""
    environment = agent.code.environment if agent else None
    if agent and environment:
        rows = replace(rows, environment=agent.code.sources)
    rewards = load_rewards(key, given, rows, partial(open_reward_model, key))
    if agent and environment and agent.has_reward and key == "objective.rewards":
        name = re.split("[:.]", environment)[-1]
        rewards += (Reward(name, agent.title, 1.0, load_environment_reward),)
    return rewards


def eval_rewards(model: OpenedModel, inputs: Inputs, today: date) -> EvalRewards | None:
    """Returns what an evaluation scores its replies with, or None if no metric needs `sampling.rewards`."""
    job = inputs.job
    if job.online or not (job.sampling.rewards and job.eval.reward_metrics):
        return None
    encoder = model.source.kind.rows(job.data, model.vocabulary, today)
    form = inputs.stats.form
    numbers = set(inputs.examples["eval"].row_numbers().tolist())
    sources = job.data.eval or job.data.train
    data, _ = open_data(job.data, "data.eval" if job.data.eval else "data.train", sources)
    sections = (job.data.model_copy(update={"train": source, "eval": None}) for source in listed(sources))
    readers = [TaskReader(encoder.reading(Questions(section, form))) for section in sections]
    tasks = {number: task for number, task, _ in tasks_in(data, readers, numbers)}
    rows = TaskSummary.of(tasks.values())
    rows.has_references = True  # the examples hold them
    rewards = opened_rewards(*job.eval_rewards, rows)
    return EvalRewards(rewards, {key: rows.with_all_columns(task) for key, task in tasks.items()})


def open_reward_model(key: str, location: str) -> tuple[Callable[[], GroupFunction], str]:
    """Checks a finished run's reward model without loading it. Returns what loads it, and its fingerprint."""
    try:
        run = FinishedRun.open(location)
    except JobError as error:
        raise RewardError(f"{key}: model must name a finished run with objective: reward. {error}") from None
    objective = run.job.objective_settings
    if objective.head != "score":
        raise RewardError(f"{key}: {location} trained with {objective.kind}; name a run with objective: reward.")
    job = run.job_for_questions()
    if job.model.init_from is None:  # then the weights already have any added tokens
        job = with_train_tokens(job.derived(model={"add_tokens": []}), [])
    source, tokenizer = source_of(job, recorded=Recorded(run.record.tokenisation))
    if source.processor:
        raise RewardError(
            f"{key}: {location} was trained with images, and a reward is given only text; write the replies without "
            "it, and score them with raytrain predict on that run."
        )
    config = source.config()
    encoder = source.kind.rows(job.data, source.vocabulary(tokenizer), run.started)
    max_length = position_limit(config).tokens
    if job.data.overlong == "truncate" and job.data.max_length != "auto":
        max_length = job.data.max_length
    reader = TaskReader(encoder.reading(Questions(job.data, run.form)))
    load = RewardModelFunction(source, tuning_method_for(job, source), reader, max_length).load
    return load, (source.adapter or source.files).fingerprint
