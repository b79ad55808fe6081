"""Which of a folder's files make up a model, and a fingerprint of them."""

import hashlib
import json
import shutil
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatch
from functools import lru_cache
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyarrow.fs import FileInfo

from raytrain_app.errors import JobError, first_line
from raytrain_app.storage.location import Location, node_cache

TOKENIZER_FILES = ("tokenizer*", "vocab*", "merges.txt", "*.model", "*.tiktoken", "*.spm", "target_vocab.json")
TEMPLATES_FOLDER = "additional_chat_templates"  # the only subfolder that belongs to a model
LABELS = "labels.json"  # holds `id2label` for an adapter, which has no config.json
COMPANION_FILES = (
    *TOKENIZER_FILES,
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.*",
    f"{TEMPLATES_FOLDER}/*.jinja",
    "generation_config.json",
    "*processor_config.json",
    "*.py",
)
_SAMPLES = 256
_SAMPLE_BYTES = 256 << 10
MAX_JSON_BYTES = 256 << 20  # each is parsed whole; a tokenizer with 262,144 tokens has 33 MB
_OF_FILES = "files "

Stamps = tuple[tuple[str, int, int], ...]  # each file's name, size and time of last change


@dataclass(frozen=True)
class FileKind:
    """Names the files that hold a model or an adapter."""

    config: str
    weights: str
    needs_weights: bool = True  # if not, none are listed, read or fingerprinted

    @property
    def index(self) -> str:
        return f"{self.weights}.index.json"

    @property
    def small_files(self) -> tuple[str, ...]:
        return (self.config, self.index, LABELS, *COMPANION_FILES)


MODEL = FileKind("config.json", "model.safetensors")
MODEL_CONFIG = FileKind(MODEL.config, MODEL.weights, needs_weights=False)
ADAPTER = FileKind("adapter_config.json", "adapter_model.safetensors")


@dataclass(frozen=True)
class Files:
    """Files in a folder that every node can read. Subclasses download their files first."""

    location: str
    small: tuple[str, ...]  # config, tokenizer and the like
    weights: tuple[str, ...]
    fingerprint: str
    revision: str | None = None
    stamps: Stamps = ()  # of the fingerprinted files, when they were fingerprinted

    def fetch(self, names: Sequence[str]) -> Path:
        """Returns a folder on this node that holds at least `names`."""
        return Path(self.location)

    def folder(self) -> Path:
        return self.fetch(self.small)

    def read_json(self, name: str) -> dict[str, Any]:
        path = self.folder() / name
        return parse_json(path.read_bytes(), path)

    def weight_paths(self) -> list[Path]:
        """Returns the weights on this node. Raises `JobError` if they have changed since they were fingerprinted."""
        names = [name for name, _, _ in self.stamps]
        folder = self.fetch(names or self.weights)
        with _reading("model.path", self.location):
            stamps = _stamps(folder, names)
            is_sampled = "://" in self.location
            is_unchanged = stamps == self.stamps or self.fingerprint == _fingerprint_of_copy(folder, stamps, is_sampled)
        if not is_unchanged:
            raise JobError(
                f"{self.location}: this model has changed since the command started, or differs between the nodes; "
                "restore it, and run the same command again."
            )
        return [folder / name for name in self.weights]

    def delete_copy(self) -> None:
        """Deletes what `fetch` has downloaded to this node, unless another library keeps it."""

    def has_content(self, kind: FileKind, fingerprint: str) -> bool:
        """Tells whether these files are a copy of those with that fingerprint, wherever those were."""
        if not fingerprint.startswith(_OF_FILES):
            return False
        names = (kind.config, *self.weights)
        folder = self.fetch(names)
        stamps = _stamps(folder, names)
        return any(fingerprint == _fingerprint_of_copy(folder, stamps, is_sampled) for is_sampled in (True, False))


@dataclass(frozen=True)
class RemoteFiles(Files):
    """Files behind a URI, which are copied once to each node."""

    key: str = ""
    version: str = ""  # changes when any of the files is rewritten

    def fetch(self, names: Sequence[str]) -> Path:
        folder = node_cache() / self.version
        with _reading(self.key, self.location):
            for name in names:
                (Location.of(self.location) / name).download_once(folder / name)
        return folder

    def delete_copy(self) -> None:
        shutil.rmtree(node_cache() / self.version, ignore_errors=True)  # the node's other workers delete it too


def matching(names: Collection[str], patterns: Sequence[str]) -> tuple[str, ...]:
    return tuple(sorted(name for name in names if any(fnmatch(name, pattern) for pattern in patterns)))


def parse_json(content: bytes, place: object) -> dict[str, Any]:
    try:
        return dict(json.loads(content))
    except (ValueError, TypeError) as error:
        raise JobError(f"{place}: not a JSON object ({first_line(error)}); restore the file.") from None


