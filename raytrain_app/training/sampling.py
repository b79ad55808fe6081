"""A job's first steps, from a sample of its data, so that a plan never waits for all of it to be tokenised."""

import math
from collections.abc import Iterator
from datetime import date
from itertools import islice, takewhile
from typing import Any

import numpy as np

from raytrain_app.data.chunks import ChunkEncoder
from raytrain_app.data.examples import Example
from raytrain_app.data.order import Order, held_out
from raytrain_app.data.rows import Row
from raytrain_app.data.sources import open_sources, paths
from raytrain_app.job.errors import JobError, counted, first_line
from raytrain_app.job.schema import Job, listed
from raytrain_app.model.limits import UNLIMITED
from raytrain_app.planning.choices import choose_steps
from raytrain_app.planning.workload import SAMPLED_EXAMPLES, Workload, heaviest_rows
from raytrain_app.training.inputs import chunk_encoder, length_limits

# Each of these takes a second or two.
_MOST_ROWS, _MOST_READ, _MOST_TOKENISED = 100_000, 50_000_000, 1_500_000  # the last two are characters
_ASSUMED_LENGTH = 2048  # for a model that has no limit


def sampled_workload(job: Job, config: Any, tokenizer: Any) -> tuple[Workload, list[str]]:
    """With notes on what was guessed."""
    limits = length_limits(job, config)
    try:
        if any("://" in each.path.removeprefix("file://") or paths.is_on_hub(each) for each in listed(job.data.train)):
            raise JobError("a plan downloads no data")
        return _sampled(job, chunk_encoder(job, config, tokenizer, date.today()))
    except JobError as error:
        lengths = [
            _ASSUMED_LENGTH if each == UNLIMITED else each for each in (limits.max_length, limits.max_target_length)
        ]
        source, target = (np.ones(length, np.int32) for length in lengths)
        step = [Example(source, target, config.is_encoder_decoder)] * job.train.batch_size
        return Workload([step], job.train.steps, [], is_made_up=True), [
            f"The data was not read ({first_line(error)}).",
            f"Every example is taken to be {counted(lengths[0], 'token')} long. Set data.max_length to change that.",
        ]


def _sampled(job: Job, chunks: ChunkEncoder) -> tuple[Workload, list[str]]:
    data = open_sources("data.train", job.data.train, chunks.encoder.forms.wanted_columns())
    stream = data.rows()
    rows = list(islice(_within(stream, _MOST_READ), _MOST_ROWS))
    share = data.progress  # it moves a block at a time, so the rest of that block's rows are counted too
    counted_rows = len(rows) + sum(1 for _ in takewhile(lambda _: data.progress == share, stream))
    total_rows = counted_rows if data.progress == 1 and not next(stream, None) else counted_rows / max(share, 1e-9)
    share_read = len(rows) / max(total_rows, 1)
    if job.data.eval_fraction and rows:
        rows = [
            row for row, is_out in zip(rows, held_out(len(rows), job.data.eval_fraction), strict=True) if not is_out
        ]
    batch_size = job.train.batch_size
    in_order = [rows[at] for at in Order(len(rows), len(rows), job.data.shuffle, job.seed).rows(1)] if rows else []
    wanted = in_order[: math.ceil(SAMPLED_EXAMPLES / batch_size) * batch_size]
    examples, tokenised = _examples(chunks, sample := list(_within(iter(wanted), _MOST_TOKENISED))), len(sample)
    if not examples:
        raise JobError("none of its first rows makes an example")

    count = round(len(examples) / tokenised * len(rows) / share_read)
    steps = choose_steps(job, count)
    is_whole = tokenised == len(rows) and share_read == 1
    if is_repeated := not is_whole and len(examples) < batch_size:
        examples = (examples * batch_size)[:batch_size]
    first = [examples[at : at + batch_size] for at in range(0, len(examples), batch_size)][:steps]
    heaviest = []
    if steps > len(first):
        order = Order(len(rows), batch_size, job.data.shuffle, job.seed)
        picked = (rows[at] for at in heaviest_rows(order, np.array([row.size for row in rows]), steps))
        heaviest = _examples(chunks, list(_within(picked, _MOST_TOKENISED)))[:batch_size]
    notes = [] if is_whole else [f"Lengths are from {counted(tokenised, 'row')} of the data."]
    if not is_whole and job.train.steps is None and (share_read < 1 or len(examples) != tokenised):
        notes.append("The number of steps is an estimate.")
    return Workload(first, steps, heaviest, is_repeated), notes


def _within(rows: Iterator[Row], characters: int) -> Iterator[Row]:
    for row in rows:
        yield row
        if (characters := characters - row.size) < 0:
            return


def _examples(chunks: ChunkEncoder, rows: list[Row]) -> list[Example]:
    batch, tally = chunks((0, rows))
    if tally.overlong and chunks.encoder.data.overlong == "error":
        raise JobError(tally.overlong[0])
    pair = chunks.encoder.vocabulary.encoder_decoder
    columns = zip(batch["input_ids"], batch["labels"], strict=True)
    return [Example(tokens.values.to_numpy(), labels.values.to_numpy(), pair) for tokens, labels in columns]
