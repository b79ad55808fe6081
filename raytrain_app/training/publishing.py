"""A folder that appears whole, and only for the attempt that may publish it."""

import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from raytrain_app.job.location import Location, node_cache


@contextmanager
def published(target: Location, refuse: Callable[[], None]) -> Iterator[Path]:
    """Yields a local folder to fill. `refuse` raises if `target` is no longer ours to replace."""
    beside = Path(target.parent) if target.is_local else node_cache()
    refuse()
    for leftover in beside.glob(f".{target.name}.*.partial") if target.is_local else ():
        shutil.rmtree(leftover, ignore_errors=True)
    partial, replaced = (beside / f".{target.name}.{uuid.uuid4().hex[:8]}.partial" for _ in range(2))
    partial.mkdir(parents=True)
    try:
        yield partial
        if target.is_local:
            refuse()
            if target.exists():
                Path(target).rename(replaced)
            partial.rename(target)
        else:
            _upload(partial, target, refuse)
    finally:
        for folder in (partial, replaced):
            shutil.rmtree(folder, ignore_errors=True)


def _upload(folder: Path, target: Location, refuse: Callable[[], None]) -> None:
    """Objects can't be renamed, so the config goes last: nothing loads the folder without it."""
    names = [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
    refuse()
    for name, info in target.listing(recursive=True).items():
        if info.is_file and name not in names:
            (target / name).delete()
    for name in sorted(names, key=lambda name: name in ("config.json", "adapter_config.json")):
        refuse()
        (target / name).upload(folder / name)