def choose_files(
    key: str, location: str, kind: FileKind, names: Collection[str], read: Callable[[str], bytes]
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Returns the small files and the weight files among `names`."""
    if kind.config not in names:
        advice = "give a folder written by save_pretrained"
        if ADAPTER.config in names or "job.yaml" in names:
            advice = "for a run or an adapter, set model.init_from, with its base model as model.path"
        raise JobError(f"{key}: {location} has no {kind.config}; {advice}.")
    weights = listed_weights(kind, names, read)
    missing = [name for name in weights if name not in names]
    if missing:
        raise JobError(f"{key}: {location} has no {missing[0]}; save the weights there whole, as safetensors.")
    return matching(names, kind.small_files), weights


def listed_weights(kind: FileKind, names: Collection[str], read: Callable[[str], bytes]) -> tuple[str, ...]:
    if not kind.needs_weights:
        return ()
    if kind.weights in names or kind.index not in names:
        return (kind.weights,)
    index = parse_json(read(kind.index), kind.index)
    return tuple(sorted(set(index.get("weight_map", {}).values())))


def folder_files(key: str, location: str, kind: FileKind) -> Files:
    """Lists and fingerprints a model in a local folder or behind a URI."""
    folder = Location.of(location)
    is_uri = "://" in location
    with _reading(key, location):
        listing = files_in(folder)
        for name in matching(listing, kind.small_files):
            if name.endswith(".json") and listing[name].size > MAX_JSON_BYTES:
                raise JobError(
                    f"{key}: {name} in {location} is past the limit of {MAX_JSON_BYTES >> 20} MiB for a model's JSON "
                    "file; restore it, or move it out if it is not the model's."
                )
        small, weights = choose_files(key, location, kind, listing, lambda name: (folder / name).read_bytes())
        names = (kind.config, *weights)
        if not is_uri:
            stamps = _stamps(Path(folder), names)
            return Files(location, small, weights, _fingerprint(folder, names, is_sampled=False), stamps=stamps)
        fingerprint = _fingerprint(folder, names, is_sampled=True)
    versions = [(name, listing[name].size, listing[name].mtime_ns) for name in (*small, *weights)]
    version = hashlib.sha256(repr((location, fingerprint, versions)).encode()).hexdigest()[:32]
    stamps = tuple((name, listing[name].size, 0) for name in names)  # no copy has this time, so each is checked
    return RemoteFiles(location, small, weights, fingerprint, stamps=stamps, key=key, version=version)


def files_in(folder: Location) -> dict[str, FileInfo]:
    """Returns the `FileInfo` of each file that may belong to the folder's model, by its path inside the folder."""
    found = folder.listing()
    if TEMPLATES_FOLDER in found:
        templates = (folder / TEMPLATES_FOLDER).listing()
        found |= {f"{TEMPLATES_FOLDER}/{name}": info for name, info in templates.items()}
    return {name: info for name, info in found.items() if info.is_file}


def names_in(key: str, location: str) -> set[str]:
    with _reading(key, location):
        folder = Location.of(location)
        return set() if folder.info().is_file else set(folder.listing())


def _stamps(folder: Path, names: Sequence[str]) -> Stamps:
    found = {name: (folder / name).stat() for name in names}
    return tuple((name, status.st_size, status.st_mtime_ns) for name, status in found.items())


def _fingerprint(folder: Location, names: Sequence[str], is_sampled: bool) -> str:
    digest = _sampled_digest if is_sampled else lambda file: hashlib.file_digest(file, "sha256").digest()
    with ThreadPoolExecutor() as pool:
        digests = pool.map(lambda name: (folder / name).read_with(digest), names)
        return _OF_FILES + hashlib.sha256(b"".join(digests)).hexdigest()[:16]


@lru_cache
def _fingerprint_of_copy(folder: Path, stamps: Stamps, is_sampled: bool) -> str:
    """Fingerprints files on this node. They are read again only once their stamps have changed."""
    return _fingerprint(Location.of(folder), [name for name, _, _ in stamps], is_sampled)


def _sampled_digest(file: pa.NativeFile) -> bytes:
    """Hashes parts of a remote file, since hashing all of it would download the weights to the driver too."""
    digest = hashlib.sha256()
    size = file.size()
    for offset in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES)):
        digest.update(file.read_at(min(_SAMPLE_BYTES, size - offset), offset))
    return digest.digest()


@contextmanager
def _reading(key: str, location: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        suspects = "the URI and the credentials in the environment" if "://" in location else "its permissions"
        raise JobError(f"{key}: can't read {location} ({first_line(error)}); check {suspects}.") from None
