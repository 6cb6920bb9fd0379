"""Keeps credentials out of the `repr` of the old frameworks' settings."""

from typing import Any, TypeVar

from tensorkiln.credentials import without_credentials

Kind = TypeVar("Kind", bound=type)


def safe_repr(kind: Kind) -> Kind:
    """Decorates a class whose `repr` may show a URI, so that it shows no credentials."""
    plain: Any = kind.__repr__
    kind.__repr__ = lambda self: without_credentials(plain(self))  # type: ignore[method-assign, assignment, misc]
    return kind
