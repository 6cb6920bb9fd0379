"""Keeps every host but the cluster's own from a TensorFlow server.

That server binds every interface, whatever its address, and runs operations for whoever connects. So its port is
first taken by a socket that drops every packet, and the server joins that socket's SO_REUSEPORT group. A BPF program
of the group hands each new connection to one or the other by its source, so the server is not open for an instant.
"""

import contextlib
import ctypes
import ipaddress
import os
import socket
import struct
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import psutil

from tensorkiln.cluster.net.addresses import ALLOWED_HOSTS, Network, allowed_hosts, network_in
from tensorkiln.errors import ClusterError

_REUSE_PORT = "TF_GRPC_REUSE_PORT"
_LOOPBACK = ("127.0.0.0/8", "::1")
_LOOKUP_SECONDS, _RETRY_SECONDS = 10.0, 1.0
# From Linux's asm-generic/socket.h and linux/filter.h.
_SO_ATTACH_FILTER, _SO_ATTACH_REUSEPORT_CBPF = 26, 51
_LOAD_BYTE, _LOAD_WORD, _LOAD_SLOT, _STORE_SLOT = 0x30, 0x20, 0x60, 0x02
_AND, _JUMP, _JUMP_IF_EQUAL, _RETURN = 0x54, 0x05, 0x15, 0x06
_IP_HEADER = 2**32 - 0x100000
_SOURCE_OFFSET = {4: 12, 6: 8}
_DROP, _ADMIT = 0, 1
"""The sockets of a group count in the order in which they began to listen."""
_Instruction = tuple[int, int, int, int]
"""The operation, how many to skip if its test holds and if not, and the operand."""


@contextlib.contextmanager
def admitting(hosts: Iterable[str], port: int) -> Iterator[int]:
    """The server that the block starts answers only `hosts`, loopback and TENSORKILN_ALLOWED_HOSTS.

    It must take the port that this yields, which is `port` unless that is 0.
    """
    allowed = allowed_hosts(os.environ)
    if "*" in allowed:
        yield port
        return
    admitted = _Admitted([*_LOOPBACK, *hosts, *allowed])
    gate = _gate(port, admitted.look_up())
    port, before = gate.getsockname()[1], os.environ.get(_REUSE_PORT)
    os.environ[_REUSE_PORT] = "true"
    try:
        yield port
    finally:
        del os.environ[_REUSE_PORT]
        os.environ.update({} if before is None else {_REUSE_PORT: before})
        if families := _other_listeners(gate, port):
            # TensorFlow never closes a server, so the gate must outlast even the interpreter's shutdown.
            os.dup(gate.fileno())
        if families and admitted.names:
            threading.Thread(target=admitted.follow, args=(gate,), daemon=True).start()
        else:
            gate.close()
    if families - {gate.family}:
        raise _cannot_guard(port, "the server listens on another kind of socket than expected")


class _Admitted:
    def __init__(self, hosts: Sequence[str]) -> None:
        parsed = {host: network_in(ALLOWED_HOSTS, host.partition("%")[0]) for host in hosts}
        self._fixed = [network for network in parsed.values() if network]
        self.names: dict[str, list[Network]] = {host: [] for host in parsed if not parsed[host]}

    def look_up(self) -> list[Network]:
        """A name that does not resolve keeps its last addresses."""
        with ThreadPoolExecutor(16) as pool:
            found = list(pool.map(_resolved, self.names))
        self.names = {name: new or old for (name, old), new in zip(self.names.items(), found, strict=True)}
        return [*self._fixed, *(each for addresses in self.names.values() for each in addresses)]

    def follow(self, gate: socket.socket) -> None:
        """A pod's name may be published late, and has a new address after a restart."""
        with contextlib.suppress(RuntimeError):  # no thread starts while the interpreter shuts down
            while True:
                time.sleep(_LOOKUP_SECONDS if all(self.names.values()) else _RETRY_SECONDS)
                _attach(gate, _SO_ATTACH_REUSEPORT_CBPF, _program(self.look_up()))


