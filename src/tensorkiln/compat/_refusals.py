"""How a name that is not offered says so."""

from tensorkiln.errors import TensorkilnError


class NotOfferedError(TensorkilnError, AttributeError):
    """Also an AttributeError, so that `hasattr` still answers."""


def not_offered(name: str, remedy: str = "") -> NotOfferedError:
    remedy = remedy or "docs/reference/compat.md lists what is, and what to use instead."
    return NotOfferedError(f"{name} was removed from TensorFlow, and tensorkiln does not offer it. {remedy}")
