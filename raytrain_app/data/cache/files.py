"""The token cache: one Arrow file for each data set, tokenizer and settings, written atomically."""

import hashlib
import json
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, fields
from importlib import metadata
from pathlib import Path
from typing import Any

import pyarrow as pa

from raytrain_app.data.cache.checksummed import append_checksum, open_sealed
from raytrain_app.data.examples import SCHEMA, record_batch
from raytrain_app.data.tokenize.chunks import ChunkEncoder
from raytrain_app.data.tokenize.stats import DataStats
from raytrain_app.storage.layout import TOKENS_FOLDER
from raytrain_app.storage.location import Location, node_cache, replacing

FOLDER = TOKENS_FOLDER

# Raise this whenever the same files and settings would give other examples or statistics: after a change
# to a reader, a data format, chat rendering or an encoder. tests/data/test_cache.py pins tokens to it.
CACHE_VERSION = 3

_LIBRARIES = ("chardet", "jinja2", "tokenizers", "transformers")
# These `data.*` keys do not affect the tokens, or else reach the cache key in their resolved form.
_KEYS_LEFT_OUT = {
    "augment",
    "train",
    "eval",
    "eval_fraction",
    "shuffle",
    "chat_template",
    "max_length",
    "max_target_length",
}
_ABANDONED_SECONDS = 24 * 3600


def cache_file(storage: Location, content: object, chunks: ChunkEncoder) -> Location:
    """Returns the file for these tokens. `content` is any JSON value that identifies the data's rows."""
    encoder = chunks.encoder
    parts = {
        "version": CACHE_VERSION,
        "libraries": {name: metadata.version(name) for name in _LIBRARIES},
        "columns": [(column.name, column.type) for column in SCHEMA],
        "statistics": [field.name for field in fields(DataStats)],
        "encoder": _qualified_name(type(encoder)),
        "row_function": _qualified_name(chunks.encode_row),
        "accounting": chunks.accounting and asdict(chunks.accounting),
        "content": content,
        "settings": encoder.data.model_dump(exclude=_KEYS_LEFT_OUT),
        "template": encoder.renderer.template.source if encoder.renderer else None,
        "vocabulary": encoder.vocabulary.description(),
        "lengths": asdict(chunks.lengths),
    }
    key = hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()
    return storage / FOLDER / f"{key[:32]}.arrow"


def _qualified_name(definition: Callable[..., object]) -> str:
    return f"{definition.__module__}.{definition.__qualname__}"


def read_summary(file: Location) -> dict[str, Any] | None:
    """Returns the stored summary, or None if the file is missing or damaged."""
    try:
        reader = open_sealed(file)
    except FileNotFoundError:
        return None
    if reader is None:
        return None
    last_batch = reader.get_batch_with_custom_metadata(reader.num_record_batches - 1)
    return json.loads(last_batch.custom_metadata[b"summary"])


def write_summary(writer: pa.RecordBatchFileWriter, summary: dict[str, Any]) -> None:
    """Attaches the summary to a final, empty batch. File-level metadata would have to be known at the start."""
    writer.write_batch(record_batch([], []), custom_metadata={"summary": json.dumps(summary)})


@contextmanager
def writing(file: Location) -> Iterator[pa.RecordBatchFileWriter]:
    """Yields a writer of record batches. If the block raises, there is no file."""
    path = Path(file) if file.is_local else node_cache() / f"{uuid.uuid4().hex}.arrow"
    for partial in path.parent.glob(".*.partial"):  # left by processes that were killed
        with suppress(OSError):
            if partial.stat().st_mtime < time.time() - _ABANDONED_SECONDS:
                partial.unlink()
    with replacing(path) as partial:
        with pa.ipc.new_file(str(partial), SCHEMA) as writer:
            yield writer
        append_checksum(partial)
        if not file.is_local:
            file.upload(partial)
    if not file.is_local:  # this node need not download what it has just made
        copy = file.copy_path()
        copy.parent.mkdir(exist_ok=True)
        path.replace(copy)
