"""Answers, for a function or a stored graph, whether rows may share a call and whether they may be padded."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf

from tensorkiln.model.analysis.axes import ROWS, Axis, Length, Symbol, axis_of, leaks_of, lengths_in
from tensorkiln.model.analysis.interpreter import Scope
from tensorkiln.model.analysis.masks import MaskHooks
from tensorkiln.model.analysis.nodes import Body, is_stateful, node_name, tensor_name
from tensorkiln.model.analysis.stored import StoredGraph
from tensorkiln.model.analysis.values import Kind, Value
from tensorkiln.model.graphs import trace

Level = tuple[str, int]
"""An input, and a level of its lists."""


@dataclass(frozen=True)
class Verdict:
    mixing: str | None
    """Why a row's outputs may depend on other rows. None if it is proven that they do not."""
    padded: Mapping[str, str]
    """The inputs whose padding may reach an output, each with the operation that lets it."""
    follows: Mapping[str, tuple[tuple[Level, ...], ...]]
    """For each axis of each output's rows, the lists whose length it takes."""
    paired: tuple[tuple[Level, ...], ...] = ()
    """Lists that meet item by item. Their padding is ignored only in rows where they are equally long."""
    values: Mapping[str, Value] = field(default_factory=dict)
    """What is known of each output."""


def judge_function(
    function: Callable[[dict[str, Any]], Mapping[str, Any]], specs: Mapping[str, Any], pads: Mapping[str, Any]
) -> Verdict:
    """Traces a function of a dict of tensors, whose first axes are the rows. `pads` are what pads their lists."""
    verdicts = []

    def judged(tensors: dict[str, Any]) -> None:
        graph = tf.compat.v1.get_default_graph()
        inputs = {name: fed(name, each.shape, each.dtype, pads.get(name)) for name, each in tensors.items()}
        scope = Scope(Body.traced(graph), {tensors[name].name: value for name, value in inputs.items()})
        with MaskHooks(graph, scope).installed():
            outputs = {
                name: tf.convert_to_tensor(each).name for name, each in function(dict(tensors)).items()
            }
        for operation in graph.get_operations():
            if is_stateful(operation.type):
                scope.visit(operation.name)
        verdicts.append(_verdict(scope, inputs, outputs))

    trace(judged, dict(specs))
    return verdicts[-1]


def judge_graph(
    graph_def: Any, inputs: Mapping[str, str], outputs: Mapping[str, str], pads: Mapping[str, Any]
) -> Verdict:
    """Judges a stored graph, as `judge_function` does. `inputs` and `outputs` give the tensor for each name."""
    body, values = StoredGraph(graph_def), {}
    for name, tensor in inputs.items():
        node = body.node(node_name(tensor_name(tensor)))
        if node.op in ("Placeholder", "PlaceholderWithDefault"):
            values[name] = fed(
                name, tf.TensorShape(node.attribute("shape").shape), node.dtype("dtype"), pads.get(name)
            )
        else:
            values[name] = fed(name, tf.TensorShape(node.shape(int(tensor_name(tensor).rpartition(":")[2]))))
    scope = Scope(body, {tensor_name(inputs[name]): value for name, value in values.items()})
    return _verdict(scope, values, {name: tensor_name(tensor) for name, tensor in outputs.items()})


def fed(name: str, shape: Any, dtype: Any = None, pad: Any = None) -> Value:
    """Returns the Value of an input whose first axis is the rows."""
    if not shape.rank or shape[0] is not None:
        return Value(Kind.MIXED, reason=f"the input {name!r}, which takes no open number of rows")
    if isinstance(pad, str):
        pad = pad.encode()
    fill = None if pad is None or dtype is None else np.array(pad, dtype.as_numpy_dtype)
    axes = [
        (Length(Symbol((name, level)), fill),) if size is None else axis_of([size])
        for level, size in enumerate(shape[1:])
    ]
    return Value(Kind.ROWS, ((ROWS,), *axes))


def _verdict(scope: Scope, inputs: Mapping[str, Value], outputs: Mapping[str, str]) -> Verdict:
    values = {name: scope.value(tensor) for name, tensor in outputs.items()}
    reasons, leaks = [], dict(scope.findings.leaks)
    for name, value in values.items():
        leaks |= value.leaks
        leaks |= leaks_of(value.form.reach if value.form else (), value.reason)
        reshaped = [axis for axis in (value.axes or ())[1:] if not _levels(axis)]
        leaks |= leaks_of(reshaped, f"the shape of the output {name!r}")
        if not value.has_rows_first or value.is_local:
            reasons.append(value.mixing or f"the shape of the output {name!r}")
    reasons += [value.reason for value in inputs.values() if value.kind is Kind.MIXED]
    reasons += scope.findings.effects
    padded = {
        peer.origin[0]: reason for symbol, reason in leaks.items() for peer in symbol.peers if peer.origin
    }
    follows = {name: tuple(map(_levels, (value.axes or ())[1:])) for name, value in values.items()}
    groups = {_levels((each,)) for value in inputs.values() for each in lengths_in(value.axes)}
    return Verdict(
        next(iter(reasons), None), padded, follows, tuple(sorted(g for g in groups if len(g) > 1)), values
    )


def _levels(axis: Axis) -> tuple[Level, ...]:
    peers: Sequence[Symbol] = axis[0].symbol.peers if len(axis) == 1 and isinstance(axis[0], Length) else ()
    return tuple(sorted(peer.origin for peer in peers if peer.origin))
