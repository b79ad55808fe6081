"""Importing bitsandbytes without side effects."""

import logging
import sys
from functools import cache
from importlib import import_module
from typing import Any


@cache
def bitsandbytes() -> Any:
    """Returns `bitsandbytes.functional`, and registers the library's operators with torch.

    On a CPU with AVX-512 bf16, a plain import downloads an inference kernel from the Hub and runs it. raytrain never
    calls that kernel, so the package that downloads it is hidden during the import.
    """
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)  # it would say to install that package
    modules: dict[str, Any] = sys.modules
    downloader = modules.get("kernels")
    modules["kernels"] = None
    try:
        return import_module("bitsandbytes.functional")
    finally:
        del modules["kernels"]
        if downloader:
            modules["kernels"] = downloader
