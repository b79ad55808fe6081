"""Finds which transports NCCL chose, which it reports only in its log."""

import os
import re
import socket
from collections.abc import Iterable
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from raytrain_app.config.environment import environment
from raytrain_app.tools.check.results import Check

_FILE = "NCCL_DEBUG_FILE"
_OUR_LOG = "/tmp/raytrain-nccl-%h-%p.log"  # NCCL fills in the host and the process
# Such as "Channel 00/0 : 3[3] -> 4[0] [send] via NET/IB/2/GDRDMA". The number is that of a network card.
_CHANNEL = re.compile(r"NCCL INFO Channel .* via (P2P|SHM|NET/[^/\n]+)(\S*GDRDMA)?")
_NAMES = {"P2P": "NVLink or PCIe (P2P)", "SHM": "shared memory (SHM)", "NET/Socket": "TCP (NET/Socket)"}


def nccl_logging() -> AbstractContextManager[None]:
    """Makes the workers that are launched inside it log NCCL's choices. A log file that the user has named is kept."""
    return environment({"NCCL_DEBUG": "INFO", _FILE: os.environ.get(_FILE, _OUR_LOG)})


def transports_in(log: str) -> set[str]:
    """Returns the names of the transports that NCCL's log mentions."""
    names = set()
    for kind, direct in _CHANNEL.findall(log):
        suffix = " with GPUDirect RDMA" if direct else ""
        names.add(kind.strip() + suffix)
    return names


def transport_check(found: Iterable[str], workers: int) -> Check:
    """Returns a check that always passes: a slow transport gets advice, but still trains correctly."""
    names = sorted(found)
    detail = f"NCCL over {', '.join(_NAMES.get(name, name) for name in names)}"
    if not names:
        detail = "NCCL, whose log names no transport" if workers > 1 else "none, for one worker"
    advice = None
    if "NET/Socket" in names:
        advice = (
            "If the nodes have InfiniBand, RoCE or EFA, give the workers its devices and libraries. "
            "Otherwise set parallel.shard: node, which sends the least between nodes."
        )
    return Check("transport", True, detail, advice, {"transports": names})


def own_log() -> str:
    """Returns what NCCL has logged for this process, and deletes the file if it is ours."""
    pattern = os.environ.get(_FILE, "")
    log = Path(pattern.replace("%h", socket.gethostname().partition(".")[0]).replace("%p", str(os.getpid())))
    with suppress(OSError):
        text = log.read_text(errors="replace") if log.is_file() else ""
        if pattern == _OUR_LOG:
            log.unlink()
        return text
    return ""
