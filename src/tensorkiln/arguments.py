"""Checks of the arguments that users pass."""

import numbers
from typing import Any

from tensorkiln.errors import ArgumentError


def require(condition: object, name: str, value: Any, expected: str) -> None:
    if not condition:
        raise ArgumentError(f"`{name}` must be {expected}, but it is {repr(value)[:200]}.")


def require_count(name: str, value: Any, least: int = 1, optional: bool = False) -> None:
    is_count = isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) >= least
    require(is_count or (optional and value is None), name, value, f"a whole number of at least {least}")


def require_flag(name: str, value: Any) -> None:
    require(isinstance(value, bool), name, value, "True or False")
