"""A job's first steps, from a sample of its data, so that a plan never waits for all of it to be tokenised."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import date
from itertools import compress, islice, takewhile
from math import ceil, inf

import numpy as np
from transformers import PretrainedConfig

from raytrain_app.config.schema.data import SourceSection, listed
from raytrain_app.config.schema.job import Job
from raytrain_app.data.batching.packing import Pack
from raytrain_app.data.batching.sampler import held_out, sampler_for
from raytrain_app.data.examples import Role
from raytrain_app.data.formats.forms import Forms, forms_by_source
from raytrain_app.data.preparation import rows_for
from raytrain_app.data.readers import open_sources
from raytrain_app.data.rows import Row
from raytrain_app.data.tokenize.chunks import Chunk, ChunkEncoder
from raytrain_app.data.tokenize.encoder import Lengths, RowEncoder
from raytrain_app.data.tokenize.stats import DataStats
from raytrain_app.data.tokenize.vocabulary import Vocabulary
from raytrain_app.errors import JobError, counted, first_line
from raytrain_app.model.kinds import kind_of
from raytrain_app.model.limits import UNLIMITED, position_limit
from raytrain_app.planning.choices import choose_steps
from raytrain_app.planning.workload import Workload, most_sampled_tokens, sampled_rows
from raytrain_app.prepare.data import chunk_encoder, length_limits
from raytrain_app.prepare.pipeline import RowsOf, rows_of
from raytrain_app.prepare.remote_rows import FirstRows, PartialCopy, is_remote

# Reaching any of these limits takes a second or two.
_MOST_ROWS = 100_000
_MOST_READ = 50_000_000  # characters
_MOST_TOKENISED = 1_500_000  # characters
_MOST_STATED = 1 << 62
_MOST_MADE_UP = 1 << 24  # tokens in an example, for a model that has no limit
_ASSUMED_LENGTH = 2048  # for a model that has no limit
_PROMPTS_IN_A_CONTEXT = 8  # a made-up prompt takes an eighth of a context that its replies alone could fill


@dataclass(frozen=True)
class StatedSize:
    """What the user says of the training data, which a plan then need not find out."""

    rows: int | None = None
    tokens: int | None = None  # of each row

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None and (type(value) is not int or not 0 < value < _MOST_STATED):
                raise JobError(f"--{name}: {value} is not a count; give a whole number from 1 up.")


def first_rows(job: Job) -> RowsOf:
    """Reads only the start of the training data. Raises `JobError` if that would have to be downloaded."""
    _refuse_downloads(job)
    return lambda key: islice(rows_of(job)(key), _MOST_ROWS if key == "data.train" else 0)


def _refuse_downloads(job: Job) -> None:
    if any(map(is_remote, listed(job.data.train))):
        raise JobError("it is not on this machine")


def sampled_workload(
    job: Job, config: PretrainedConfig, vocabulary: Vocabulary, start: FirstRows, stated: StatedSize
) -> tuple[Workload, list[str]]:
    """Returns the workload, and notes on what was guessed. `start` has the data to read in place of the job's."""
    limits = length_limits(job.data, config)
    notes = []
    if stated.rows and job.train.steps:
        notes.append("--rows is not used, since train.steps sets the length of the run.")
    if stated.rows:
        job = job.derived(train={"steps": choose_steps(job.train, ceil(stated.rows / job.train.batch_size))})
    if not stated.tokens:
        try:
            if start.problem:
                raise JobError(start.problem)
            local = job.derived(data={"train": start.job.data.train})
            _refuse_downloads(local)
            workload, guesses = _sampled(local, chunk_encoder(local, config, vocabulary, date.today()), start)
            return workload, [*notes, *guesses]
        except JobError as error:
            notes.append(f"The data was not read ({first_line(error)}). To describe it, give --rows and --tokens.")
    workload, guesses = _guessed_workload(job, config, limits, stated.tokens)
    return workload, [*notes, *guesses]


