"""Declares the classes whose instances may cross the network. `cluster.net.codec` encodes them."""

from dataclasses import dataclass, field
from typing import Generic, TypeVar, dataclass_transform

T = TypeVar("T")
Reply = TypeVar("Reply")
SENDABLE: dict[str, type] = {}
"""By name. A receiver can build no other class."""


def sendable(kind: type[T]) -> type[T]:
    """Lets a class's instances travel, as their attributes. No code of the class runs when one arrives."""
    name = f"{kind.__module__}.{kind.__qualname__}"
    SENDABLE[name] = kind
    return kind


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def message(kind: type[T]) -> type[T]:
    """Makes a frozen dataclass that may travel."""
    return sendable(dataclass(frozen=True)(kind))


class Request(Generic[Reply]):
    """A message from a node to its job's service, which answers with a `Reply`."""
