"""Chooses which version of the model is served, as versions come and go. One thread at a time may change it."""

import logging
from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

from tensorkiln.errors import ModelError, StorageError, TensorkilnError
from tensorkiln.model.saved_model.loader import LoadedModel, Signature
from tensorkiln.runs import RunFolder
from tensorkiln.storage import Folder, copy_saved_model, is_saved_model, stamp_of, versions

_OLDER_KEPT = 2
# A copy that reserves its files' sizes looks finished before it is.
_LOOKS_BEFORE_RETRY = 30
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Version:
    number: int
    folder: Folder
    stamp: Hashable
    model: LoadedModel


class LoadFailure(NamedTuple):
    stamp: Hashable
    reason: str
    look: int


class Versions:
    newest: Version

    def __init__(self, path: Folder) -> None:
        """Loads the newest version that is whole."""
        self._run = RunFolder(path)
        found = self._run.saved_model()
        is_numbered = found.name.isascii() and found.name.isdigit()
        self._base = found.parent if is_numbered and found != path else None
        self._only = {int(found.name) if is_numbered else 1: found}
        # Replaced and never changed, so that other threads may read them.
        self.older: dict[int, Version] = {}
        self.failures: dict[int, LoadFailure] = {}
        self._seen: dict[int, Hashable] = {}
        self._looks, self._trouble = 0, ""
        for number, folder in self._stored().items():
            if self._run.is_replaced(folder):
                continue
            if is_saved_model(folder) and (version := self._load(number, folder, stamp_of(folder))):
                self.newest = version
                return
        reasons = " ".join(failure.reason for failure in self.failures.values())
        raise ModelError(f"No version in {path.shown} can be loaded. {reasons}")

    def refresh(self) -> None:
        """Looks for a new version, and loads it once two looks in a row find the same files."""
        self._looks += 1
        try:
            self._look()
            self._trouble = ""
        except StorageError as error:
            if str(error) != self._trouble:
                _log.warning("Version %d goes on serving. %s", self.newest.number, error)
            self._trouble = str(error)

    def loaded(self, number: int) -> Version | None:
        newest = self.newest
        return newest if number == newest.number else self.older.get(number)

    def fetch(self, number: int) -> Version | None:
        """Loads an older version, for a client that asks for it by number."""
        if (version := self.loaded(number)) or number > self.newest.number:
            return version
        folder = self._stored().get(number)
        if folder and is_saved_model(folder) and (version := self._load(number, folder, stamp_of(folder))):
            self.older = dict([*self.older.items(), (number, version)][-_OLDER_KEPT:])
        return version

    def _look(self) -> None:
        stored, seen, newest = self._stored(), self._seen, self.newest
        self._seen = {}
        self.failures = {number: each for number, each in self.failures.items() if number in stored}
        self.older = {
            number: each
            for number, each in self.older.items()
            if number in stored and stamp_of(each.folder) == each.stamp
        }
        for number, folder in stored.items():
            # Only removing the served version goes back to an older one.
            if number < newest.number and newest.number in stored and newest.folder.sizes():
                return
            if not is_saved_model(folder):
                continue
            self._seen[number] = stamp = stamp_of(folder)
            if (number, stamp) == (newest.number, newest.stamp):
                return
            if self._run.is_replaced(folder):
                raise StorageError(
                    f"{folder.shown} is of a run that was replaced. Serve {folder.parent.shown} to use it."
                )
            if seen.get(number) == stamp and (
                version := self.older.get(number) or self._load(number, folder, stamp)
            ):
                self.newest = version
                self.older = {each: kept for each, kept in self.older.items() if each < number}
                _log.info("Serving version %d, from %s", number, folder.shown)
                return

    def _stored(self) -> dict[int, Folder]:
        """Lists the versions' folders, newest first."""
        base = self._base
        return {int(name): base / name for name in reversed(versions(base))} if base else self._only

    def _load(self, number: int, folder: Folder, stamp: Hashable) -> Version | None:
        known = self.failures.get(number)
        if known and known.stamp == stamp and self._looks < known.look + _LOOKS_BEFORE_RETRY:
            return None
        try:
            model = _ready_model(folder)
        except Exception as error:  # whatever a damaged graph makes TensorFlow raise
            reason = str(error) if isinstance(error, TensorkilnError) else repr(error)
            if not known or known.stamp != stamp:
                _log.warning("Version %d is not served. %s", number, reason)
            self.failures = self.failures | {number: LoadFailure(stamp, reason, self._looks)}
            return None
        self.failures = {each: failure for each, failure in self.failures.items() if each != number}
        return Version(number, folder, stamp, model)


def _ready_model(folder: Folder) -> LoadedModel:
    """Loads and analyses a model. No signature is called to warm it up, since one may change its variables."""
    model = LoadedModel(copy_saved_model(folder).files.copy_into, folder.shown)
    if not model.names:
        raise ModelError(f"The SavedModel {folder.shown} has no signature. Export it with one.")
    for signature in map(model.signature, model.names):
        # Both search the graph, which must not hold up requests.
        if "inputs" in signature.inputs:
            _ = signature.parsed
        if reason := _mixing(signature):
            unit = "row" if signature.manifest else "request"
            _log.warning(
                "Each %s for signature %r gets a call of its own, because %s may mix rows.",
                unit,
                signature.name,
                reason,
            )
    return model


def _mixing(signature: Signature) -> str | None:
    """Says why a request with every input may mix rows. A signature without ranks is judged at its requests."""
    ranks = {name: len(tensor.shape) for name, tensor in signature.inputs.items() if tensor.shape}
    is_dense = all(each.kind == "dense" for each in (*signature.inputs.values(), *signature.outputs.values()))
    if not (is_dense and ranks and len(ranks) == len(signature.inputs)):
        return None
    return signature.batching(ranks, signature.outputs).mixing