def _guessed_workload(
    job: Job, config: PretrainedConfig, limits: Lengths, stated_tokens: int | None
) -> tuple[Workload, list[str]]:
    """Returns a workload of made-up examples of the stated or the greatest length, and notes on what was guessed."""
    kind = kind_of(config)
    fixed_tokens = kind.fixed_tokens(config)
    notes = []
    if fixed_tokens:
        lengths = [fixed_tokens, 1]
        if stated_tokens:
            notes.append("--tokens is not used, since this model's inputs have one size.")
    elif stated_tokens:
        limit = min(limits.max_length, _MOST_MADE_UP)
        lengths = [max(2, min(stated_tokens, limit)), min(stated_tokens, limit, limits.max_target_length)]
        if stated_tokens > limit:
            notes.append(f"Rows are taken to be cut to {counted(limit, 'token')}.")
    else:
        longest = (limits.max_length, limits.max_target_length)
        lengths = [_ASSUMED_LENGTH if length == UNLIMITED else length for length in longest]
        noun = "example"
        if job.online:
            # An episode ends at `data.max_length`, and a single reply only at the model's own limit.
            whole = lengths[0] if job.online.has_episodes else position_limit(config).tokens
            room = max(whole - most_sampled_tokens(job, job.online), whole // _PROMPTS_IN_A_CONTEXT)
            lengths[0] = max(2, min(lengths[0], room))
            noun = "prompt"
        tokens = counted(lengths[0], "token")
        notes.append(f"Every {noun} is taken to be {tokens} long. Set data.max_length to change that.")
    source, target = (np.ones(length, np.int32) for length in lengths)
    roles = (Role.CHOSEN, Role.REJECTED) if job.objective_settings.rows == "pairs" else (Role.PLAIN,)
    example = kind.rows.example_class.synthetic(source, target)
    step = [replace(example, role=role) for role in roles] * job.train.batch_size
    return Workload([step], job.train.steps, [], is_made_up=True).as_trained(job), notes


@dataclass(frozen=True)
class _Head:
    """The first rows of a source."""

    rows: list[Row]
    forms: Forms
    share: float  # of all its rows

    @classmethod
    def read(
        cls, job: Job, encoder: RowEncoder, source: SourceSection, forms: Forms, sources: int, copy: PartialCopy | None
    ) -> "_Head":
        wanted = [*forms.wanted_columns(), *job.objective_settings.wanted_columns(job.data)]
        data = open_sources("data.train", source, wanted)
        stream = data.rows()
        complete = rows_for(encoder, data, stream, forms)
        within_budget = _take_characters(complete, _MOST_READ // sources)
        rows = list(islice(within_budget, max(_MOST_ROWS // sources, 1)))
        share = data.progress  # progress moves a block at a time, so the rest of this block's rows are counted too
        counted_rows = len(rows) + sum(1 for _ in takewhile(lambda _: data.progress == share, stream))
        total: float = counted_rows
        if next(stream, None):
            total = min(counted_rows / max(share, 1e-9), source.limit or inf)
        if copy:
            total = copy.selected_rows(total)
            rows = rows[:total]
        return cls(rows, forms, len(rows) / total if rows else 1)


def _sampled(job: Job, chunks: ChunkEncoder, start: FirstRows) -> tuple[Workload, list[str]]:
    sources = forms_by_source(job.data, "data.train", job.data.train)
    heads = [
        _Head.read(job, chunks.encoder, source, forms, len(sources), start.partial_copies.get(index))
        for index, (source, forms) in enumerate(sources)
    ]
    rows = [(row, index) for index, head in enumerate(heads) for row in head.rows]
    if job.data.eval_fraction and rows:
        rows = list(compress(rows, np.logical_not(held_out(len(rows), job.data.eval_fraction))))

    def within_budget(numbers: list[int]) -> list[int]:
        chosen = (rows[number][0] for number in numbers)
        affordable = sum(1 for _ in _take_characters(chosen, _MOST_TOKENISED))
        return numbers[:affordable]

    def take(numbers: list[int]) -> list[Pack]:
        chosen = (rows[number] for number in within_budget(numbers))
        return [pack for row, index in chosen for pack in _sampled_together(chunks, row, heads[index].forms)]

    # A source of which less was read is repeated more, so that the sample has the proportions of the whole.
    share_read = max(head.share for head in heads if head.rows) if rows else 1
    repeats = [source.repeat * share_read / head.share for (source, _), head in zip(sources, heads, strict=True)]
    counts = np.bincount([index for _, index in rows], minlength=len(heads)).tolist()
    sampler = sampler_for(job, counts, repeats)
    sample = within_budget(sampled_rows(sampler))
    first = take(sample)
    if not first:
        raise JobError("none of its first rows makes an example")

    epoch = len(sampler.epoch(0))
    packs_per_epoch = round(len(first) / len(sample) * epoch / share_read)
    steps = choose_steps(job.train, ceil(packs_per_epoch / sampler.batch_size))
    is_all_read = all(head.share == 1 for head in heads)
    is_whole = len(sample) == epoch and is_all_read
    notes = []
    if not is_whole:
        notes.append(f"Lengths are from {counted(len(sample), 'row')} of the data.")
    if not is_whole and job.train.steps is None and (not is_all_read or len(first) != len(sample)):
        notes.append("The number of steps is an estimate.")
    is_repeated = not is_whole and len(first) < sampler.batch_size
    if is_repeated:
        first = (first * sampler.batch_size)[: sampler.batch_size]
    workload = Workload.of(job, sampler, steps, first, np.array([row.size for row, _ in rows]), take, is_repeated)
    return workload, notes


def _take_characters(rows: Iterator[Row], characters: int) -> Iterator[Row]:
    for row in rows:
        yield row
        characters -= row.size
        if characters < 0:
            return


def _sampled_together(chunks: ChunkEncoder, row: Row, forms: Forms) -> list[Pack]:
    """Returns a row's examples, in the groups that a sampler draws."""
    stats = DataStats()
    ((examples, are_joined),) = chunks.examples_by_row(Chunk([row], forms), stats)
    if stats.overlong and chunks.encoder.data.overlong == "error":
        raise JobError(stats.overlong[0])
    return [examples] if examples and are_joined else [[example] for example in examples]
