"""Turning a job's data into the examples that its model will see."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from datetime import date
from functools import partial
from typing import Any

from transformers import PretrainedConfig

from raytrain_app.config.schema.data import DataSection, Sources, listed
from raytrain_app.config.schema.job import Job
from raytrain_app.data.batching.sampler import sampler_for
from raytrain_app.data.cache.digests import Digests, row_digests
from raytrain_app.data.chat.choice import read_template
from raytrain_app.data.chat.replies.reply_format import ReplyFormat
from raytrain_app.data.dataset import Examples
from raytrain_app.data.eval_split import split_off_eval
from raytrain_app.data.formats.accounting import Accounting
from raytrain_app.data.preparation import Map, Prepared, Preparer, open_data
from raytrain_app.data.rows import folded
from raytrain_app.data.tokenize.chunks import ChunkEncoder
from raytrain_app.data.tokenize.encoder import Lengths
from raytrain_app.data.tokenize.stats import DataStats
from raytrain_app.data.tokenize.vocabulary import Vocabulary
from raytrain_app.errors import JobError
from raytrain_app.model.kinds import kind_of
from raytrain_app.model.limits import UNLIMITED, PositionLimit, position_limit
from raytrain_app.objectives.base import objective_for
from raytrain_app.planning.choices import choose_steps
from raytrain_app.prepare.leaks import rows_are_comparable, with_copies_counted, without_leaks
from raytrain_app.reporting.events import Event, Notice, Report, Tokenised
from raytrain_app.reporting.preview import data_warnings, totals
from raytrain_app.run.migrations.rules import leaves_leaks_out
from raytrain_app.storage.location import Location
from raytrain_app.training.optim.schedule import warmup_note

Prepare = Callable[[Preparer, str, Sources], Prepared]


@dataclass(frozen=True)
class Inputs:
    """A job's tokenised data, and what follows from it."""

    job: Job  # with its data section resolved
    prepared: dict[str, Prepared]  # by key: train, eval
    examples: dict[str, Examples]  # by the same keys, once any eval fraction is split off
    stop_ids: tuple[int, ...]  # the tokens that end the data's replies
    reply_format: ReplyFormat
    is_for_training: bool = True

    @property
    def train(self) -> Examples | None:
        return self.examples["train"] if self.is_for_training else None

    @property
    def stats(self) -> DataStats:
        """The statistics of the training data, or of the eval data if there is no other."""
        return next(iter(self.prepared.values())).stats

    @property
    def steps_per_epoch(self) -> int:
        return sampler_for(self.job, self.examples["train"].rows_by_source()).steps_per_epoch

    @property
    def steps(self) -> int:
        return choose_steps(self.job.train, self.steps_per_epoch)


def prepare_inputs(
    job: Job,
    config: PretrainedConfig,
    vocabulary: Vocabulary,
    today: date,
    report: Report,
    parallel_map: Map = map,
    training: bool = True,
    prepare: Prepare = Preparer.prepare,
    trained_rows: Digests | None = None,
    counts_overlaps: bool = True,
) -> Inputs:
    """Tokenises the job's data, or finds it in the cache, splits off any eval fraction, and reports the totals.

    `trained_rows` are those of the finished run that is evaluated.
    """
    if job.data.chat_template:
        job = job.derived(data={"chat_template": read_template(job.data.chat_template)})
    data = job.data
    limit = position_limit(config)
    chunks = chunk_encoder(job, config, vocabulary, today)
    opening = partial(
        open_data, more=job.objective_settings.wanted_columns(job.data), tokenisation=vocabulary.tokenisation
    )
    preparer = Preparer(chunks, Location.of(job.storage), parallel_map, progress_reporter(report), opening)

    sources = {"train": data.train if training or data.eval_fraction else None, "eval": data.eval}
    prepared = {name: prepare(preparer, f"data.{name}", files) for name, files in sources.items() if files}
    on_overlaps: list[Event] = []
    if counts_overlaps and rows_are_comparable(job):
        if training:
            digests = row_digests(prepared["train"].examples, job.has_reward_functions)
            prepared["train"] = with_copies_counted(prepared["train"], digests, on_overlaps.append)
            trained_rows = digests if leaves_leaks_out(vocabulary.tokenisation) else None
        if "eval" in prepared and trained_rows is not None:
            prepared["eval"] = without_leaks(job, prepared["eval"], trained_rows, on_overlaps.append)
    examples = {name: part.examples for name, part in prepared.items()}
    if limit.kind == "rescaled":
        _refuse_longer_than(limit, examples)
    if data.eval_fraction:
        examples = split_off_eval(
            examples["train"], data.eval_fraction, vocabulary, by_task=not rows_are_comparable(job)
        )

    for name, dataset in examples.items():
        report(Notice(f"{name}: {totals(dataset, prepared.get(name))}"))
        if name in prepared:
            for line in data_warnings(prepared[name].stats):
                report(Notice(f"  {line}"))
    for notice in on_overlaps:
        report(notice)
    stats = DataStats.total(part.stats for part in prepared.values())
    if training:
        _name_needless_ignores(data, stats, report)
    stop_ids = tuple(sorted(_stop_ids(stats, vocabulary, report)))
    resolved: dict[str, Any] = {name: part.sources for name, part in prepared.items()}
    resolved |= {key: getattr(chunks.lengths, key) for key in chunks.encoder.length_keys}
    job = job.derived(data=resolved)
    inputs = Inputs(job, prepared, examples, stop_ids, chunks.encoder.reply_format, training)
    if training:
        note = warmup_note(job.train, inputs.steps)
        if note:
            report(Notice(note))
    return inputs


