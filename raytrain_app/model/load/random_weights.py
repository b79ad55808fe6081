"""`model.weights: random`. Each node initialises the model once, and from then on reads it like any checkpoint."""

import hashlib
import json
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from filelock import FileLock

from raytrain_app.model.load.building import random_model
from raytrain_app.model.load.files import MODEL, Files
from raytrain_app.model.load.starting_files import RANDOM_WEIGHTS
from raytrain_app.storage.location import node_cache

if TYPE_CHECKING:
    from raytrain_app.model.load.source import ModelSource


@dataclass(frozen=True)
class RandomFiles(Files):
    # The model without weights, as the job has changed it.
    source: "ModelSource | None" = field(default=None, hash=False)

    def fetch(self, names: Sequence[str]) -> Path:
        assert self.source
        return self.source.files.fetch(names)

    def weight_paths(self) -> list[Path]:
        assert self.source
        parts = [self.source.settings, self.source.seed, self.source.processor is None]
        parts += map(metadata.version, ("torch", "transformers"))
        name = hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]
        path = node_cache() / "random" / name / MODEL.weights
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_name(".lock")):
            if not path.exists():
                with torch.random.fork_rng(devices=[]), tempfile.TemporaryDirectory(dir=path.parent) as scratch:
                    torch.manual_seed(self.source.seed)
                    model = random_model(self.source.config(), self.source.trust_remote_code)
                    model.should_save_on_this_rank = lambda *_: True  # or only rank 0 would write, on its own node
                    model.save_pretrained(scratch, max_shard_size=1 << 60)
                    Path(scratch, path.name).replace(path)
        return [path]


def with_random_weights(source: "ModelSource", seed: int) -> "ModelSource":
    files = source.files
    fingerprint = RANDOM_WEIGHTS + files.fingerprint
    plain = replace(source, seed=seed, has_new_classes=False)
    random_files = RandomFiles(files.location, files.small, (), fingerprint, files.revision, source=plain)
    return replace(plain, files=random_files)
