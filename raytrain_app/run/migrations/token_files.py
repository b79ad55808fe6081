"""The tokens of a run that began before replies were trained as they are served. Such a run keeps its tokens.

The run records only a hash of them. If today's tokens differ, either the data or the tokenising has changed, and the
earlier token cache tells which: if it holds the rows' texts, the data is the same.
"""

import hashlib
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from itertools import chain, groupby
from operator import itemgetter
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from raytrain_app.config.schema.data import Sources
from raytrain_app.data.cache import files as cache
from raytrain_app.data.cache.checksummed import open_sealed
from raytrain_app.data.cache.digests import digest_tokens, fingerprint_of
from raytrain_app.data.chat.messages import Chat
from raytrain_app.data.examples import IGNORED, Example, Origin, record_batch
from raytrain_app.data.formats.forms import Content, Forms, PromptCompletion
from raytrain_app.data.preparation import Prepared, Preparer, open_data
from raytrain_app.data.rows import BadRow, Row
from raytrain_app.data.tokenize.stats import DataStats
from raytrain_app.storage.location import Location, storage_errors

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_RENAMED_STATS = {"closers": "stop_strings", "findings": "warnings", "inner_ids": "special_ids_inside_replies"}


class EarlierCache:
    """A token cache file of the earlier schema, whose tokens have the hash that a run recorded."""

    def __init__(self, reader: pa.RecordBatchFileReader, fingerprint: str) -> None:
        self._batches = [reader.get_batch(index) for index in range(reader.num_record_batches)]
        last_batch = reader.get_batch_with_custom_metadata(len(self._batches) - 1)
        summary = json.loads(last_batch.custom_metadata[b"summary"])
        stored_stats = summary.get("stats") or summary["tally"]
        self._stats = DataStats(**{_RENAMED_STATS.get(name, name): value for name, value in stored_stats.items()})
        self.fingerprint = fingerprint
        self.has_recorded_tokens = summary["fingerprint"] == fingerprint and self._hashed() == fingerprint

    @classmethod
    def find(cls, storage: Location, fingerprint: str) -> "EarlierCache | None":
        folder = storage / cache.FOLDER
        with storage_errors(folder):
            for name in (name for name in folder.listing() if name.endswith(".arrow")):
                with suppress(pa.ArrowException, KeyError, TypeError, ValueError):  # damaged, or of another schema
                    # The first release wrote no checksum, but the tokens' hash serves as one.
                    reader = open_sealed(folder / name) or pa.ipc.open_file(str((folder / name).on_this_node()))
                    if "reference" not in reader.schema.names:
                        continue
                    found = cls(reader, fingerprint)
                    if found.has_recorded_tokens:
                        return found
        return None

    def prepared(self, preparer: Preparer, key: str, sources: Sources) -> Prepared | None:
        """Returns these tokens in today's schema, or None if they were not made from these sources' rows."""
        data, forms = open_data(preparer.chunks.encoder.data, key, sources, tokenisation=1)
        file = cache.cache_file(preparer.storage, f"{data.fingerprint} as {self.fingerprint}", preparer.chunks)
        with storage_errors(file.parent):
            summary = cache.read_summary(file) if file.exists() else None
            if summary is None:
                rows = ((row, each) for rows, each in zip(data.rows_by_source(), forms, strict=True) for row in rows)
                if not self._holds(rows, preparer):
                    return None
                by_source = [asdict(self._stats), *(asdict(DataStats()) for _ in forms[1:])]
                summary = {"by_source": by_source, "notes": [], "fingerprint": self.fingerprint, "names": data.names}
                with cache.writing(file) as writer:
                    for batch in self._batches:
                        writer.write_batch(_in_current_schema(batch))
                    cache.write_summary(writer, summary)
        return preparer.from_cache(file, summary, data)

    def _hashed(self) -> str:
        digest = hashlib.sha256()
        for batch in self._batches:
            digest_tokens(batch, digest)
        return fingerprint_of(sum(batch.num_rows for batch in self._batches), digest)

    def _holds(self, rows: Iterator[tuple[Row, Forms]], preparer: Preparer) -> bool:
        """Tells whether there are as many rows as before, and each earlier example spells out its row's texts."""
        tokenizer = preparer.chunks.encoder.vocabulary.needed_tokenizer
        longest = preparer.chunks.lengths
        numbered = chain.from_iterable(map(_examples_in, self._batches))
        by_row = groupby(numbered, key=itemgetter(0))
        waiting, group = next(by_row)
        count = 0
        for count, (row, forms) in enumerate(rows, 1):
            if count - 1 != waiting:  # the row was skipped or dropped
                continue
            examples = [example for _, example in group]
            waiting, group = next(by_row, (-1, iter(())))
            is_cut = len(examples[0].input_ids) >= longest.max_length
            is_cut |= len(examples[0].labels) >= longest.max_target_length
            try:
                texts = _texts_of(forms.read(row.columns)[1])
            except BadRow:
                return False
            if not is_cut and not _spells_out(examples, texts, tokenizer):
                return False
        return count == self._stats.rows


def _examples_in(batch: pa.RecordBatch) -> Iterator[tuple[int, Example]]:
    columns = (batch[name] for name in ("row", "input_ids", "labels", "reference"))
    for row, input_ids, labels, reference in zip(*columns, strict=True):
        references = [reference.as_py()] if reference.as_py() else None
        yield row.as_py(), Example(input_ids.values.to_numpy(), labels.values.to_numpy(), references)


def _in_current_schema(batch: pa.RecordBatch) -> pa.RecordBatch:
    numbered = list(_examples_in(batch))
    examples = [example for _, example in numbered]
    origins = [Origin(row, joins_previous=False, source=0) for row, _ in numbered]
    return record_batch(examples, origins)


def _texts_of(content: Content) -> list[str]:
    if isinstance(content, Chat):  # templates often escape a tool's result
        return [message["content"] for message in content.messages if message["role"] != "tool"]
    if isinstance(content, PromptCompletion):
        return [content.prompt, content.completion]
    return [content] if isinstance(content, str) else []


def _spells_out(examples: list[Example], texts: list[str], tokenizer: "PreTrainedTokenizerBase") -> bool:
    tokens = np.concatenate([part for each in examples for part in (each.input_ids, each.labels)])
    spelled = _letters(tokenizer.decode(tokens[tokens != IGNORED]))

    def as_tokenised(text: str) -> str:  # a tokenizer may lack some characters, or normalise them
        return tokenizer.decode(tokenizer(text, add_special_tokens=False, verbose=False).input_ids)

    return all(_letters(text) in spelled or _letters(as_tokenised(text)) in spelled for text in texts)


def _letters(text: str) -> str:
    return re.sub(r"\W+", "", text)
