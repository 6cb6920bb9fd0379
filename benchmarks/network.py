"""The inside of a network namespace that has only loopback."""

import fcntl
import socket
import struct

SIOCGIFFLAGS, SIOCSIFFLAGS, IFF_UP = 0x8913, 0x8914, 0x1


def _flags(request: int, interface: str, flags: int = 0) -> int:
    with socket.socket() as handle:
        reply = fcntl.ioctl(handle, request, struct.pack("16sH22x", interface.encode(), flags))
    return struct.unpack("16sH22x", reply)[1]


def bring_loopback_up() -> None:
    """A new namespace starts with its loopback down."""
    flags = _flags(SIOCGIFFLAGS, "lo")
    if not flags & IFF_UP:
        _flags(SIOCSIFFLAGS, "lo", flags | IFF_UP)


def require_loopback_only() -> None:
    """Guards the peers that listen on every interface, with no authentication."""
    up = [name for _, name in socket.if_nameindex() if _flags(SIOCGIFFLAGS, name) & IFF_UP]
    if up != ["lo"]:
        raise RuntimeError(
            f"This baseline needs a loopback-only network, not {up}: use `python -m benchmarks`."
        )
