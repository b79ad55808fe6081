"""Predicts the micro-batches of a run from its first steps and its heaviest step."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from raytrain_app.config.schema.job import Job
from raytrain_app.config.schema.online import OnlineSettings
from raytrain_app.data.batching.packing import Pack, assign_to_ranks
from raytrain_app.data.batching.prefixes import unshared_suffixes
from raytrain_app.data.batching.sampler import Sampler, sampler_for
from raytrain_app.data.dataset import Examples
from raytrain_app.data.examples import micro_batch_groups
from raytrain_app.model.packed.attention.portable import KEYS_WORTH_RECOMPUTING
from raytrain_app.parallel.layout import Layout
from raytrain_app.planning.estimates.footprint import DECODER_TOKENS, TOKENS, Footprint, terms

_SAMPLED_EXAMPLES = 2048
_STEPS_OF_REPLIES = 2  # their made-up replies are all alike

Take = Callable[[list[int]], list[Pack]]  # returns the examples of each row


@dataclass(frozen=True)
class Workload:
    first_steps: list[Pack]  # the examples of each step
    steps: int | None  # in the whole run, if known
    heaviest: Pack  # the longest example, then the rest of the step with the most tokens; empty if no later steps
    is_made_up: bool = False  # the examples are synthetic, so their common prefixes mean nothing

    @classmethod
    def of(
        cls,
        job: Job,
        sampler: Sampler,
        steps: int,
        first: list[Pack],
        lengths: NDArray[np.int64],
        take: Take,
        is_made_up: bool = False,
    ) -> "Workload":
        """Makes a workload from `first`, the examples of each of `sampled_rows`. `lengths` has every row's size."""
        size = sampler.batch_size
        first_steps = [list(chain(*first[at : at + size])) for at in range(0, len(first), size)][:steps]
        heaviest = take(_heaviest_rows(sampler, lengths, steps)) if steps > len(first_steps) else []
        return cls(first_steps, steps, list(chain(*heaviest[:size])), is_made_up).as_trained(job)

    def as_trained(self, job: Job) -> "Workload":
        """Turns an online objective's prompts into groups of replies, each of which reaches its limit."""
        if not job.online:
            return self
        with_replies = partial(_with_replies, job, job.online, self.is_made_up)
        steps = list(map(with_replies, self.first_steps[:_STEPS_OF_REPLIES]))
        has_later_steps = self.steps is None or self.steps > len(steps)
        heaviest = self.heaviest or max(self.first_steps, key=lambda step: sum(each.tokens for each in step))
        return Workload(steps, self.steps, with_replies(heaviest) if has_later_steps else [])

    @property
    def examples(self) -> Pack:
        return list(chain(*self.first_steps, self.heaviest))

    @classmethod
    def of_examples(cls, job: Job, examples: Examples) -> "Workload":
        def take(rows: list[int]) -> list[Pack]:
            return [examples.take_rows([row]) for row in rows]

        sampler = sampler_for(job, examples.rows_by_source())
        steps = job.train.steps or sampler.steps_per_epoch
        first = take(sampled_rows(sampler)[: steps * sampler.batch_size])
        return cls.of(job, sampler, steps, first, examples.sum_by_row(examples.token_counts()), take)


def most_sampled_tokens(job: Job, settings: OnlineSettings) -> int:
    """Returns the limit on a reply, or on all the turns of an episode."""
    turns = settings.max_turns if settings.has_episodes else 1
    return turns * settings.reply_limit(job.sampling)


def _with_replies(job: Job, settings: OnlineSettings, is_made_up: bool, prompts: Pack) -> Pack:
    examples = []
    for number, prompt in enumerate(prompts):
        tokens = prompt.input_ids if prompt.decoder_tokens else prompt.input_ids[:-1]  # without the placeholder
        if is_made_up:  # a group still shares its prompt, but shares nothing with another group
            tokens = np.append(np.int32(number), tokens[1:])
        length = most_sampled_tokens(job, settings)
        if settings.has_episodes and job.data.max_length != "auto":
            length = max(1, min(length, job.data.max_length - len(tokens)))
        for sample in range(settings.group_size):
            example = prompt.from_reply(tokens, np.full(length, sample, np.int32))
            examples.append(replace(example, reply_start=len(tokens), images=prompt.images))
    return examples


