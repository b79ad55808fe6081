"""The network interface for gloo, which carries saves and small messages beside NCCL."""

import ipaddress
import os
import socket
from contextlib import suppress

import psutil

_VARIABLE = "GLOO_SOCKET_IFNAME"
_VIRTUAL = ("docker", "veth", "br-", "virbr")


def choose_gloo_interface(peer: str) -> None:
    """Makes gloo reachable from other nodes. `peer` is the name or address of any one node, perhaps this one.

    gloo listens on the address of the host's name, which on Debian and Ubuntu is 127.0.1.1, where no other node
    reaches it. In that case this picks the interface that leads to `peer`, or else the first real one, as NCCL does.
    """
    if _VARIABLE in os.environ or not is_loopback(_address_towards(socket.gethostname())):
        return
    stats = psutil.net_if_stats()
    by_address = {
        entry.address: name
        for name, addresses in psutil.net_if_addrs().items()
        for entry in addresses
        if entry.family == socket.AF_INET and not is_loopback(entry.address) and name in stats and stats[name].isup
    }
    real = [name for name in by_address.values() if not name.startswith(_VIRTUAL)]
    chosen = by_address.get(_address_towards(peer)) or next(iter(real), None)
    if chosen:
        os.environ[_VARIABLE] = chosen


def _address_towards(host: str) -> str:
    """Returns this node's own address on its route to `host`. Connecting a datagram socket sends nothing."""
    with suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as datagram:
        datagram.connect((host, 9))
        return datagram.getsockname()[0]
    return "127.0.0.1"  # which is also what gloo takes for a name that it can't resolve


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback
