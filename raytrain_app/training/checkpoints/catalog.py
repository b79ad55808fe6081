"""The checkpoints of a run. A checkpoint is complete once its manifest, written last, matches its files."""

import json
import re
import zlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import pyarrow as pa
from pydantic import TypeAdapter

from raytrain_app.errors import JobError
from raytrain_app.run import attempts, ownership
from raytrain_app.run.leases import holder_of
from raytrain_app.storage.location import Location

FORMAT = 1
MANIFEST = "checkpoint.json"
METRICS = "metrics.jsonl"  # the run's metrics up to the checkpoint's step
UNFINISHED = "it was never completed"

Files = dict[str, tuple[int, int]]  # each file's size and CRC-32


@dataclass(frozen=True)
class CheckpointManifest:
    run: str  # Record.id
    step: int
    workers: int
    versions: dict[str, str]
    base: dict[str, str | None]  # the location, revision and fingerprint of the weights that the run started from
    stop_ids: list[int]
    initial: dict[str, Any]  # the evaluation before training
    loss_scale: dict[str, Any] | None
    files: Files
    evaluation: dict[str, Any] | None = None  # the step's scores, if they were measured after its files were written
    batches: dict[str, Any] = field(default_factory=dict)  # the state of the batch source, written only if it has any


_MANIFEST = TypeAdapter(CheckpointManifest)


@dataclass(frozen=True)
class Checkpoint:
    location: Location
    step: int
    attempt: str
    manifest: CheckpointManifest | None = None
    damage: str | None = None

    def commit(self, manifest: CheckpointManifest) -> None:
        sizes = {name: info.size for name, info in self.location.listing().items()}
        damage = _size_damage(manifest.files, sizes)
        if damage:
            raise OSError(f"after writing, {damage}")
        content = {"format": FORMAT, **asdict(manifest)}
        if not manifest.batches:
            del content["batches"]
        (self.location / MANIFEST).write_bytes(json.dumps(content, indent=1).encode())

    def checksum_damage(self, part: slice = slice(None)) -> str | None:
        """Reads that slice of the checkpoint's files in full, and describes the first checksum mismatch, if any."""
        assert self.manifest
        for name in sorted(self.manifest.files)[part]:
            if (self.location / name).read_with(_checksum) != self.manifest.files[name][1]:
                return f"{name} does not match its checksum"
        return None

    def lines(self) -> list[dict[str, Any]]:
        lines = [json.loads(line) for line in (self.location / METRICS).read_bytes().splitlines()]
        if self.manifest and self.manifest.evaluation:
            lines[-1] |= self.manifest.evaluation
        return lines

    def delete(self) -> None:
        ownership.delete_checkpoint(self.location)


@dataclass(frozen=True)
class Catalog:
    folder: Location
    run: str

    def new(self, step: int, attempt: str) -> Checkpoint:
        """Names a new checkpoint. The name includes the attempt, so that no two attempts write to one folder."""
        return Checkpoint(self.folder / f"step-{step:06}-{attempt}", step, attempt)

    def newest_first(self) -> list[Checkpoint]:
        sizes: dict[str, dict[str, int]] = {}
        for path, info in self.folder.listing(recursive=True).items():
            name, _, file = path.partition("/")
            sizes.setdefault(name, {})[file] = info.size
        matches = filter(None, map(ownership.CHECKPOINT.fullmatch, sizes))
        found = [self._read(match, sizes[match[0]]) for match in matches]
        return sorted(found, key=lambda checkpoint: (checkpoint.step, attempts.age(checkpoint.attempt)), reverse=True)

    def prune(self, attempt: str, keep: int, best_first: Sequence[int], damaged: Collection[Location]) -> None:
        """Deletes all but the `keep` latest intact checkpoints and the best, sparing those of any newer attempt."""
        owned = [each for each in self.newest_first() if attempts.age(each.attempt) <= attempts.age(attempt)]
        intact = {each.step: each for each in reversed(owned) if not each.damage and each.location not in damaged}
        best = [step for step in best_first if step in intact][:1]
        kept = [intact[step] for step in sorted(intact)[-keep:] + best]
        for checkpoint in owned:
            may_be_in_progress = checkpoint.damage and checkpoint.step > max(intact, default=0)
            is_old = checkpoint not in kept and not may_be_in_progress
            if is_old and not holder_of(self.folder.parent.parent, checkpoint.location):  # such as `raytrain export`
                checkpoint.delete()

    def _read(self, match: re.Match[str], sizes: Mapping[str, int]) -> Checkpoint:
        found = Checkpoint(self.folder / match[0], int(match[1]), match[2])
        if MANIFEST not in sizes:
            return replace(found, damage=UNFINISHED)
        try:
            fields = json.loads((found.location / MANIFEST).read_bytes())
            if fields.pop("format") > FORMAT:
                raise JobError(f"{found.location}: written by a newer raytrain; upgrade to open this run.")
            manifest = _MANIFEST.validate_python(fields)  # which ignores any field that a later release adds
            damage = _size_damage(manifest.files, sizes) if manifest.run == self.run else "it is another run's"
        except (ValueError, TypeError, KeyError, AttributeError, FileNotFoundError):
            return replace(found, damage=f"{MANIFEST} can't be read")
        return replace(found, manifest=manifest, damage=damage)


def _size_damage(files: Files, sizes: Mapping[str, int]) -> str | None:
    for name, (size, _) in files.items():
        if sizes.get(name) != size:
            return f"{name} has {sizes[name]:,} of {size:,} bytes" if name in sizes else f"{name} is missing"
    return None


def _checksum(file: pa.NativeFile) -> int:
    checksum = 0
    while block := file.read_buffer(16 << 20):
        checksum = zlib.crc32(block, checksum)
    return checksum
