"""Puts the plain values that the user's callbacks change into checkpoints, and takes them out again."""

import dis
import functools
import json
import types
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from tensorkiln.collective.mesh import Mesh
from tensorkiln.model.keras_hooks import CALLBACK_MODEL, is_from_keras
from tensorkiln.model.layers import all_layers
from tensorkiln.train.callbacks import plain
from tensorkiln.train.callbacks.python_code import Description, class_attributes, is_users, references
from tensorkiln.train.callbacks.table_shares import own_shares, with_shares_apart

_INDEX, _ARRAYS = "callback_state", "callbacks/arrays/"
_WITH_VARIABLES = (keras.layers.Layer, keras.metrics.Metric, keras.optimizers.Optimizer)
_Path = tuple[str, ...]


@dataclass(frozen=True)
class _Variables:
    """Named values, such as an object's attributes or a function's globals."""

    items: Mapping[str, Any]
    assign: Callable[[str, Any], None] | None = None


@dataclass(frozen=True)
class _Observation:
    value: Any
    text: str | None
    """None if the value is not plain."""
    has_arrays: bool


class UserState:
    """Keeps only what has changed since this call began, so the arguments of a later call take effect."""

    def __init__(self, callbacks: Sequence[Any], model: Any, mesh: Mesh) -> None:
        self._callbacks = {name: each for name, each in named(callbacks).items() if has_users_code(each)}
        self._model, self._mesh = model, mesh
        self._given = self._begun = self._look()
        self._set_at_begin: set[_Path] = set()

    def note_begun(self) -> None:
        """Records the state after on_train_begin, which runs again on a resume, but then sees the trained weights."""
        self._begun = self._look()
        for name, callback in self._callbacks.items():
            hook = Description(getattr(callback.on_train_begin, "__func__", callback.on_train_begin))
            # What it took from the model is kept. It sets the rest anew, as a longer run or another host needs.
            if "model" in hook.names and "params" not in hook.names:
                self._set_at_begin |= {
                    path
                    for path, now in self._begun.items()
                    if path[0] == name and (now.has_arrays or hook.is_whole)
                    if path not in self._given or self._given[path].text != now.text
                }
        self._given = {}

    def capture(self) -> dict[str, Any]:
        """Returns, in the chief, the changed state as arrays for a checkpoint. Every worker must call this."""
        if not self._callbacks:
            return {}
        entries: list[Any] = []
        arrays: dict[str, np.ndarray] = {}
        for path, value, encoded in self._leaves():
            before = self._begun.get(path)
            if encoded is None:
                entries += [] if before and before.value is value else [[path, None, None]]
            elif before is None or before.text != encoded.text or path in self._set_at_begin:
                entries.append([path, encoded.text, _way(value, before)])
                arrays |= encoded.arrays
        entries, arrays, shares = with_shares_apart(entries, arrays, self._model, self._mesh)
        chiefs = self._mesh.broadcast((entries, list(arrays)))
        own = entries, {key: array for key, array in arrays.items() if key not in chiefs[1]}
        everyone = self._mesh.all_gather(None if self._mesh.rank and entries == chiefs[0] else own)
        if self._mesh.rank or not any(each and each[0] for each in everyone):
            return shares
        arrays = {key: array.copy() for key, array in arrays.items()}  # hooks may run before they are sent
        for _, theirs in filter(None, everyone):
            arrays |= theirs
        index = json.dumps([each and each[0] for each in everyone]).encode()
        return (
            shares | {_INDEX: np.frombuffer(index, np.uint8)} | {_ARRAYS + key: arrays[key] for key in arrays}
        )

    def restore(self, stored: Mapping[str, np.ndarray]) -> list[str]:
        """Returns the names of the values that the run had changed, and that cannot be put back."""
        if _INDEX not in stored and not self._callbacks:
            return []
        everyone = json.loads(stored[_INDEX].tobytes()) if _INDEX in stored else [[]]
        own = everyone[self._mesh.rank] if len(everyone) == self._mesh.size else None
        entries = {tuple(path): rest for path, *rest in (everyone[0] if own is None else own)}
        # What a hook that is repeated has changed, and the run had left as it was.
        for path, value, encoded in self._leaves():
            before = self._begun.get(path)
            if before and before.text and not before.has_arrays and encoded and encoded.text != before.text:
                entries.setdefault(path, [before.text, _way(value, before)])
        arrays = {name.removeprefix(_ARRAYS): stored[name] for name in stored if name.startswith(_ARRAYS)}
        arrays |= own_shares(stored, self._model)
        scopes = {path: scope for path, scope, _ in self._walk()}
        lost = [
            path
            for path, (text, way) in entries.items()
            if text is None or not _put(scopes.get(path[:-1]), path[-1], plain.decode(text, arrays), way)
        ]
        return [".".join(path) for path in lost if path[0] in self._callbacks]

    def _look(self) -> dict[_Path, _Observation]:
        return {
            path: _Observation(value, encoded.text if encoded else None, bool(encoded and encoded.arrays))
            for path, value, encoded in self._leaves()
        }

    def _leaves(self) -> Iterator[tuple[_Path, Any, plain.Encoded | None]]:
        for path, scope, leaves in self._walk():
            yield from (((*path, name), scope.items[name], leaves[name]) for name in leaves)

    def _walk(self) -> Iterator[tuple[_Path, _Variables, dict[str, plain.Encoded | None]]]:
        """Yields each scope that the callbacks reach, with those of its values that lead to no other."""
        if not self._callbacks:
            return
        model = self._model
        # The checkpoint holds the model's own variables already.
        variables = [*model.variables, *model.metrics_variables, *getattr(model.optimizer, "variables", ())]
        seen = {id(each): each for variable in variables for each in (variable, variable.value)}
        waiting: list[tuple[_Path, Any]] = [((name,), each) for name, each in self._callbacks.items()]
        for path, value in waiting:
            if id(value) in seen or (scope := _scope_of(value)) is None:
                continue
            seen[id(value)] = value
            leaves = {}
            for name, item in scope.items.items():
                if id(item) in seen:
                    continue
                encoded = plain.encode(item)
                if encoded is None and _scope_of(item) is not None:
                    waiting.append(((*path, name), item))
                elif encoded or (scope.assign and not callable(item)):
                    leaves[name] = encoded
            yield path, scope, leaves
        for number, layer in enumerate(all_layers(model)):
            numbers = {
                name: value
                for name, value in vars(layer).items()
                if isinstance(value, int | float | str | np.generic) and not name.startswith(("_", "stop_"))
            }
            leaves = {name: plain.encode(value) for name, value in numbers.items()}
            yield (f"layer {number}",), _Variables(numbers, functools.partial(setattr, layer)), leaves


