"""Makes the error for a name of TensorFlow that is not offered."""

from tensorkiln.errors import TensorkilnError


class NotOfferedError(TensorkilnError, AttributeError):
    """Raised for a name that is not offered. It is an AttributeError too, so that `hasattr` still answers."""


def not_offered(name: str, remedy: str = "") -> NotOfferedError:
    remedy = remedy or "docs/reference/compat.md lists what is, and what to use instead."
    return NotOfferedError(f"{name} was removed from TensorFlow, and tensorkiln does not offer it. {remedy}")
