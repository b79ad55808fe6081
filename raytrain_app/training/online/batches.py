"""The batch source of online objectives: each step samples a group for each of its prompts, and scores it."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, cast

import numpy as np

from raytrain_app.data.batching.sampler import sampler_for
from raytrain_app.data.examples import Example
from raytrain_app.errors import UsersCodeError
from raytrain_app.model.loss.distribution import Decoding
from raytrain_app.objectives.online import OnlineObjective
from raytrain_app.training.batches import StepBatch
from raytrain_app.training.online import metrics
from raytrain_app.training.online.files import write_rollouts
from raytrain_app.training.online.rollouts import Rollouts, ScoredGroup, Stream
from raytrain_app.training.online.samplers import reply_sampler_for
from raytrain_app.training.online.starting_weights import StartingWeights
from raytrain_app.training.online.warnings import Warnings
from raytrain_app.training.worker import Worker


class SampledReplies:
    """A step's prompts and random streams depend only on its number, so a resume neither skips nor repeats one."""

    def __init__(self, worker: Worker) -> None:
        spec = worker.spec
        job = worker.job
        assert spec.train is not None and spec.online_rewards and job.online
        self._worker = worker
        self._prompts = spec.train
        self._rewards = spec.online_rewards.training
        self._settings = job.online
        self._objective = cast(OnlineObjective[Any], spec.objective)
        self._sampler = sampler_for(job, spec.train.rows_by_source())
        never_drawn = spec.source.kind.input_only_tokens(spec.source.config())
        self._decoding = replace(Decoding.of(job.sampling, must_vary=True), suppressed=never_drawn)
        self._replies = reply_sampler_for(worker)
        self._rollouts = Rollouts(worker, self._replies.generator, int(job.sampling.max_new_tokens))
        self._start = StartingWeights(worker) if job.online.keeps_starting_weights else None
        self._warnings = Warnings(worker)

    def take(self, step: int, save: Callable[[], None]) -> StepBatch:
        rows = self._sampler.rows(step)
        prompts = self._prompts.take_rows(rows)
        draw = partial(self._rollouts.sample, prompts, self._streams(rows, step), self._decoding)
        started = time.perf_counter()
        try:
            episodes = self._replies.sample(draw, step, save)
            sampled = time.perf_counter()
            groups = self._rollouts.score(self._rewards, prompts, episodes, step - 1)
        except UsersCodeError as error:  # which every rank raises
            save()
            raise error.after_saving(step - 1) from error
        seconds = {"sampling_seconds": sampled - started, "rewards_seconds": time.perf_counter() - sampled}
        advantages = self._objective.advantages(np.array([group.scores.totals for group in groups], np.float64))
        examples = self._examples(prompts, groups, advantages.tolist())
        write_rollouts(self._worker, step, groups, advantages.tolist())
        self._warnings.after_step(step, groups, has_signal=bool(advantages.any()))
        trained = self._worth_running(examples)
        if self._start:
            self._start.score(trained, self._decoding)
        return StepBatch(
            examples, trained, self._worker.engine.micro_batches(trained), metrics.of_step(groups) | seconds
        )

    def prefetch(self, step: int) -> None:
        """Does nothing, since replies that were sampled before the update would be stale."""

    def state(self) -> dict[str, Any]:
        return {"steps_without_signal": self._warnings.steps_without_signal}

    def restore(self, state: dict[str, Any]) -> None:
        self._warnings.steps_without_signal = state["steps_without_signal"]

    def _streams(self, rows: Sequence[int], step: int) -> list[list[Stream]]:
        """A row that a step draws twice gets other samples the second time."""
        size = self._settings.group_size
        drawn: Counter[int] = Counter()
        streams: list[list[Stream]] = []
        for row in rows:
            streams.append([(self._worker.job.seed, row, drawn[row] + sample, step) for sample in range(size)])
            drawn[row] += size
        return streams

    def _examples(
        self, prompts: Sequence[Example], groups: Sequence[ScoredGroup], advantages: list[list[float]]
    ) -> list[Example]:
        examples = []
        for prompt, group, of_group in zip(prompts, groups, advantages, strict=True):
            for episode, advantage in zip(group.episodes, of_group, strict=True):
                examples += episode.examples(prompt, advantage, self._decoding.suppressed)
        return examples

    def _worth_running(self, examples: list[Example]) -> list[Example]:
        """Leaves out the replies without an advantage, unless another term of the loss applies to them too."""
        if not (self._start or self._worker.job.train.balancing_loss):
            examples = [example for example in examples if example.sampled and example.sampled.advantage]
        # With none left, the optimizer still steps, on gradients of zero, as it would if those replies were run.
        return examples or [self._prompts.example_class.without_targets()]
