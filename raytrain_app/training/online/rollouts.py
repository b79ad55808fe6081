"""Samples episodes for prompts, and scores them. Both are collectives, whose results every rank gets."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from raytrain_app.data.batching.sampler import sampler_for
from raytrain_app.data.examples import Example
from raytrain_app.episodes import EpisodeError
from raytrain_app.episodes.episode import Episode, SampledTurn
from raytrain_app.episodes.playing import Player
from raytrain_app.episodes.together import play_together
from raytrain_app.generation import Generator, ReplyRequest
from raytrain_app.generation.parsing import ReplyParser
from raytrain_app.generation.workers import shares_of
from raytrain_app.model.loss.distribution import Decoding
from raytrain_app.parallel.mesh import joined_from_ranks
from raytrain_app.rewards import Group, Reward, Scores, Task
from raytrain_app.rewards.stored_tasks import task_from_json
from raytrain_app.training.worker import Worker

Stream = tuple[int, ...]  # the seed, the row, the sample and the step


@dataclass(frozen=True)
class ScoredGroup:
    task: Task
    episodes: list[Episode]
    scores: Scores


@dataclass(frozen=True)
class Rollouts:
    worker: Worker
    generator: Generator
    max_new_tokens: int

    def sample(
        self, prompts: Sequence[Example], streams: Sequence[Sequence[Stream]], decoding: Decoding
    ) -> list[list[Episode]]:
        """Returns a group for each prompt, with an episode for each of that prompt's streams."""
        requests = []
        rows = []
        for example, of_prompt in zip(prompts, streams, strict=True):
            tokens = example.prompt(example.last_turn()[0].tolist())
            requests += [ReplyRequest(tokens, self.max_new_tokens, stream) for stream in of_prompt]
            rows += [example] * len(of_prompt)
        if self.worker.spec.agent:
            episodes = iter(self._played(rows, requests, decoding))
        else:
            episodes = iter(self._single_turns(requests, decoding))
        return [[next(episodes) for _ in of_prompt] for of_prompt in streams]

    def score(
        self, rewards: tuple[Reward, ...], prompts: Sequence[Example], groups: Sequence[list[Episode]], step: int
    ) -> list[ScoredGroup]:
        """Scores each prompt's group. `step` counts the steps that have been trained."""
        tasks = list(map(self._task_of, prompts))
        spec = self.worker.spec
        per_epoch = sampler_for(spec.job, spec.train.rows_by_source()).steps_per_epoch if spec.train else 1
        run = (step, spec.job.train.steps, per_epoch, spec.agent.max_turns if spec.agent else 1)
        to_score = [
            Group(task, [episode.reply for episode in episodes], self.max_new_tokens, *run)
            for task, episodes in zip(tasks, groups, strict=True)
        ]
        return list(map(ScoredGroup, tasks, groups, self.worker.scorer.score(rewards, to_score)))

    @cached_property
    def parser(self) -> ReplyParser:
        spec = self.worker.spec
        return spec.agent.parser if spec.agent else ReplyParser(spec.source.tokenizer(), spec.reply_format)

    def _single_turns(self, requests: Sequence[ReplyRequest], decoding: Decoding) -> list[Episode]:
        completions = self.generator.generate(requests, decoding)
        return [
            Episode([SampledTurn(request.prompt, completion)], self.parser.sampled_reply(request.prompt, completion))
            for request, completion in zip(requests, completions, strict=True)
        ]

    def _played(self, rows: Sequence[Example], requests: Sequence[ReplyRequest], decoding: Decoding) -> list[Episode]:
        worker = self.worker
        agent = worker.spec.agent
        assert agent
        numbers = shares_of(requests, worker.mesh.workers)[worker.mesh.rank]
        players = [
            Player(
                agent, worker.environments, self._task_of(rows[number]), requests[number].stream, self.max_new_tokens
            )
            for number in numbers
        ]
        own = {}
        problem = None
        with self.generator.session(decoding) as session:
            try:
                own = dict(zip(numbers, play_together(players, session), strict=True))
            except EpisodeError as error:
                problem = error
        return joined_from_ranks(own, problem, worker.mesh.host_group)

    def _task_of(self, example: Example) -> Task:
        assert example.task
        task = task_from_json(example.task, example.place or "")
        rewards = self.worker.spec.online_rewards
        return rewards.rows.with_all_columns(task) if rewards else task