def named(callbacks: Sequence[Any]) -> dict[str, Any]:
    """Gives each callback a name that it keeps when those of other classes are added or removed."""
    counts: Counter[str] = Counter()
    found = {}
    for callback in callbacks:
        kind = type(callback).__name__
        counts[kind] += 1
        found[kind if counts[kind] == 1 else f"{kind} {counts[kind]}"] = callback
    return found


def has_users_code(callback: Any) -> bool:
    """Whether a callback is of the user's class, or was given a function."""
    return not is_from_keras(callback) or any(
        callable(value) and name != CALLBACK_MODEL and not is_from_keras(value)
        for name, value in vars(callback).items()
    )


def _scope_of(value: Any) -> _Variables | None:
    if isinstance(value, types.MethodType | types.BuiltinMethodType):  # np.random.rand leads to its generator
        return _Variables({"self": value.__self__, "method": getattr(value, "__func__", None)})
    if isinstance(value, functools.partial):
        return _Variables({"function": value.func, **dict(_by_position(value.args)), **value.keywords})
    if isinstance(value, types.FunctionType):
        return _function_scope(value) if is_users(value) else None
    if isinstance(value, type):
        if not is_users(value):
            return None
        items = class_attributes(value) | {base.__name__: base for base in value.__bases__}
        return _Variables(items, functools.partial(setattr, value))
    if isinstance(value, dict):
        items = {
            key.text: item for each, item in value.items() if (key := plain.encode(each)) and not key.arrays
        }
        return _Variables(items, lambda name, item: value.__setitem__(plain.decode(name, {}), item))
    if isinstance(value, list | tuple):
        return _Variables(dict(_by_position(value)))
    if isinstance(value, _WITH_VARIABLES):
        return _Variables(dict(_by_position(value.variables)))
    is_callback = isinstance(value, keras.callbacks.Callback)
    is_own = isinstance(value, types.SimpleNamespace) or is_users(type(value))
    if not (is_callback or is_own) or not hasattr(value, "__dict__"):
        return None
    kind: type = type(value)
    keras_own = _set_by_keras(kind)
    items = {
        name: item
        for name, item in vars(value).items()
        if name not in keras_own or (callable(item) and name != CALLBACK_MODEL)
    }
    return _Variables(items | {"class": kind}, vars(value).__setitem__)


def _function_scope(function: types.FunctionType) -> _Variables:
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))

    def assign(name: str, value: Any) -> None:
        if name in cells:
            cells[name].cell_contents = value
        else:
            function.__globals__[name] = value

    defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    items = {
        name: value for name, value in references(function).items() if "." not in name or callable(value)
    }
    return _Variables(items | {f"default {name}": value for name, value in _by_position(defaults)}, assign)


@functools.cache
def _set_by_keras(kind: type) -> set[str]:
    """Returns the attributes of a callback's Keras classes, whose resuming is `builtin`'s job."""
    methods = [each for base in kind.__mro__ if is_from_keras(base) for each in vars(base).values()]
    return {
        step.argval
        for method in methods
        if isinstance(method, types.FunctionType)
        for step in dis.get_instructions(method)
        if step.opname == "STORE_ATTR"
    }


def _by_position(values: Sequence[Any]) -> Iterator[tuple[str, Any]]:
    return ((str(number), value) for number, value in enumerate(values))


def _way(value: Any, before: _Observation | None) -> str:
    """Chooses how to restore a value. One that was changed in place is restored so, as other code may hold it."""
    if isinstance(value, plain.HOLDERS):
        return "content"
    return "in place" if before and before.value is value else "assigned"


def _put(scope: _Variables | None, name: str, value: Any, way: str) -> bool:
    if scope is None:
        return False
    target = scope.items.get(name)
    if way == "content":
        return isinstance(target, plain.HOLDERS) and plain.overwrite(target, value)
    if way == "in place" and plain.overwrite(target, value):
        return True
    if scope.assign:
        scope.assign(name, value)
    return scope.assign is not None