def _name_needless_ignores(data: DataSection, stats: DataStats, report: Report) -> None:
    readings = (data, *listed(data.train), *listed(data.eval))
    ignored = dict.fromkeys(name for reading in readings for name in reading.ignore or ())
    found = set(map(folded, stats.unused))
    absent = [name for name in ignored if folded(name) not in found]
    if absent:
        report(Notice(f"data.ignore lists {', '.join(absent)}, but no row leaves such a column unread."))


def progress_reporter(report: Report) -> Callable[[str, float, int], None]:
    """Returns the function through which a `Preparer` reports how far it has tokenised."""
    return lambda key, share, rows: report(Tokenised(key, share, rows))


def _refuse_longer_than(limit: PositionLimit, examples: dict[str, Examples]) -> None:
    for name, dataset in examples.items():
        longest = dataset.lengths().max()
        if longest > limit.tokens:
            raise JobError(
                f"data.max_length: data.{name} has an example of {longest} tokens, but {limit.why}; "
                f"use {limit.tokens} or less, with data.overlong set to drop or truncate."
            )


def refuse_endless_replies(stats: DataStats, vocabulary: Vocabulary) -> None:
    """Raises `JobError` if replies end in text that is no token, since a server stops only at a token."""
    if vocabulary.tokenizer is None:
        return
    tokens = vocabulary.tokenizer.get_vocab()
    endless = sorted(stop_string for stop_string in stats.stop_strings if stop_string not in tokens)
    if endless:
        raise JobError(
            f"model.add_tokens: replies end with {endless[0]!r}, which is not a token of its own, so the model would "
            f"never stop; add {json.dumps(endless, ensure_ascii=False)} to this list."
        )


def _stop_ids(stats: DataStats, vocabulary: Vocabulary, report: Report) -> Iterator[int]:
    """Yields the tokens that end the replies, except any that would also stop a model in the middle of a reply."""
    added = vocabulary.tokenizer.get_added_vocab() if vocabulary.tokenizer else {}
    for stop_string in sorted(stats.stop_strings):
        if stop_string not in added:
            cause = "is not a token of its own, so generation won't stop there; list it in model.add_tokens"
        elif added[stop_string] in stats.special_ids_inside_replies and added[stop_string] not in vocabulary.stop_ids:
            cause = (
                "also occurs inside a reply, so it is not made a stop token, and generation won't stop there; "
                "if it is typed in the messages, take it out, or set data.special_tokens: text"
            )
        else:
            yield added[stop_string]
            continue
        report(Notice(f"Warning: replies end with {stop_string!r}, which {cause}."))


def chunk_encoder(job: Job, config: PretrainedConfig, vocabulary: Vocabulary, today: date) -> ChunkEncoder:
    lengths = length_limits(job.data, config)
    encoder = kind_of(config).rows(job.data, vocabulary, today)
    accounting = Accounting.of(job, vocabulary.tokenisation)
    chunks = ChunkEncoder(encoder, lengths, objective_for(job).encode_row, accounting)
    return replace(chunks, long_texts="overlong") if job.online else chunks


def length_limits(data: DataSection, config: PretrainedConfig) -> Lengths:
    limit = position_limit(config)
    kind = kind_of(config)
    kind.check_lengths(data)
    if not kind.reads_tokens:
        return Lengths(UNLIMITED, UNLIMITED)
    asked = {key: getattr(data, key) for key in kind.rows.length_keys}
    if data.max_target_length != "auto" and "max_target_length" not in asked:
        raise JobError("data.max_target_length: only encoder-decoders have one; use data.max_length.")
    resolved = {key: limit.tokens if value == "auto" else int(value) for key, value in asked.items()}
    for key, value in resolved.items():
        if limit.kind == "learned" and value > limit.tokens:
            raise JobError(f"data.{key}: {value} is too long; use {limit.tokens} or less, as {limit.why}.")
        if value > max(UNLIMITED, limit.tokens):
            raise JobError(f"data.{key}: {value} is too long; use {UNLIMITED} or less, as that is the limit.")
    resolved.setdefault("max_target_length", resolved["max_length"])
    why = f" ({limit.why})" if resolved["max_length"] == limit.tokens else ""
    return Lengths(**resolved, why=why)
