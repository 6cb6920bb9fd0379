"""Ships the user's functions, with the modules beside their script, to processes that have neither."""

import dis
import importlib.abc
import importlib.machinery
import importlib.util
import io
import linecache
import marshal
import pickle
import site
import sys
import sysconfig
import types
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cloudpickle

from tensorkiln.errors import ArgumentError

_NEVER_SHIPPED = {"__main__", "__mp_main__", "tensorkiln", "pyspark", "py4j"}
_KERAS_BASES = {("keras", "Loss"), ("keras", "Metric")}


@dataclass(frozen=True)
class Module:
    origin: str
    source: bytes
    folders: list[str] | None
    """Where a package's modules are. None for a plain module."""


@dataclass(frozen=True)
class PackagedFunction:
    pickled: bytes
    modules: Mapping[str, Module]
    scripts: Mapping[str, list[str]]
    """The lines of the script or the notebook's cells, for tracebacks and for TensorFlow's AutoGraph."""

    @classmethod
    def of(cls, value: Any, parts: Mapping[str, Any]) -> "PackagedFunction":
        """`parts` are the user's arguments within `value`, so that an error can name the one at fault."""
        try:
            pickled, pickler = _pickle(value)
        except Exception:
            for name, part in parts.items():
                _require_picklable(name, part)
            raise
        return cls(pickled, _user_modules(pickler.names), pickler.scripts)

    def open(self) -> Any:
        """Only for those that came from this run's driver, over an authenticated channel."""
        sys.meta_path.insert(0, _Importer(self.modules))
        for name, lines in self.scripts.items():
            linecache.cache[name] = (sum(map(len, lines)), None, lines, name)
        return pickle.loads(self.pickled)


class _Pickler(cloudpickle.Pickler):
    """Notes every name that could be a module which the pickled code needs."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, protocol=pickle.HIGHEST_PROTOCOL)
        self.names: set[str] = set()
        self.scripts: dict[str, list[str]] = {}

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, types.ModuleType):
            self.names.add(value.__name__)
        elif isinstance(value, type | types.FunctionType):
            self.names.add(value.__module__ or "")
        if isinstance(value, types.FunctionType):
            self.names.update(_names_in(value.__code__))
        elif isinstance(value, types.CodeType):
            # cloudpickle would drop the file's name.
            if lines := linecache.getlines(value.co_filename):
                self.scripts[value.co_filename] = lines
            return marshal.loads, (marshal.dumps(value),)
        elif _is_users_loss_or_metric(type(value)):
            # Keras would rebuild it from its config, which lacks the arguments of a class with no get_config.
            return object.__new__, (type(value),), vars(value)
        return super().reducer_override(value)


def _is_users_loss_or_metric(kind: type) -> bool:
    bases = {(base.__module__.partition(".")[0], base.__name__) for base in kind.__mro__}
    return not kind.__module__.startswith("keras.") and not bases.isdisjoint(_KERAS_BASES)


class _Importer(importlib.abc.MetaPathFinder, importlib.abc.SourceLoader):  # type: ignore[misc]
    def __init__(self, modules: Mapping[str, Module]) -> None:
        self._modules = modules
        self._sources = {module.origin: module.source for module in modules.values()}

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: types.ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if fullname not in self._modules:
            return None
        module = self._modules[fullname]
        return importlib.util.spec_from_file_location(
            fullname, module.origin, loader=self, submodule_search_locations=module.folders
        )

    def get_filename(self, fullname: str) -> str:
        return self._modules[fullname].origin

    def get_data(self, path: str) -> bytes:
        return self._sources[path] if path in self._sources else Path(path).read_bytes()


def _pickle(value: Any) -> tuple[bytes, _Pickler]:
    file = io.BytesIO()
    pickler = _Pickler(file)
    pickler.dump(value)
    return file.getvalue(), pickler


def _require_picklable(name: str, part: Any) -> None:
    try:
        _pickle(part)
    except Exception as error:
        culprits = [key for key, value in _captured(part) if not _pickles(value)]
        uses = f" It uses {', '.join(map(repr, culprits))} from outside." if culprits else ""
        raise ArgumentError(
            f"`{name}` cannot be pickled for the workers ({type(error).__name__}: {str(error)[:300]}).{uses} "
            "Create such objects inside it. From a Spark session or DataFrame, compute the values that it "
            "needs beforehand."
        ) from None


def _pickles(value: Any) -> bool:
    try:
        _pickle(value)
    except Exception:
        return False
    return True


def _captured(part: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(part, types.FunctionType):
        yield from zip(
            part.__code__.co_freevars, (c.cell_contents for c in part.__closure__ or ()), strict=True
        )
        yield from (
            (n, part.__globals__[n]) for n in sorted(_names_in(part.__code__)) if n in part.__globals__
        )


def _names_in(code: types.CodeType) -> set[str]:
    inner = (_names_in(constant) for constant in code.co_consts if isinstance(constant, types.CodeType))
    return set(code.co_names).union(*inner)


def _user_modules(names: set[str]) -> dict[str, Module]:
    """Those of `names` that are the user's own source, and what they import in turn."""
    installed = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")]
    modules: dict[str, Module] = {}
    seen, waiting = set(_NEVER_SHIPPED), set(names)
    while waiting:
        name = waiting.pop()
        parent = name.rpartition(".")[0]
        if name in seen or name.partition(".")[0] in _NEVER_SHIPPED:
            continue
        if parent and parent not in seen:
            waiting.add(parent)
        seen.add(name)
        module = _find(name)
        if module is None or any(Path(module.origin).is_relative_to(folder) for folder in installed):
            continue
        if {"site-packages", "dist-packages"} & set(Path(module.origin).parts):
            continue
        is_namespace = not Path(module.origin).exists()
        modules[name] = module = Module(
            module.origin, b"" if is_namespace else Path(module.origin).read_bytes(), module.folders
        )
        if module.folders is not None:
            waiting.update(f"{name}.{child}" for child in names if "." not in child)
        waiting.update(imports_in(module.source, name if module.folders is not None else parent))
    return modules