def _resolved(name: str) -> list[Network]:
    try:
        found = socket.getaddrinfo(name, 0, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return []
    return [ipaddress.ip_network(str(each[4][0]).partition("%")[0]) for each in found]


def _gate(port: int, admitted: Sequence[Network]) -> socket.socket:
    if sys.platform != "linux":
        raise _cannot_guard(port, "that needs Linux")
    with contextlib.ExitStack() as on_failure:
        gate = on_failure.enter_context(_wildcard_socket())
        try:
            gate.bind(("", port))  # before SO_REUSEPORT, or it would share a port that another job has
        except OSError as error:
            raise ClusterError(
                f"A TensorFlow server cannot listen on port {port} of {socket.gethostname()} ({error}). Give each "
                "node a free port, and start no other server there."
            ) from None
        try:
            gate.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
            _attach(gate, _SO_ATTACH_FILTER, [(_RETURN, 0, 0, 0)])
            gate.listen()
            _attach(gate, _SO_ATTACH_REUSEPORT_CBPF, _program(admitted))
        except OSError as error:
            raise _cannot_guard(
                port, f"the kernel refuses a filter of {len(admitted)} addresses: {error}"
            ) from None
        on_failure.pop_all()
    return gate


def _wildcard_socket() -> socket.socket:
    """Like gRPC's, since only alike sockets form a group: for IPv6 and IPv4 if this host has ::1."""
    try:
        with socket.socket(socket.AF_INET6) as trial:
            trial.bind(("::1", 0))
        made = socket.socket(socket.AF_INET6)
        made.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
    except OSError:
        made = socket.socket()
    made.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    return made


def _other_listeners(gate: socket.socket, port: int) -> set[socket.AddressFamily]:
    return {
        each.family
        for each in psutil.Process().net_connections("tcp")
        if each.status == psutil.CONN_LISTEN and each.laddr.port == port and each.fd != gate.fileno()
    }


def _cannot_guard(port: int, cause: str) -> ClusterError:
    return ClusterError(
        f"Other hosts cannot be kept from TensorFlow's server on port {port}: {cause}. If a firewall does that, "
        f"set {ALLOWED_HOSTS}='*'. For very many hosts, set it to their network, such as 10.1.0.0/16."
    )


def _program(admitted: Sequence[Network]) -> list[_Instruction]:
    four, six = (_check_source(version, admitted) for version in (4, 6))
    is_four = [(_LOAD_BYTE, 0, 0, _IP_HEADER), (_AND, 0, 0, 0xF0), (_JUMP_IF_EQUAL, 1, 0, 0x40)]
    return [*is_four, (_JUMP, 0, 0, len(four)), *four, *six]


def _check_source(version: int, admitted: Sequence[Network]) -> list[_Instruction]:
    program: list[_Instruction] = []
    for word in range(1 if version == 4 else 4):
        program += [
            (_LOAD_WORD, 0, 0, _IP_HEADER + _SOURCE_OFFSET[version] + 4 * word),
            (_STORE_SLOT, 0, 0, word),
        ]
    alike: list = [each for each in admitted if each.version == version]
    for network in ipaddress.collapse_addresses(alike):
        address, mask = (
            struct.iter_unpack("!I", each.packed) for each in (network.network_address, network.netmask)
        )
        check = [(_RETURN, 0, 0, _ADMIT)]
        for word, ((value,), (bits,)) in enumerate(zip(address, mask, strict=True)):
            masking = [] if bits == 2**32 - 1 else [(_AND, 0, 0, bits)]
            check = [(_LOAD_SLOT, 0, 0, word), *masking, (_JUMP_IF_EQUAL, 0, len(check), value), *check]
        program += check
    return [*program, (_RETURN, 0, 0, _DROP)]


def _attach(gate: socket.socket, option: int, program: Sequence[_Instruction]) -> None:
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in program))
    gate.setsockopt(
        socket.SOL_SOCKET, option, struct.pack("HP", min(len(program), 0xFFFF), ctypes.addressof(code))
    )
