"""The exceptions. Users catch `TensorkilnError`; the subclasses tell our own code what may be retried."""

from tensorkiln.credentials import without_credentials


class TensorkilnError(Exception):
    """Base of every error that tensorkiln raises. No URI in its message has credentials."""

    def __init__(self, *args: object, **keywords: object) -> None:
        shown = (without_credentials(each) if isinstance(each, str) else each for each in args)
        super().__init__(*shown, **keywords)


class ArgumentError(TensorkilnError, ValueError):
    """An argument, or a combination of them, cannot be honoured."""


class DataError(TensorkilnError, ValueError):
    """The rows cannot be used as they are."""


class ModelError(TensorkilnError):
    """The model cannot be trained, exported or loaded as it is."""


class StorageError(TensorkilnError):
    """A path cannot be read or written, or what it holds is damaged."""


class ClusterError(TensorkilnError):
    """The workers could not be started, or were lost too often."""


class PeerLostError(ClusterError):
    """Another process stopped answering: a symptom, whose cause is reported from elsewhere."""


class WorkerError(TensorkilnError):
    """Code in a worker raised. The message holds the rank and the traceback."""
