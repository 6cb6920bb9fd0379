"""Questions to traced graphs, and hooks for the time of a trace."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import tensorflow as tf

from tensorkiln.data.columns.convert import ColumnSpec


def tensor_spec(spec: ColumnSpec, name: str | None = None) -> Any:
    return tf.TensorSpec((None, *spec.shape), spec.dtype, name)


def trace(function: Callable[..., Any], *specs: Any) -> Any:
    return tf.function(function, autograph=False).get_concrete_function(*specs)


def upstream(tensors: Iterable[Any], stops: Callable[[Any], bool] = lambda operation: False) -> set[Any]:
    """The operations that `tensors` depend on, without looking behind those where it `stops`."""
    found: set[Any] = set()
    waiting = [tensor.op for tensor in tf.nest.flatten(list(tensors), expand_composites=True)]
    while waiting:
        operation = waiting.pop()
        if operation not in found:
            found.add(operation)
            if not stops(operation):
                waiting.extend(tensor.op for tensor in operation.inputs)
    return found


def all_nodes(concrete: Any) -> Iterator[Any]:
    """A traced function's nodes, and those of the functions that it calls."""
    graph = concrete.graph.as_graph_def()
    yield from graph.node
    for function in graph.library.function:
        yield from function.node_def


@contextlib.contextmanager
def hooked(owner: Any, method: str, hook: Callable[..., Any]) -> Iterator[None]:
    """Routes a method of a class, or a function of a module, through `hook(original, self, ...)`."""
    original, was_own = getattr(owner, method), method in vars(owner)

    @functools.wraps(original)
    def replacement(*arguments: Any, **keywords: Any) -> Any:
        return hook(original, *arguments, **keywords)

    setattr(owner, method, replacement)
    try:
        yield
    finally:
        if was_own:
            setattr(owner, method, original)
        else:
            delattr(owner, method)


@contextlib.contextmanager
def hooked_family(base: type, method: str, hook: Callable[..., Any]) -> Iterator[None]:
    """Like `hooked`, for a class and each subclass that overrides the method."""
    family = [base]
    for member in family:
        children: list[type] = member.__subclasses__()
        family.extend(child for child in children if child not in family)
    with contextlib.ExitStack() as stack:
        for member in family:
            if member is base or method in vars(member):
                stack.enter_context(hooked(member, method, hook))
        yield


def is_from_keras(value: Any) -> bool:
    """Whether a function, or an object's class, is Keras's own and not the user's."""
    return str(getattr(value, "__module__", "")).startswith("keras.")
