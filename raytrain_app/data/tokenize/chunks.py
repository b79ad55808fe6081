"""Encodes a chunk of rows as a batch of examples within the length limits. Every process gets the same batch."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa

from raytrain_app.data.examples import Example, Origin, Role, by_reply, record_batch
from raytrain_app.data.formats.accounting import Accounting, UnreadColumn
from raytrain_app.data.formats.forms import TEXT, Forms
from raytrain_app.data.formats.templates import MissingColumn
from raytrain_app.data.rows import BadRow, Row, UnfitJob
from raytrain_app.data.tokenize.encoder import Encoded, Lengths, RowEncoder
from raytrain_app.data.tokenize.stats import DataStats
from raytrain_app.errors import JobError

CHUNK_CHARACTERS = 1 << 19
_ROW_OVERHEAD = 200  # a row costs about as much as this many more characters


class Chunk(NamedTuple):
    """Consecutive rows of one source."""

    rows: list[Row]
    forms: Forms
    source: int = 0  # the source's position in the job's list
    first: int = 0  # the first row's number, counted over all sources


class Batch(NamedTuple):
    examples: pa.RecordBatch
    stats: DataStats
    source: int


def chunked(sources: Iterable[tuple[Iterable[Row], Forms]]) -> Iterator[Chunk]:
    first = 0
    for source, (rows, forms) in enumerate(sources):
        chunk: list[Row] = []
        size = 0
        for row in rows:
            chunk.append(row)
            size += row.size + _ROW_OVERHEAD
            if size >= CHUNK_CHARACTERS:
                yield Chunk(chunk, forms, source, first)
                first += len(chunk)
                chunk = []
                size = 0
        if chunk:
            yield Chunk(chunk, forms, source, first)
        first += len(chunk)


@dataclass(frozen=True)
class ChunkEncoder:
    encoder: RowEncoder
    lengths: Lengths
    encode_row: Callable[[RowEncoder, Mapping[str, Any]], Encoded] = RowEncoder.encode  # set by the objective
    accounting: Accounting | None = field(default_factory=Accounting)  # none where every column is passed on
    # A `text` past the limit becomes windows to train on, is continued from its end, or is overlong like any other row.
    long_texts: Literal["windows", "end", "overlong"] = "windows"

    def __call__(self, chunk: Chunk) -> Batch:
        stats = DataStats(len(chunk.rows))
        examples: list[Example] = []
        origins: list[Origin] = []
        for number, (kept, are_joined) in enumerate(self.examples_by_row(chunk, stats), chunk.first):
            examples += kept
            origins += [Origin(number, are_joined and index > 0, chunk.source) for index in range(len(kept))]
        batch = record_batch(examples, origins)
        tokenizer = self.encoder.vocabulary.tokenizer
        if tokenizer is not None:
            input_ids = batch["input_ids"].values.to_numpy()
            labels = batch["labels"].values.to_numpy()
            tokens = self.encoder.tokens_read(input_ids, labels)
            counts = np.bincount(tokens, minlength=len(tokenizer))
            stats.added_ids = sorted(token for token in tokenizer.get_added_vocab().values() if counts[token])
            if tokenizer.unk_token_id not in (None, tokenizer.eos_token_id, tokenizer.bos_token_id):
                stats.unknown_tokens = int(counts[tokenizer.unk_token_id])
        return Batch(batch, stats, chunk.source)

    def examples_by_row(self, chunk: Chunk, stats: DataStats) -> Iterator[tuple[list[Example], bool]]:
        """Yields each row's examples, and whether they belong in one step. Adds to `stats` as it goes."""
        encoder = self.encoder.reading(chunk.forms)
        special_ids: set[int] = set()
        forms: Counter[str] = Counter()
        stop_strings: Counter[str] = Counter()
        for row in chunk.rows:
            encoded = self._encoded(encoder, row, stats)
            if encoded is None or not encoded.examples:
                if encoded is not None:
                    stats.left_out += 1
                yield [], False
                continue
            forms[encoded.form] += 1
            stop_strings.update(sorted(encoded.stop_strings))
            special_ids |= encoded.special_ids_inside_replies
            for warning in sorted({*encoded.warnings, *encoder.warnings_of_named_files(encoded.examples)}):
                stats.note_warning(warning, row.place)
            kept = self._fitted(row, encoded, stats)
            if _is_a_pair_of_equals(kept):
                stats.equal += 1
                kept = []
            if kept:
                stats.kept += 1
            are_joined = encoded.form != TEXT  # each window of a document is sampled alone
            if are_joined and len(kept) > max(1, _preference_replies(kept)):
                stats.split += 1
            yield [replace(each, place=row.place) for each in kept], are_joined
        stats.add(DataStats(forms=forms, stop_strings=stop_strings, special_ids_inside_replies=sorted(special_ids)))

    def _encoded(self, encoder: RowEncoder, row: Row, stats: DataStats) -> Encoded | None:
        try:
            if row.problem:
                raise BadRow(row.problem)
            columns = encoder.forms.to_read(row.columns)
            encoded = self.encode_row(encoder, columns)
            if self.accounting and encoded.examples:
                unused = self.accounting.unused(columns, encoder.forms, encoded.form)
                ignored = (name for name in row.columns if name not in columns)
                stats.note_unused([*unused, *ignored, *sorted(encoded.unused_fields)])
            return encoded
        except UnreadColumn as error:
            raise JobError(f"{row.place}: {error}") from None
        except BadRow as error:
            if encoder.data.bad_rows != "skip":
                # If the job is at fault, skipping would lose every row like this one.
                is_unfit = isinstance(error, UnfitJob) or (isinstance(error, MissingColumn) and not stats.kept)
                advice = "" if is_unfit else " To leave out such rows, set data.bad_rows: skip."
                raise JobError(f"{row.place}: {error}{advice}") from None
            stats.skipped += 1
            stats.bad.append(f"{row.place}: {error}")
            return None

    def _fitted(self, row: Row, encoded: Encoded, stats: DataStats) -> list[Example]:
        limit = self.lengths.max_length
        excess = next(filter(None, map(self._excess, encoded.examples)), None)
        if not excess:
            return encoded.examples
        if encoded.form == TEXT and limit > 1 and self.long_texts == "end":
            (example,) = encoded.examples
            kept_tokens = limit - max(1, limit // 4)  # the rest is for the reply
            stats.note_warning(f"a text past the limit, of which the last {kept_tokens} tokens are read", row.place)
            end = slice(-kept_tokens - 1, None)  # with the placeholder for the reply
            return [replace(example, input_ids=example.input_ids[end], labels=example.labels[end])]
        if encoded.form == TEXT and limit > 1 and self.long_texts == "windows":
            stats.windowed += 1
            # A window's first token is not scored, so each window starts with the previous window's last token.
            tokens = encoded.examples[0].input_ids
            windows = (tokens[start : start + limit] for start in range(0, len(tokens) - 1, limit - 1))
            return [Example(window, window) for window in windows]
        stats.overlong.append(f"{row.place} has {excess}")
        to_cut = encoded.examples if self.encoder.data.overlong == "truncate" else []
        cut = [self.encoder.truncate(example, encoded, self.lengths) for example in to_cut]
        kept = [example for example in cut if example and example.targets]
        if _preference_replies(kept) < _preference_replies(encoded.examples):  # half of a pair is of no use
            kept = []
        if kept:
            stats.truncated += 1
        else:
            stats.dropped += 1
        return kept

    def _excess(self, example: Example) -> str | None:
        lengths = self.lengths
        if len(example.input_ids) > lengths.max_length:
            return f"{len(example.input_ids)} tokens, past data.max_length of {lengths.max_length}{lengths.why}"
        if len(example.labels) > lengths.max_target_length:
            return f"{len(example.labels)} target tokens, past data.max_target_length of {lengths.max_target_length}"
        return None


def _preference_replies(examples: list[Example]) -> int:
    return sum(example.role not in (Role.PLAIN, Role.CONTINUED) for example in examples)


def _is_a_pair_of_equals(examples: list[Example]) -> bool:
    if not examples or examples[0].role != Role.CHOSEN:
        return False
    chosen, rejected = ([example.content() for example in reply] for reply in by_reply(examples))
    return chosen == rejected
