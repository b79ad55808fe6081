"""The token cache: one Arrow file for each data set, tokenizer and settings, written atomically."""

import hashlib
import inspect
import json
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import pyarrow as pa

from raytrain_app.data.cache.checksummed import open_sealed, seal
from raytrain_app.data.examples import SCHEMA, Role, record_batch
from raytrain_app.data.tokenize.chunks import ChunkEncoder
from raytrain_app.storage.location import Location, node_cache, replacing

FOLDER = ".raytrain-tokens"  # no run's name begins with a dot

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


def cache_file(storage: Location, content: Any, chunks: ChunkEncoder) -> Location:
    encoder = chunks.encoder
    settings = encoder.data.model_dump(exclude=_KEYS_LEFT_OUT)
    template = encoder.renderer and encoder.renderer.template.source
    parts: list[Any] = [content, settings, template, encoder.vocabulary.description(), asdict(chunks.lengths)]
    parts += [_code_fingerprint(), type(encoder).__name__]
    parts += [chunks.encode_row.__qualname__, Path(inspect.getfile(chunks.encode_row)).read_bytes()]
    key = hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()
    return storage / FOLDER / f"{key[:32]}.arrow"


@cache
def _code_fingerprint() -> list[str]:
    """Identifies the tokenising code, so that any change invalidates the cache without a version number to bump."""
    package = Path(__file__).parents[2]
    files = sorted([*(package / "data").rglob("*.py"), package / "storage/text.py"])
    ours = hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
    return [ours, *map(metadata.version, ("transformers", "tokenizers", "jinja2"))]


def digest_tokens(batch: pa.RecordBatch, digest: Any) -> None:
    columns = [(batch[name].offsets.to_pylist(), batch[name].values.to_numpy()) for name in ("input_ids", "labels")]
    roles = batch["role"].to_pylist() if "role" in batch.schema.names else [Role.PLAIN] * batch.num_rows
    for image in batch["images"].values if "images" in batch.schema.names else ():
        digest.update(image.as_buffer())
    for index, role in enumerate(roles):
        if role != Role.PLAIN:
            digest.update(bytes([role]))
        for offsets, values in columns:
            tokens = values[offsets[index] : offsets[index + 1]]
            digest.update(len(tokens).to_bytes(8, "little") + tokens.tobytes())


def fingerprint(examples: int, digest: Any) -> str:
    """Returns what a run records of its tokens. Stored runs are compared by it, so its form must not change."""
    return f"{examples} examples, tokens {digest.hexdigest()[:16]}"


def read_summary(file: Location) -> dict[str, Any] | None:
    """Returns the stored summary, or None if the file is missing or damaged."""
    with suppress(FileNotFoundError):
        if (reader := open_sealed(file)) is not None:
            return json.loads(reader.get_batch_with_custom_metadata(reader.num_record_batches - 1)[1][b"summary"])
    return None


def write_summary(writer: Any, summary: dict[str, Any]) -> None:
    """Attaches the summary to a final, empty batch. File-level metadata would have to be known at the start."""
    writer.write_batch(record_batch([], []), custom_metadata={"summary": json.dumps(summary)})


@contextmanager
def writing(file: Location) -> Iterator[Any]:
    """Yields a writer of record batches. If the block raises, there is no file."""
    path = Path(file) if file.is_local else node_cache() / f"{uuid.uuid4().hex}.arrow"
    for partial in path.parent.glob(".*.partial"):  # left by processes that were killed
        with suppress(OSError):
            if partial.stat().st_mtime < time.time() - _ABANDONED_SECONDS:
                partial.unlink()
    with replacing(path) as partial:
        with pa.ipc.new_file(str(partial), SCHEMA) as writer:
            yield writer
        seal(partial)
        if not file.is_local:
            file.upload(partial)
    if not file.is_local:  # this node need not download what it has just made
        copy = file.copy_path()
        copy.parent.mkdir(exist_ok=True)
        path.replace(copy)
