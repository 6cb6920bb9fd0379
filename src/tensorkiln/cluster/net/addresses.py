"""The addresses and ports on which a job may listen, for firewalled and multi-homed clusters."""

import contextlib
import ipaddress
import os
import re
import socket
from collections.abc import Mapping, Sequence

import psutil

from tensorkiln.errors import ArgumentError, ClusterError

PORTS = "TENSORKILN_PORTS"
NODE_HOST = "TENSORKILN_NODE_HOST"
DRIVER_HOST = "TENSORKILN_DRIVER_HOST"
ALLOWED_HOSTS = "TENSORKILN_ALLOWED_HOSTS"
Network = ipaddress.IPv4Network | ipaddress.IPv6Network


def network_settings() -> dict[str, str]:
    """Those of this process's variables that a job carries to its nodes, checked."""
    settings = {name: os.environ[name] for name in (PORTS, NODE_HOST, ALLOWED_HOSTS) if os.environ.get(name)}
    allowed_ports(settings)
    allowed_hosts(settings)
    for choice in _choices(settings.get(NODE_HOST, "")):
        network_in(NODE_HOST, choice)
    return settings


def allowed_ports(settings: Mapping[str, str]) -> range | None:
    """None allows any."""
    text = settings.get(PORTS)
    if not text:
        return None
    match = re.fullmatch(r"\s*(\d{1,5})\s*(?:-\s*(\d{1,5})\s*)?", text)
    first, last = (int(match[1]), int(match[2] or match[1])) if match else (0, 0)
    if not 1 <= first <= last <= 65535:
        raise ArgumentError(
            f"{PORTS} is {text!r}. Set it to a range of ports from 1 to 65535, such as 20000-20099."
        )
    return range(first, last + 1)


def allowed_hosts(settings: Mapping[str, str]) -> list[str]:
    """The names, addresses and networks that a TensorFlow server answers besides its cluster's, or "*"."""
    hosts = [choice for choice in _choices(settings.get(ALLOWED_HOSTS, "")) if choice]
    for host in hosts:
        if not (network_in(ALLOWED_HOSTS, host) or re.fullmatch(r"\*|[\w.-]+", host)):
            raise ArgumentError(
                f"{ALLOWED_HOSTS} holds {host!r}. Give names, addresses or networks with commas between and no "
                "ports, as in host1,10.1.0.0/16."
            )
    return hosts


def node_host(towards_supervisor: str) -> str:
    """Where a node listens, given its end of the connection to the supervisor. A local job stays on loopback."""
    text = os.environ.get(NODE_HOST)
    if not text or ipaddress.ip_address(towards_supervisor).is_loopback:
        return towards_supervisor
    return own_address(NODE_HOST, text, interfaces())


def driver_host(text: str) -> str:
    """An interface or a network gives its address. A name or an address is kept, for the executors to dial."""
    present = interfaces()
    is_indirect = text in present or "/" in text or "," in text
    return own_address(DRIVER_HOST, text, present) if is_indirect else text


def interfaces() -> dict[str, list[str]]:
    """This machine's addresses, IPv4 first. Those with a scope are left out: no other host could dial them."""
    return {
        name: [
            entry.address
            for family in (socket.AF_INET, socket.AF_INET6)
            for entry in entries
            if entry.family == family and "%" not in entry.address
        ]
        for name, entries in psutil.net_if_addrs().items()
    }


def own_address(variable: str, text: str, present: Mapping[str, Sequence[str]]) -> str:
    """The address for the first of the interfaces, networks or addresses in `text` that this machine has."""
    for choice in _choices(text):
        network = network_in(variable, choice)
        for name, addresses in present.items():
            for address in addresses:
                if name == choice or (network and ipaddress.ip_address(address) in network):
                    return address
    has = ", ".join(f"{name} ({' '.join(addresses)})" for name, addresses in present.items() if addresses)
    raise ClusterError(
        f"{variable} is {text!r}, but {socket.gethostname()} has only {has}. Name an interface or a network "
        "that it has, or several with commas between."
    )


def is_loopback(host: str) -> bool:
    """Whether it is this machine on every host. Another name may resolve to loopback on one host only."""
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def endpoint(host: str, port: int) -> str:
    """As TF_CONFIG spells it."""
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def address_of(text: str) -> tuple[str, int]:
    """The reverse of `endpoint`."""
    host, _, port = text.rpartition(":")
    return host.strip("[]"), int(port)


def _choices(text: str) -> list[str]:
    return [choice.strip() for choice in text.split(",")]


def network_in(variable: str, choice: str) -> Network | None:
    """None for a name."""
    with contextlib.suppress(ValueError):
        return ipaddress.ip_network(choice, strict=False)
    if "/" in choice:
        raise ArgumentError(f"{variable} holds {choice!r}, which is no network. Write one as 10.1.0.0/16.")
    return None
