"""Traces functions, and finds operations in the graphs that result."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import tensorflow as tf

from tensorkiln.data.columns.convert import ColumnSpec


def tensor_spec(spec: ColumnSpec, name: str | None = None) -> Any:
    return tf.TensorSpec((None, *spec.shape), spec.dtype, name)


def batch_specs(specs: Mapping[str, ColumnSpec], rows: int | None) -> dict[str, Any]:
    return {key: tf.TensorSpec((rows, *spec.shape), spec.dtype) for key, spec in specs.items()}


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
