"""Imports the user's modules in a process of their own, on a node that may lack their files."""

import sys
from importlib.abc import MetaPathFinder, SourceLoader
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_file_location
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from raytrain_app.rewards.processes import Failed

ModuleSources = dict[str, tuple[str, bytes]]  # the file and the code of each module, by its name


def make_importable(folder: str, sources: ModuleSources) -> None:
    sys.path.insert(0, folder)
    sys.meta_path.insert(0, _SentModules(sources))


def imported_object(name: str) -> Any:
    """Returns what `module:name` names."""
    module = name.partition(":")[0]
    try:
        return resolve_name(name)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise
        raise Failed(f"was not found; put the module {module} in the working folder, or install it") from None


def users_sources(modules: set[str]) -> ModuleSources:
    """Returns the modules that are not installed, and that the workers may therefore lack."""
    installed = (sys.prefix, sys.base_prefix, str(Path(__file__).parents[1]))
    files = {name: getattr(sys.modules[name], "__dict__", {}).get("__file__") or "" for name in modules}
    return {
        name: (file, Path(file).read_bytes())
        for name, file in files.items()
        if file.endswith(".py") and "site-packages" not in file and not file.startswith(installed)
        if Path(file).is_file()
    }


class _SentModules(MetaPathFinder, SourceLoader):  # type: ignore[misc]
    """Imports the user's modules as they were when the command began, whether or not this node has their files."""

    def __init__(self, sources: ModuleSources) -> None:
        self._sources = sources

    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if fullname in self._sources:
            return spec_from_file_location(fullname, self.get_filename(fullname), loader=self)
        files = [file for name, (file, _) in self._sources.items() if name.startswith(f"{fullname}.")]
        if files and not Path(files[0]).exists():  # a package with no __init__.py
            return ModuleSpec(fullname, None, is_package=True)
        return None

    def get_filename(self, fullname: str) -> str:
        return self._sources[fullname][0]

    def get_data(self, path: str) -> bytes:
        return dict(self._sources.values())[path]
