"""An estimator's code and arguments as text. Only names and literals are stored, so loading runs nothing."""

import ast
import functools
import importlib
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorkiln.credentials import without_credentials
from tensorkiln.errors import ArgumentError

NAME = re.compile(r"[\w.]+:[\w.]+")


@dataclass(frozen=True)
class NotSaved:
    """In a loaded estimator, stands for what could not be stored."""


def name_of(build: Any) -> str | None:
    """Its "module:function", if another process can import it by that."""
    if isinstance(build, str):
        return build
    name = f"{getattr(build, '__module__', '')}:{getattr(build, '__qualname__', '')}"
    if not NAME.fullmatch(name) or name.startswith(("__main__:", "__mp_main__:")):
        return None
    try:
        return name if imported(name) is build else None
    except ArgumentError:
        return None


def imported(name: str) -> Callable[..., Any]:
    module, _, attributes = name.partition(":")
    try:
        found: Any = importlib.import_module(module)
        return functools.reduce(getattr, attributes.split("."), found)
    except (ImportError, AttributeError) as error:
        raise ArgumentError(
            f"`build` is {name!r}, which cannot be imported ({error}). Put its module on the path, or call setBuild."
        ) from error


def to_literals(arguments: Mapping[str, Any]) -> dict[str, str | None]:
    """Not plain JSON, which would turn tuples into lists, and the keys of `class_weight` into strings."""
    return {name: _literal(_plain(value)) for name, value in arguments.items()}


def from_literals(stored: Mapping[str, str | None]) -> dict[str, Any]:
    return {name: NotSaved() if text is None else ast.literal_eval(text) for name, text in stored.items()}


def _plain(value: Any) -> Any:
    if type(value) is dict:
        return {_plain(key): _plain(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_plain, value))
    return value.item() if isinstance(value, np.number | np.bool_) else value


def _literal(value: Any) -> str | None:
    if without_credentials(repr(value)) != repr(value):
        return None
    try:
        again = ast.literal_eval(repr(value))
    except (ValueError, SyntaxError):
        return None
    return repr(value) if type(again) is type(value) and again == value else None
