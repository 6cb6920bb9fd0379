"""One launch of the agents: their channels, and the events that come from them and their nodes."""

import contextlib
import queue
import socket
import threading
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tensorkiln.cluster.attempt import Attempt
from tensorkiln.cluster.job import TICK_SECONDS, Job, Service, SupervisorAddress
from tensorkiln.cluster.net.addresses import allowed_ports
from tensorkiln.cluster.net.wire import Channel, Listener
from tensorkiln.cluster.placement import HostResources, place
from tensorkiln.errors import PeerLostError


@dataclass(frozen=True)
class Event:
    kind: str
    index: int = -1
    details: tuple[Any, ...] = ()


TICK = Event("tick")


class Gang:
    def __init__(self, job: Job, service: Service, host: str, bind: str, secret: bytes) -> None:
        self.hosts: dict[int, HostResources] = {}
        self.last_lines: dict[int, deque[str]] = {index: deque(maxlen=15) for index in range(job.nodes)}
        self.attempt: Attempt | None = None
        self.unheard: set[int] = set()
        """The agents that have not beaten since `call_roll`."""
        self._job, self._service = job, service
        self._agents: dict[int, Channel] = {}
        self._silence: dict[int, float] = {}
        self._notes: dict[int, Any] = {}
        self._changed = threading.Condition()
        self._events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self._closed = threading.Event()
        self._listener = Listener(bind, secret, self._accept, allowed_ports(job.network))
        self.ticket = SupervisorAddress((host, self._listener.port), secret, job.timeouts)
        threading.Thread(target=self._tick, daemon=True).start()

    def events(self) -> Iterator[Event]:
        """What happens, with a tick at least twice a second."""
        while True:
            yield self._events.get()

    def start_nodes(self) -> Attempt:
        job = self._job
        self.stop_nodes()
        number = self.attempt.number + 1 if self.attempt else 0
        self.attempt = Attempt(number, job, self._service, self._notes, self._changed)
        placements = place([self.hosts[index] for index in range(job.nodes)], job.workers if job.gpus else 0)
        for index, placement in enumerate(placements):
            self._order(index, "start", number, placement, {**job.network, **job.environment})
        return self.attempt

    def stop_nodes(self) -> None:
        if self.attempt:
            self.attempt.end()

    def call_roll(self) -> None:
        self.unheard = set(self._agents)

    def close(self) -> None:
        """The agents end their nodes, and themselves, when their channels close."""
        self._listener.close()
        with self._changed:
            self._closed.set()
            for channel in self._agents.values():
                channel.close()
        self.stop_nodes()

    def _order(self, index: int, *message: Any) -> None:
        with contextlib.suppress(PeerLostError):  # its reader reports the loss
            self._agents[index].send(*message)

    def _tick(self) -> None:
        # Silence is counted in ticks, not by the clock, so that a suspended laptop blames nobody.
        while not self._closed.is_set():
            time.sleep(TICK_SECONDS)
            for index in list(self._agents):
                self._silence[index] = self._silence.get(index, 0) + TICK_SECONDS
                if self._silence[index] > self._job.timeouts.heartbeat:
                    self._events.put(
                        Event("lost", index, (f"sent no heartbeat for {self._silence[index]:.0f} s",))
                    )
                else:
                    self._order(index, "beat")
            self._events.put(TICK)

    def _accept(self, connection: socket.socket) -> None:
        channel = Channel(connection)
        with contextlib.closing(channel), contextlib.suppress(PeerLostError):
            role, index, detail = channel.receive()
            attempt = self.attempt
            if role == "agent":
                self._hear_agent(index, detail, channel)
            elif role == "node" and attempt and attempt.number == detail:
                attempt.serve(index, channel, lambda kind, *rest: self._events.put(Event(kind, index, rest)))

    def _hear_agent(self, index: int, resources: HostResources, channel: Channel) -> None:
        with self._changed:
            if index in self._agents or self._closed.is_set():
                return
            self._agents[index], self.hosts[index] = channel, resources
        self._events.put(Event("arrived", index))
        try:
            while True:
                kind, *details = channel.receive()
                self._silence[index] = 0
                if kind == "loaded":
                    with self._changed:
                        self._notes[index] = details[0]
                        self._changed.notify_all()
                elif kind == "failed":
                    self._events.put(Event("agent failed", index, tuple(details)))
                elif kind == "beat":
                    self.unheard.discard(index)
                else:
                    self._events.put(Event(kind, index, tuple(details)))
        except PeerLostError:
            self._events.put(Event("lost", index, ("closed its connection",)))