def _find(name: str) -> Module | None:
    """Where a module's source is, without importing it. Its `source` is left empty."""
    parent = name.rpartition(".")[0]
    spec = getattr(sys.modules.get(name), "__spec__", None)
    if spec is None and name and name not in sys.stdlib_module_names:
        package = _find(parent) if parent else None
        if parent and (package is None or package.folders is None):
            return None
        # Asked by its last part, as a namespace package would otherwise need its parent imported.
        spec = importlib.machinery.PathFinder.find_spec(
            name.rpartition(".")[2], package.folders if package else None
        )
    if spec is None:
        return None
    folders = None if spec.submodule_search_locations is None else list(spec.submodule_search_locations)
    if spec.origin is None and folders:
        return Module(str(Path(folders[0], "__init__.py")), b"", folders)
    is_source = spec.origin and spec.origin.endswith(".py") and Path(spec.origin).is_file()
    return Module(spec.origin, b"", folders) if spec.origin and is_source else None


def imports_in(source: bytes, package: str) -> Iterator[str]:
    # From bytecode, because Python 3.11's ast.parse fails at random when two threads call it.
    try:
        waiting = [compile(source, "<module>", "exec", dont_inherit=True)]
    except (SyntaxError, ValueError):  # reported by the worker, if it ever imports this module
        return
    for code in waiting:
        waiting.extend(constant for constant in code.co_consts if isinstance(constant, types.CodeType))
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        for level, names, step in zip(steps, steps[1:], steps[2:], strict=False):
            if step.opname == "IMPORT_NAME":
                base = package.rsplit(".", level.argval - 1)[0] if level.argval else ""
                origin = ".".join(filter(None, (base, step.argval)))
                yield from (origin, *(f"{origin}.{name}" for name in names.argval or ()))
