"""The folder through which weights reach a server. Only the files that an update writes are ever deleted from it."""

import hashlib
import re
import secrets
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from raytrain_app.generation.server.completions import OURS

_SHARED = ".raytrain-weights"
_OWN_FILE = re.compile(r"(adapter_)?config\.json|(adapter_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")


class VersionsFolder:
    """The versions of one owner, such as a run. A later attempt knows by their names what a killed one has left."""

    def __init__(self, parent: Path, owner: str) -> None:
        self.path = parent / _SHARED
        self.prefix = f"{OURS}{hashlib.sha256(owner.encode()).hexdigest()[:12]}-"

    def new(self) -> Path:
        """Makes an empty folder, whose name is also the version's."""
        folder = self.path / f"{self.prefix}{secrets.token_hex(6)}"
        folder.mkdir(parents=True)
        return folder

    def delete(self, keep: Collection[str] = ()) -> None:
        """Deletes the owner's versions, other than those named in `keep`."""
        for folder in list(self.path.glob(f"{self.prefix}*")):
            if folder.name in keep or folder.is_symlink() or not folder.is_dir():
                continue
            for file in list(folder.iterdir()):
                if _OWN_FILE.fullmatch(file.name):
                    file.unlink()
            _delete_if_empty(folder)
        _delete_if_empty(self.path)


def _delete_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
