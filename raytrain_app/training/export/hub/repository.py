"""Decides which files of a repository on the Hub raytrain uploaded, since it deletes and replaces no others.

Each upload includes a manifest of its files' hashes. A file is raytrain's while the Hub's own hash of it is listed.
"""

import hashlib
import json
import re
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

if TYPE_CHECKING:
    from huggingface_hub import HfApi

MANIFEST = ".raytrain-upload.json"
CARDS = ("README.md", "adapter/README.md")

# A loader would read these together with an upload's files, or in their place.
_LOADED = re.compile(
    r"(adapter/)?((adapter_|generation_|tokenizer_|\w*processor_)?config\.json|raytrain\.json|labels\.json"
    r"|(adapter_)?model(-\d+-of-\d+)?\.safetensors|model\.safetensors\.index\.json"
    r"|tokenizer\.(json|model)|vocab\.(json|txt)|merges\.txt|added_tokens\.json|special_tokens_map\.json"
    r"|chat_template\.(jinja|json)|additional_chat_templates/[^/]+\.jinja)"
)
_CARD_LINE = b"Fine-tuned with raytrain."
_UNLISTED_TITLE = "Upload folder using huggingface_hub"

Hashes = Mapping[str, list[str]]  # by path in the repository, as `hashes_of` returns them


@dataclass(frozen=True)
class Repository:
    """A repository at one commit."""

    commit: str
    is_public: bool
    hashes: dict[str, str]  # the Hub's hash of each file
    own: frozenset[str]

    @classmethod
    def read(cls, api: "HfApi", name: str) -> "Repository":
        info = api.model_info(name)
        commit = cast(str, info.sha)
        files = _files_at(api, name, commit)
        hashes = {path: file.lfs.sha256 if file.lfs else file.blob_id for path, file in files.items()}
        if MANIFEST in files:
            own = _listed_files(_content(api, name, MANIFEST, commit), hashes)
        else:
            own = _unlisted_files(api, name, commit) if "README.md" in files else set()
        return cls(commit, info.private is False, hashes, frozenset(own))

    def foreign(self, new: Hashes) -> list[str]:
        """Returns the files that raytrain did not upload, other than those that equal their `new` version."""
        others = self.hashes.keys() - self.own
        return sorted(path for path in others if self.hashes[path] not in new.get(path, ()))

    def in_the_way(self, new: Hashes) -> list[str]:
        """Returns the foreign files that the `new` ones would replace, or be loaded with. A card is simply kept."""
        foreign = (path for path in self.foreign(new) if path not in CARDS)
        return [path for path in foreign if path in new or path == MANIFEST or _LOADED.fullmatch(path)]


def hashes_of(file: Path) -> list[str]:
    """Returns both hashes that the Hub may know a file by: SHA-256 for a large file, and git's for a small one."""
    digests = (hashlib.sha256(), hashlib.sha1(b"blob %d\0" % file.stat().st_size, usedforsecurity=False))
    with file.open("rb") as opened:
        while block := opened.read(1 << 20):
            for digest in digests:
                digest.update(block)
    return [digest.hexdigest() for digest in digests]


def manifest_of(hashes: Hashes) -> bytes:
    return json.dumps({"files": hashes}, indent=2, sort_keys=True).encode()


def _listed_files(manifest: bytes, hashes: Mapping[str, str]) -> set[str]:
    try:
        listed = json.loads(manifest)["files"]
        return {MANIFEST, *(path for path in hashes if hashes[path] in listed.get(path, ()))}
    except (AttributeError, KeyError, TypeError, ValueError):
        return set()


def _unlisted_files(api: "HfApi", name: str, head: str) -> set[str]:
    """Recognises an upload that has no manifest: a model's files, last changed by a commit that wrote our card."""
    paths_by_commit: dict[str, set[str]] = {}
    for path, file in _files_at(api, name, head, with_commits=True).items():
        is_uploaded = file.last_commit and file.last_commit.title == _UNLISTED_TITLE
        if is_uploaded and (path in CARDS or _LOADED.fullmatch(path)):
            paths_by_commit.setdefault(file.last_commit.oid, set()).add(path)
    own: set[str] = set()
    for commit, paths in paths_by_commit.items():
        files = _files_at(api, name, commit, with_commits=True)
        cards = [card for card in CARDS if card in files and files[card].last_commit.oid == commit]
        if any(_CARD_LINE in _content(api, name, card, commit) for card in cards):
            own |= paths
    return own


def _files_at(api: "HfApi", name: str, commit: str, with_commits: bool = False) -> dict[str, Any]:
    entries = api.list_repo_tree(name, revision=commit, recursive=True, expand=with_commits)
    return {entry.path: entry for entry in entries if hasattr(entry, "blob_id")}


def _content(api: "HfApi", name: str, path: str, commit: str) -> bytes:
    with tempfile.TemporaryDirectory() as scratch:
        return Path(api.hf_hub_download(name, path, revision=commit, cache_dir=scratch)).read_bytes()
