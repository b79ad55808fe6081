"""Calls each reward once on the driver, so that a broken one is found before any worker starts."""

from contextlib import closing
from dataclasses import replace
from itertools import cycle, islice
from typing import Any

from raytrain_app.episodes.agent import Agent
from raytrain_app.episodes.environments.pool import ProcessPool
from raytrain_app.episodes.episode import Episode
from raytrain_app.episodes.playing import Player, run_alone
from raytrain_app.generation import Completion
from raytrain_app.generation.parsing import ReplyParser
from raytrain_app.rewards import Group, Task, Values
from raytrain_app.rewards.scoring import Scorer
from raytrain_app.rewards.stored_tasks import task_from_json
from raytrain_app.training.spec import RunSpec

_WRONG_REPLY = "I do not know."


def try_rewards(spec: RunSpec) -> dict[str, Any] | None:
    """Scores the first row's own answer and a wrong one, and returns the values. A reward model is not loaded."""
    job = spec.job
    if not (job.online and spec.online_rewards and spec.train):
        return None
    (example,) = spec.train.take([0])
    assert example.task
    task = spec.online_rewards.rows.with_all_columns(task_from_json(example.task, example.place or ""))
    parser = ReplyParser(spec.source.tokenizer(), spec.reply_format)
    stop_token = next(iter(spec.source.stop_ids(spec.stop_ids)), None)
    texts = [*task.references[:1], _WRONG_REPLY]
    replies = []
    first_prompt: dict[str, Any] = {}
    for text in texts:
        completion = Completion(parser.tokenizer.encode(text, add_special_tokens=False), stop_token, [])
        if spec.agent:
            episode = _played(spec.agent, task, completion)
            prompt = list(episode.turns[0].prompt)
            first_prompt = {"prompt": parser.tokenizer.decode(prompt), "prompt_tokens": len(prompt)}
            replies.append(episode.reply)
        else:
            replies.append(parser.sampled_reply(example.last_turn()[0].tolist(), completion))
    whole_group = list(islice(cycle(replies), job.online.group_size))
    group = Group(task, whole_group, int(job.sampling.max_new_tokens), 0, job.train.steps)

    values: dict[str, Values] = {}
    rewards = spec.online_rewards
    for listed in (rewards.training, *([] if rewards.evaluation is rewards.training else [rewards.evaluation])):
        functions = [reward for reward in listed if not reward.fingerprint]
        if functions:
            with Scorer(functions) as scorer:
                values |= scorer.score([group])[0].values
    return {
        "place": task.place,
        "replies": texts,
        "values": {name: each[: len(texts)] for name, each in values.items()},
        "not_tried": sorted({reward.name for reward in (*rewards.training, *rewards.evaluation) if reward.fingerprint}),
        **first_prompt,
    }


def _played(agent: Agent, task: Task, completion: Completion) -> Episode:
    with closing(ProcessPool(agent.code)) as pool:
        player = Player(replace(agent, max_turns=1), pool, task, (0,), len(completion.sampled))
        return run_alone(player.play(), lambda _: completion)
