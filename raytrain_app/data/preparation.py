"""Turns a job's data into training or evaluation examples, which are tokenised once and cached."""

import hashlib
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from itertools import chain, islice
from typing import Any

from raytrain_app.config.schema.data import DataSection, Sources, listed
from raytrain_app.data.cache import files as cache
from raytrain_app.data.cache.digests import digest_tokens, fingerprint_of
from raytrain_app.data.dataset import Examples
from raytrain_app.data.formats.forms import Forms, forms_by_source
from raytrain_app.data.readers import Data, Wanted, open_sources
from raytrain_app.data.rows import Row
from raytrain_app.data.tokenize.chunks import Batch, Chunk, ChunkEncoder, chunked
from raytrain_app.data.tokenize.encoder import RowEncoder
from raytrain_app.data.tokenize.stats import DataStats
from raytrain_app.errors import JobError
from raytrain_app.run.record import TOKENISATION
from raytrain_app.storage.location import Location, storage_errors

Map = Callable[[Callable[[Chunk], Batch], Iterator[Chunk]], Iterator[Batch]]  # as `map`: lazy, and in order
Progress = Callable[[str, float, int], None]  # the key, the fraction that is done, and the rows so far

FEW_CHUNKS = 8  # this many are tokenised sooner than other processes could start


@dataclass(frozen=True)
class Prepared:
    examples: Examples
    stats: DataStats  # of all sources together
    by_source: list[DataStats]
    fingerprint: str  # a hash of the tokens: the tokenizer and templates affect it, file names and line ends don't
    sources: Sources  # with absolute paths and hub commits
    content: str  # a hash of the files and of how they are read
    was_cached: bool = True


def open_data(
    section: DataSection,
    key: str,
    sources: Sources,
    more: Wanted = (),
    tokenisation: int = TOKENISATION,
    keeps_cells: bool = False,
) -> tuple[Data, list[Forms]]:
    """Finds the files of `data.train` or `data.eval`. Returns them, and the way that each source's rows are read.

    `more` has the sets of columns that the objective reads, besides those of the forms.
    """
    forms = [forms for _, forms in forms_by_source(section, key, sources)]
    wanted = ([*each.wanted_columns(), *more] for each in forms)
    return open_sources(key, sources, *wanted, keeps_cells=keeps_cells, tokenisation=tokenisation), forms


def rows_for(encoder: RowEncoder, data: Data, rows: Iterator[Row], forms: Forms) -> Iterator[Row]:
    """Returns one source's rows with all that the encoder needs, since it may run on a node that lacks their files."""
    return encoder.with_named_files(data, rows, forms)


@dataclass(frozen=True)
class Preparer:
    chunks: ChunkEncoder
    storage: Location
    parallel_map: Map = map
    progress: Progress = lambda *_: None
    open: Callable[[DataSection, str, Sources], tuple[Data, list[Forms]]] = open_data

    def prepare(self, key: str, sources: Sources) -> Prepared:
        encoder = self.chunks.encoder
        data, forms = self.open(encoder.data, key, sources)
        content = [data.fingerprint, *(each.settings for each in forms)]
        content += encoder.stamps_of_named_files(data, forms)
        file = cache.cache_file(self.storage, content, self.chunks)
        try:
            with storage_errors(file.parent):
                existed = file.exists()
                cached = cache.read_summary(file) if existed else None
                summary = cached or self._tokenise(key, data, forms, file)
        except JobError as error:  # a guess in reading may be the cause
            raise JobError("\n".join([*data.notes, str(error)])) from None
        prepared = self.from_cache(file, summary, data)
        # These notes are about this attempt, so the cache does not keep them.
        if existed and not cached:
            prepared.stats.notes.append(f"The token cache {file} was damaged, so the data was tokenised again.")
        if data.grown:
            prepared.stats.notes.append(f"{data.grown[0]} grew while it was read; what was added is left out.")
        return replace(prepared, was_cached=bool(cached))

    def from_cache(self, file: Location, summary: dict[str, Any], data: Data) -> Prepared:
        by_source = [DataStats(**each) for each in summary["by_source"]]
        stats = DataStats.total(by_source)
        stats.notes = summary["notes"]
        names = tuple(zip(summary["names"], data.names, strict=True))
        stats.rename(names)
        renamed = names if summary["names"] != data.names else ()
        examples = Examples(file, self.chunks.encoder.example_class, renamed=renamed)
        return Prepared(examples, stats, by_source, summary["fingerprint"], data.pinned, data.fingerprint)

    def _tokenise(self, key: str, data: Data, forms: list[Forms], file: Location) -> dict[str, Any]:
        by_source = [DataStats() for _ in forms]
        digest = hashlib.sha256()
        examples = 0
        rows = 0
        fractions: deque[float] = deque()  # the progress at each chunk, since reading runs ahead of tokenising

        def read_sources() -> Iterator[tuple[Iterator[Row], Forms]]:
            for source_rows, source_forms in zip(data.rows_by_source(), forms, strict=True):
                yield self.chunks.encoder.with_named_files(data, source_rows, source_forms), source_forms

        def read_chunks() -> Iterator[Chunk]:
            for chunk in chunked(read_sources()):
                fractions.append(min(data.progress, 0.99))
                yield chunk

        chunks = read_chunks()
        first = list(islice(chunks, FEW_CHUNKS + len(forms)))
        parallel_map: Map = self.parallel_map if len(first) == FEW_CHUNKS + len(forms) else map
        with cache.writing(file) as writer:
            for batch in parallel_map(self.chunks, chain(first, chunks)):
                writer.write_batch(batch.examples)
                digest_tokens(batch.examples, digest)
                by_source[batch.source].add(batch.stats)
                examples += batch.examples.num_rows
                rows += batch.stats.rows
                if len(first) > len(forms):
                    self.progress(key, fractions.popleft(), rows)
            self.progress(key, 1.0, rows)
            data.refuse_changes()
            self._refuse_lost_rows(key, data, by_source)
            summary = {
                "by_source": list(map(asdict, by_source)),
                "notes": data.notes,
                "fingerprint": fingerprint_of(examples, digest),
                "names": data.names,
            }
            cache.write_summary(writer, summary)
        return summary

    def _refuse_lost_rows(self, key: str, data: Data, by_source: list[DataStats]) -> None:
        total = DataStats.total(by_source)
        if total.overlong and self.chunks.encoder.data.overlong == "error":
            raise JobError(
                f"{key}: {total.dropped:,} of {total.rows:,} rows are too long; {total.overlong[0]}. "
                "Set data.overlong to drop or truncate, or raise the limit if the model allows."
            )
        if not total.rows:
            raise JobError(f"{key}: the data has no rows; give a file that has some.")
        for index, (source, stats) in enumerate(zip(listed(data.pinned), by_source, strict=True)):
            name = f"{key}[{index}] ({source.path.partition('?')[0]})" if len(by_source) > 1 else key
            if stats.kept or not stats.rows:
                continue
            if stats.overlong:
                lack = "no pair's replies differ" if stats.equal else "no row has a target"
                raise JobError(f"{name}: {lack} within the length limit; {stats.overlong[0]}. Raise the limit.")
            if stats.bad:
                raise JobError(f"{name}: every row is bad. {stats.bad[0]}")
            if stats.equal:
                raise JobError(f"{name}: the two replies of every pair are equal; check data.chosen and data.rejected.")
            raise JobError(f"{name}: every row is marked as a bad answer, so none is left; give rows to learn from.")
