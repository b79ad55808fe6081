"""The driver's part of an online objective: its rewards, tools and environment are opened and tried."""

from dataclasses import replace
from datetime import date
from itertools import chain

from raytrain_app.config.schema.job import Job, meanings_of_best
from raytrain_app.errors import JobError, either
from raytrain_app.prepare.data import Inputs
from raytrain_app.prepare.online.agent import open_agent
from raytrain_app.prepare.pipeline import OpenedModel
from raytrain_app.prepare.rewards import opened_rewards
from raytrain_app.rewards.loading import TaskSummary
from raytrain_app.rewards.stored_tasks import task_from_json
from raytrain_app.training.rewards import OnlineRewards
from raytrain_app.training.spec import RunSpec


def with_online_parts(spec: RunSpec, model: OpenedModel, inputs: Inputs, today: date) -> RunSpec:
    """Returns the spec with what an online objective's workers need. Any other spec is returned as it is."""
    job = spec.job
    if not job.online:
        return spec
    if spec.train and (job.sampling.temperature == 0 or job.sampling.top_k == 1):
        key = "top_k" if job.sampling.top_k == 1 else "temperature"
        raise JobError(f"sampling.{key}: {job.online.kind} learns from replies that differ; set a higher number.")
    if model.tokenizer is None:
        raise JobError("model.path: rewards score text, and the model has no tokenizer; add its files.")
    encoder = model.source.kind.rows(job.data, model.vocabulary, today)
    agent = open_agent(job, model.source.config(), encoder, inputs.examples.values())
    used = [examples for examples in (spec.train, spec.eval) if examples is not None]
    rows = TaskSummary.of(map(task_from_json, chain.from_iterable(examples.tasks() for examples in used)))
    key, given = job.eval_rewards
    evaluation = opened_rewards(key, given, rows, agent)
    training = evaluation
    if spec.train and key != "objective.rewards":
        training = opened_rewards("objective.rewards", job.online.rewards, rows, agent)
    if not (training and evaluation):
        raise JobError(
            f"objective.rewards: {job.online.kind} needs a reward; give a built-in one such as [number], your own "
            "function as [module:function], or an environment that has get_reward."
        )
    _check_metrics(job, [reward.name for reward in evaluation], rows)
    fingerprints = ", ".join(reward.fingerprint for reward in training if reward.fingerprint)
    record = spec.record
    if fingerprints and spec.train:
        record = replace(record, content=record.content | {"objective.rewards": fingerprints})
    return replace(spec, record=record, online_rewards=OnlineRewards(training, evaluation, rows), agent=agent)


def _check_metrics(job: Job, reward_names: list[str], rows: TaskSummary) -> None:
    compared = [name for name in job.eval.metrics if name in ("exact_match", "rouge", "bleu")]
    if compared and not rows.has_references:
        raise JobError(
            f"eval.metrics: {compared[0]} needs each row's right answer; name its column in data.references."
        )
    known = [f"rewards/{name}/mean" for name in reward_names if len(reward_names) > 1]
    meanings = meanings_of_best(job)
    if any(name.startswith("rewards/") for name in meanings) and set(meanings).isdisjoint(known):
        raise JobError(f"eval.best: {job.eval.best} is not measured; use {either(['reward', *known])}.")
