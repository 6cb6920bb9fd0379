"""Where our sockets listen, and whom they admit."""

import contextlib
import os
import socket

import psutil
import pytest

import tensorkiln as tk
from tensorkiln.cluster.net.addresses import (
    allowed_ports,
    driver_host,
    network_settings,
    node_host,
    own_address,
)
from tensorkiln.cluster.net.wire import listening_socket
from tensorkiln.errors import ArgumentError, ClusterError

CARDS = {"lo": ["127.0.0.1"], "eth0": ["10.0.0.5"], "eth1": ["10.1.2.3", "fd00::3"], "down": []}


@pytest.fixture
def ports(monkeypatch):
    """Eight free ports, below those that the kernel hands out, as TENSORKILN_PORTS."""
    for first in range(10_000 + os.getpid() % 1000 * 8, 20_000, 8):
        with contextlib.suppress(OSError), contextlib.ExitStack() as held:
            for port in range(first, first + 8):
                held.enter_context(socket.socket()).bind(("127.0.0.1", port))
            monkeypatch.setenv("TENSORKILN_PORTS", f"{first}-{first + 7}")
            return range(first, first + 8)
    raise AssertionError("no ports are free")


def test_a_range_is_used_to_its_last_port_and_then_refused(ports):
    with contextlib.ExitStack() as held:
        taken = [held.enter_context(listening_socket("127.0.0.1")).getsockname()[1] for _ in ports]
        assert sorted(taken) == list(ports)
        with pytest.raises(ClusterError, match=f"No port of TENSORKILN_PORTS={ports[0]}-{ports[-1]} .*Widen"):
            tk.run(lambda ctx: None)


def test_a_port_that_is_taken_on_another_interface_comes_last(ports):
    with contextlib.ExitStack() as held:
        for port in ports[1:]:
            held.enter_context(socket.create_server(("127.0.0.2", port)))
        with listening_socket("127.0.0.1") as chosen:
            assert chosen.getsockname()[1] == ports[0]


def test_a_local_run_stays_on_loopback_within_the_range_and_admits_no_stranger(ports, monkeypatch, tmp_path):
    """Each listener of ours is tried with a wrong secret as it opens, and the run must not notice."""
    watch = f"""
import os
from tensorkiln.cluster.net import wire
from tensorkiln.errors import PeerLostError

def opened(self, *arguments, real=wire.Listener.__init__):
    real(self, *arguments)
    host, port = self._socket.getsockname()
    try:
        wire.dial((host, port), b"wrong" * 8)
        verdict = "admitted"
    except PeerLostError as error:
        verdict = "refused" if "secret" in str(error) else str(error)
    with open({str(tmp_path / "listeners")!r}, "a") as log:
        log.write(f"{{host}} {{port}} {{verdict}} {{arguments[1].hex()}}\\n")
"""
    (tmp_path / "sitecustomize.py").write_text(f"{watch}\nwire.Listener.__init__ = opened")
    exec(watch, names := {})
    monkeypatch.setattr(names["wire"].Listener, "__init__", names["opened"])
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("TENSORKILN_NODE_HOST", "10.0.0.0/8")

    def look(ctx):
        ends = [each.laddr.ip for each in psutil.Process().net_connections()]
        return ends, ctx.cluster_spec["worker"][ctx.rank].split(":"), ctx.all_reduce(1)

    for ends, (host, port), total in tk.run(look, workers=2):
        assert set(ends) == {host} == {"127.0.0.1"} and int(port) in ports and total == 2
    tk.run(lambda ctx: None)
    listeners = [line.split() for line in (tmp_path / "listeners").read_text().splitlines()]
    assert {(host, int(port) in ports, verdict) for host, port, verdict, _ in listeners} == {
        ("127.0.0.1", True, "refused")
    }
    first_run, second_run = ({secret for *_, secret in each} for each in (listeners[:3], listeners[3:]))
    assert len(first_run) == len(second_run) == 1 and first_run != second_run


@pytest.mark.parametrize(("text", "expected"), [("", None), ("80", range(80, 81)), (" 5 - 7", range(5, 8))])
def test_a_range_includes_both_ends(text, expected):
    assert allowed_ports({"TENSORKILN_PORTS": text}) == expected


@pytest.mark.parametrize(
    ("variable", "text"),
    [("TENSORKILN_PORTS", text) for text in ("0-9", "9-8", "1-65536", "1,2", "-5", "any")]
    + [("TENSORKILN_NODE_HOST", "eth0,10.0.0/33")],
)
def test_a_malformed_setting_is_named(monkeypatch, variable, text):
    monkeypatch.setenv(variable, text)
    with pytest.raises(ArgumentError, match=variable):
        network_settings()


@pytest.mark.parametrize(
    ("text", "address"),
    [
        ("eth1", "10.1.2.3"),
        ("10.1.9.9/16", "10.1.2.3"),
        ("10.0.0.5", "10.0.0.5"),
        ("fd00::/8", "fd00::3"),
        ("down, ib0, eth1, eth0", "10.1.2.3"),
    ],
)
def test_an_address_is_chosen_by_interface_or_network(text, address):
    assert own_address("VARIABLE", text, CARDS) == address


def test_a_choice_that_fits_nothing_lists_what_there_is(monkeypatch):
    monkeypatch.setenv("TENSORKILN_NODE_HOST", "no-such-card")
    with pytest.raises(ClusterError, match=r"TENSORKILN_NODE_HOST is 'no-such-card'.*127\.0\.0\.1"):
        node_host("10.0.0.5")


def test_the_drivers_host_may_still_be_a_name():
    assert [driver_host(text) for text in ("localhost", "127.0.0.0/8")] == ["localhost", "127.0.0.1"]
