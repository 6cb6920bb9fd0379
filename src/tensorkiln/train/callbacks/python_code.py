"""Describes the user's Python code and all that it refers to, and tells whether that is all it depends on."""

import builtins
import collections
import contextlib
import dis
import functools
import itertools
import re
import sys
import types
from collections.abc import Iterator
from typing import Any

import numpy as np

from tensorkiln.model.keras_hooks import CALLBACK_MODEL, IMPLEMENTATION, PURE_MODULES
from tensorkiln.train.callbacks.plain import encode
from tensorkiln.train.setup.resuming.identity import digest

# The library code whose results follow from its arguments. All else may read a file, a clock or the network.
_PURE_MODULES = re.compile(
    r"(math|_?operator|_?bisect|_?functools|itertools|_?collections|statistics|copy|numpy(?!\.random)"
    rf"|{PURE_MODULES})(\.|$)"
)
_IMPURE_BUILTINS = {"open", "input", "eval", "exec", "__import__", "globals", "hash", "id"}
# What reads a file or the clock within those modules, or as a model's method.
_READERS = re.compile(r"load(txt|_weights)?|from(file|regex)|genfromtxt|(open_)?memmap|DataSource|datetime64")
_NO_EFFECT = (CALLBACK_MODEL, "params", "verbose")


class Description:
    def __init__(self, value: Any) -> None:
        self.is_whole = True
        """False if equal digests do not show equal behaviour."""
        self.names: set[str] = set()
        """The attributes and globals that the code names."""
        self._seen: dict[int, tuple[int, Any]] = {}
        self.digest = digest(self._of(value))

    def _of(self, value: Any) -> Any:
        if value is None or isinstance(value, int | float | str | slice | range | complex | np.dtype):
            return repr(value)
        if isinstance(value, tuple):
            return list(map(self._of, value))
        if isinstance(value, set | frozenset):
            return sorted(digest(self._of(item)) for item in value)
        if id(value) in self._seen:
            return self._seen[id(value)][0]
        self._seen[id(value)] = len(self._seen), value
        if isinstance(value, list | collections.deque):
            return [type(value).__name__, *map(self._of, value)]
        if isinstance(value, dict):
            return [[self._of(key), self._of(value[key])] for key in value]
        if isinstance(value, types.MethodType):
            return self._of((value.__func__, value.__self__))
        if isinstance(value, functools.partial):
            return self._of((value.func, value.args, value.keywords))
        if isinstance(value, staticmethod | classmethod | property):
            return self._of(value.fget if isinstance(value, property) else value.__func__)
        if isinstance(value, types.CodeType):
            names = value.co_names
            self.names.update(names)
            imports = any(step.opname == "IMPORT_NAME" for step in dis.get_instructions(value))
            self.is_whole &= not (imports or any(map(_READERS.fullmatch, names)))
            return [value.co_code.hex(), names, self._of(value.co_consts)]
        if isinstance(value, types.FunctionType) and is_users(value):
            parts = value.__code__, value.__defaults__, value.__kwdefaults__
            return self._of((*parts, *references(value).values()))
        if isinstance(value, type) and is_users(value):
            return self._of((value.__bases__, *sorted(class_attributes(value).items())))
        return self._of_other(value)

    def _of_other(self, value: Any) -> Any:
        if isinstance(value, type | np.ufunc) or (callable(value) and hasattr(value, "__qualname__")):
            module = "numpy" if isinstance(value, np.ufunc) else str(value.__module__)
            is_builtin = module == "builtins" and value.__name__ not in _IMPURE_BUILTINS
            self.is_whole &= is_builtin or bool(_PURE_MODULES.match(module))
            return value.__name__
        # A path is plain, but code has one in order to use the file.
        if not hasattr(value, "__fspath__") and (encoded := encode(value)):
            return encoded.text
        kind = type(value)
        is_open = (
            kind is types.SimpleNamespace or is_users(kind) or kind.__module__.startswith(IMPLEMENTATION)
        )
        if is_open and hasattr(value, "__dict__") and (is_users(kind) or not hasattr(value, "variables")):
            ignored = () if is_users(kind) and not hasattr(value, "set_model") else _NO_EFFECT
            attributes = sorted(pair for pair in vars(value).items() if pair[0] not in ignored)
            return self._of((None if kind is types.SimpleNamespace else kind, *attributes))
        self.is_whole &= value is Ellipsis
        return kind.__name__


def is_users(code: type | types.FunctionType) -> bool:
    """Whether a class or a function is from the user's script or modules, and not from a library."""
    name = str(code.__module__)
    if name.partition(".")[0] in ("tensorkiln", "builtins"):
        return False
    file = getattr(sys.modules.get(name), "__file__", None) or ""
    is_library = name.partition(".")[0] in sys.stdlib_module_names or re.search("(site|dist)-packages", file)
    return name == "__main__" or not is_library


def class_attributes(kind: type) -> dict[str, Any]:
    """Returns what the body of a class defines, less what Python adds."""
    return {
        name: value
        for name, value in vars(kind).items()
        if not name.startswith(("__", "_abc_"))
        or (isinstance(value, types.FunctionType) and name not in ("__repr__", "__eq__"))
    }


def references(function: types.FunctionType) -> dict[str, Any]:
    """Returns the outside values that a function names. For `module.name`, that is the module's attribute."""
    cells = _closure_of(function)
    found: dict[str, Any] = {}
    for code in _codes(function.__code__):
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        for number, step in enumerate(steps):
            name = step.argval
            if step.opname in ("LOAD_GLOBAL", "STORE_GLOBAL", "LOAD_NAME"):
                scope = function.__globals__ if name in function.__globals__ else vars(builtins)
            elif step.opname.endswith("DEREF"):
                scope = cells
            else:
                continue
            if name not in scope:
                continue
            value = scope[name]
            for later in itertools.islice(steps, number + 1, None):
                is_attribute = later.opname in ("LOAD_ATTR", "LOAD_METHOD")
                if not (
                    is_attribute and isinstance(value, types.ModuleType) and hasattr(value, later.argval)
                ):
                    break
                name, value = f"{name}.{later.argval}", getattr(value, later.argval)
            found[name] = value
    return found


def _closure_of(function: types.FunctionType) -> dict[str, Any]:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # it has no value yet
            values[name] = cell.cell_contents
    return values


def _codes(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _codes(constant)
