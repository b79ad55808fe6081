"""Keeps a stored run on its own rows, if it skipped some as bad that this release can read.

The run's earlier token cache says which rows it had. Their tokens are today's, and must have the hash that it recorded.
"""

import hashlib
from contextlib import suppress
from dataclasses import dataclass, replace

import pyarrow as pa
import pyarrow.compute as pc

from raytrain_app.config.schema.data import Sources
from raytrain_app.data.cache import files as cache
from raytrain_app.data.cache.checksummed import open_sealed
from raytrain_app.data.cache.digests import digest_tokens, fingerprint_of
from raytrain_app.data.preparation import Prepared, Preparer
from raytrain_app.run.record import Record
from raytrain_app.storage.location import Location, storage_errors


@dataclass(frozen=True)
class EarlierPreparation:
    """Prepares the data of a run that began under an earlier `tokenisation`."""

    record: Record

    def prepare(self, preparer: Preparer, key: str, sources: Sources) -> Prepared:
        today = preparer.prepare(key, sources)
        recorded = self.record.content.get(key)
        if not recorded or recorded == today.fingerprint or preparer.chunks.encoder.data.bad_rows != "skip":
            return today
        with storage_errors(preparer.storage):
            rows = _rows_with(recorded, preparer.storage / cache.FOLDER)
            reader = open_sealed(today.examples.file)
            if rows is None or reader is None:
                return today
            batches = map(reader.get_batch, range(reader.num_record_batches))
            kept = [batch.filter(pc.is_in(batch["row"], rows)) for batch in batches]
            if _fingerprint(kept) != recorded:  # the data has changed, which the run's identity reports
                return today
            file = cache.cache_file(preparer.storage, f"{today.examples.file.name} as {recorded}", preparer.chunks)
            with cache.writing(file) as writer:
                for batch in kept:
                    writer.write_batch(batch)
                cache.write_summary(writer, {"fingerprint": recorded})
        today.stats.notes.append("The run still leaves out the rows that it began without, which can be read now.")
        return replace(today, examples=replace(today.examples, file=file), fingerprint=recorded)


def _rows_with(fingerprint: str, folder: Location) -> pa.Array | None:
    """Returns the row numbers in the token cache file that has this fingerprint, if there is one."""
    for name in (name for name in folder.listing() if name.endswith(".arrow")):
        with suppress(pa.ArrowException, KeyError, TypeError, ValueError):  # damaged, or of another schema
            summary = cache.read_summary(folder / name)
            reader = open_sealed(folder / name) if summary and summary["fingerprint"] == fingerprint else None
            if reader:
                return pc.unique(reader.read_all()["row"])
    return None


def _fingerprint(batches: list[pa.RecordBatch]) -> str:
    digest = hashlib.sha256()
    for batch in batches:
        digest_tokens(batch, digest)
    return fingerprint_of(sum(batch.num_rows for batch in batches), digest)