def sampled_rows(sampler: Sampler) -> list[int]:
    """Returns the rows of the first steps, which stand for the whole run."""
    steps = math.ceil(_SAMPLED_EXAMPLES / sampler.batch_size)
    return sampler.epoch(0)[: steps * sampler.batch_size].tolist()


def _heaviest_rows(sampler: Sampler, lengths: NDArray[np.int64], steps: int) -> list[int]:
    """Returns the first epoch's longest row, followed by the rest of its heaviest step."""
    rows = sampler.epoch(0)[: steps * sampler.batch_size]
    step = np.add.reduceat(lengths[rows], np.arange(0, len(rows), sampler.batch_size)).argmax()
    heaviest = sorted(sampler.rows(int(step) + 1), key=lambda row: -lengths[row])
    return [int(rows[lengths[rows].argmax()]), *heaviest[1:]]


@dataclass(frozen=True)
class Packs:
    """Statistics of a workload's micro-batches at one `micro_tokens`. A pack is a whole context group's micro-batch."""

    micro_batches: float  # in a step, on average
    accumulates: bool  # some step has several micro-batches, and so accumulates gradients
    step_terms: NDArray[np.float64]  # [terms]: the sum over one data rank's packs in a step, on average
    terms: NDArray[np.float64]  # [packs, terms]
    saved_terms: NDArray[
        np.float64
    ]  # [packs, terms], with only the attention scores that are saved for the backward pass
    shared_tokens: NDArray[np.int64]  # [packs]: prefix tokens that examples reuse from the previous example
    longest: NDArray[np.int64]  # [packs]: the tokens of each pack's longest example
    max_targets: int  # target tokens in any one pack

    @property
    def max_length(self) -> int:
        return int(self.longest.max())

    @property
    def step_tokens(self) -> float:
        return self.step_terms[TOKENS] + self.step_terms[DECODER_TOKENS]

    @classmethod
    def of(cls, workload: Workload, footprint: Footprint, layout: Layout, micro_tokens: int, share: bool) -> "Packs":
        capacity = micro_tokens * layout.context if footprint.packed else 1
        share = share and not workload.is_made_up
        steps = [assign_to_ranks(step, layout.data, capacity, footprint.cost, share) for step in workload.first_steps]
        packs = [pack for step in steps for micro_batch in step for pack in micro_batch if pack]
        # One more pack stands for the fullest of any later step: as much of the heaviest step as one rank would get.
        shared = {suffix.example: suffix.shared for suffix in unshared_suffixes(workload.heaviest, share)}
        tokens = np.cumsum([0, *(example.tokens - shared[example] for example in workload.heaviest)])
        examples_that_fit = (tokens[1:] <= min(capacity, tokens[-1] / layout.data)).sum()
        groups = micro_batch_groups(workload.heaviest)
        groups_that_fit = (np.cumsum(list(map(len, groups))) <= examples_that_fit).sum()
        packs.append(list(chain(*groups[: max(1, groups_that_fit)])))
        pack_terms = np.array([terms(pack, share) for pack in packs])
        max_keys = KEYS_WORTH_RECOMPUTING if footprint.packed else np.inf
        return cls(
            micro_batches=sum(map(len, steps)) / len(steps),
            accumulates=any(len(step) > 1 for step in steps) or bool(tokens[-1] > capacity * layout.data),
            step_terms=pack_terms[:-1].sum(0) / len(steps) / layout.data,
            terms=pack_terms,
            saved_terms=np.array([terms(pack, share, max_keys) for pack in packs]),
            shared_tokens=np.array([sum(suffix.shared for suffix in unshared_suffixes(pack, share)) for pack in packs]),
            max_targets=max(sum(example.targets for example in pack) for pack in packs),
            longest=np.array([max((len(example.input_ids) for example in pack), default=0) for pack in packs]),
        )
