"""Gives one view of operations, whether they are being traced, stored in a GraphDef or in a function's body."""

import contextlib
import functools
from collections.abc import Callable, Container, Iterable, Mapping
from typing import Any

import tensorflow as tf

Shape = tuple[int | None, ...] | None


@functools.cache
def _definition(op: str) -> Any:
    try:
        return tf.Graph().op_def_for_type(op)
    except (tf.errors.NotFoundError, RuntimeError):
        return None


@functools.cache
def is_stateful(op: str) -> bool:
    definition = _definition(op)
    return definition is None or definition.is_stateful or any(each.is_ref for each in definition.input_arg)


class GraphNode:
    def __init__(self, node_def: Any, inputs: list[str], shapes: list[Shape] | None = None) -> None:
        """Wraps a NodeDef. `inputs` are named "node:number", and control inputs "^node"."""
        self.name: str = node_def.name
        self.op: str = node_def.op
        self.inputs = [name for name in inputs if not name.startswith("^")]
        self.controls = [name[1:] for name in inputs if name.startswith("^")]
        self._attributes, self._definition = node_def.attr, _definition(node_def.op)
        if shapes is None and self.has("_output_shapes"):
            shapes = [_shape(tf.TensorShape(each)) for each in self._attributes["_output_shapes"].list.shape]
        self._shapes = shapes or []

    def __str__(self) -> str:
        return f"{self.op} at {self.name!r}"

    @property
    def is_stateful(self) -> bool:
        return is_stateful(self.op)

    @functools.cached_property
    def output_starts(self) -> dict[str, int]:
        """The number of each named output's first tensor, and under "" the count of all."""
        starts, count = {}, 0
        for output in self._definition.output_arg if self._definition else ():
            starts[output.name] = count
            if output.type_list_attr:
                count += len(self.attribute(output.type_list_attr).list.type)
            else:
                count += self.attribute(output.number_attr).i if output.number_attr else 1
        return starts | {"": count}

    def resolved(self, functions: Callable[[str], Any]) -> "GraphNode":
        """Turns a call of TensorFlow 1, which has its function's name as the operation's, into an ordinary one."""
        if self._definition is None:
            with contextlib.suppress(KeyError):
                self._definition = functions(self.op).signature
                self._attributes = {"f": tf.compat.v1.AttrValue(func={"name": self.op})}
                self.op = "StatefulPartitionedCall"
        return self

    def keeping_controls(self, names: Container[str]) -> "GraphNode":
        """Forgets that it runs after anything else, such as a function's argument."""
        self.controls = [name for name in self.controls if name in names]
        return self

    def shape(self, output: int = 0) -> Shape:
        return self._shapes[output] if output < len(self._shapes) else None

    def has(self, name: str) -> bool:
        return name in self._attributes

    def attribute(self, name: str) -> Any:
        """Returns an AttrValue, or its default, which stored graphs leave out."""
        if self.has(name):
            return self._attributes[name]
        return next(each.default_value for each in self._definition.attr if each.name == name)

    def dtype(self, name: str = "T") -> Any:
        return tf.as_dtype(self.attribute(name).type)


class Body:
    """Nodes by name, and the functions that they can call."""

    def __init__(self, node: Callable[[str], GraphNode], functions: Callable[[str], Any]) -> None:
        self.function = functools.cache(functions)
        self.node = functools.cache(lambda name: node(name).resolved(self.function))

    @classmethod
    def traced(cls, graph: Any) -> "Body":
        """Wraps a graph that is being traced, and so may still grow."""
        library: dict[str, Any] = {}

        def node(name: str) -> GraphNode:
            operation = graph.get_operation_by_name(name)
            inputs = [tensor.name for tensor in operation.inputs]
            inputs += [f"^{each.name}" for each in operation.control_inputs]
            return GraphNode(
                operation.node_def, inputs, [_shape(tensor.shape) for tensor in operation.outputs]
            )

        def function(name: str) -> Function:
            if name not in library:
                definitions = graph.as_graph_def(add_shapes=True).library.function
                library.update({each.signature.name: each for each in definitions})
            return Function.defined(library[name], body.function)

        body = cls(node, function)
        return body


class Function(Body):
    def __init__(
        self,
        node: Callable[[str], GraphNode],
        functions: Callable[[str], Any],
        names: list[str],
        arguments: list[str],
        results: list[str],
        signature: Any = None,
    ) -> None:
        super().__init__(node, functions)
        self.names, self.arguments, self.results, self.signature = names, arguments, results, signature

    @classmethod
    def defined(cls, definition: Any, functions: Callable[[str], Any]) -> "Function":
        nodes = by_name(definition.node_def)
        bare = {name: GraphNode(each, []).resolved(functions) for name, each in nodes.items()}

        def numbered(name: str) -> str:
            node, *output = name.split(":")
            if not output:
                return name if name.startswith("^") else f"<{name}>:0"
            return f"{node}:{bare[node].output_starts.get(output[0], 0) + int(output[1])}"

        return cls(
            lambda name: GraphNode(nodes[name], [*map(numbered, nodes[name].input)]).keeping_controls(nodes),
            functions,
            list(nodes),
            [numbered(each.name) for each in definition.signature.input_arg],
            [numbered(definition.ret[each.name]) for each in definition.signature.output_arg],
            definition.signature,
        )


def tensor_name(name: str) -> str:
    return name if name.startswith("^") or ":" in name else f"{name}:0"


def node_name(tensor: str) -> str:
    return tensor.rpartition(":")[0]


def by_name(node_defs: Iterable[Any]) -> Mapping[str, Any]:
    return {each.name: each for each in node_defs}


def _shape(shape: Any) -> Shape:
    return None if shape.rank is None else tuple(shape)
