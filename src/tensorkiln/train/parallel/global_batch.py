"""Gives any tensor of a split step the value that it has when plain Keras runs the step on the global batch."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tensorkiln.model.analysis.axes import ROWS, Length, Symbol, refilled
from tensorkiln.model.analysis.extents import Extent
from tensorkiln.model.analysis.interpreter import Scope
from tensorkiln.model.analysis.nodes import Body
from tensorkiln.model.analysis.rules.control import CONTAINERS
from tensorkiln.model.analysis.values import Kind, Value
from tensorkiln.model.analysis.verdict import fed
from tensorkiln.model.graphs import repeated
from tensorkiln.model.keras_hooks import LOGITS, MASK
from tensorkiln.train.metrics import MetricState
from tensorkiln.train.parallel.collectives import Collectives
from tensorkiln.train.parallel.local_batch import Unsplittable

_METRIC_STATE = Value(Kind.MIXED, reason="the use of a metric's running value")


class GlobalBatch:
    def __init__(self, inputs: Sequence[Any], collectives: Collectives, metrics: MetricState) -> None:
        """`inputs` are the placeholders of this worker's rows, in the graph that is being traced."""
        self.graph, self.collectives, self._metrics = inputs[0].graph, collectives, metrics
        given = {each.name: fed(each.name, each.shape) for each in inputs}
        self.scope = Scope(Body.traced(self.graph), given)
        self._own_rows = tf.shape(inputs[0])[0]
        self._trusted: set[Any] = set()

    @property
    def is_current(self) -> bool:
        """Whether the step's own graph is being traced, and not a nested function, branch or loop.

        Hooks leave those alone, and the analysis looks inside.
        """
        return tf.compat.v1.get_default_graph() is self.graph and not tf.executing_eagerly()

    def value(self, tensor: Any) -> Value:
        if not tf.is_symbolic_tensor(tensor):
            return Value(Kind.SHARED)
        self._mark_metrics()
        return self.scope.value(tensor.name)

    def is_shared(self, tensor: Any) -> bool:
        value = self.value(tensor)
        return value.kind is Kind.SHARED and not value.mixing and not value.is_local

    def has_rows(self, tensor: Any) -> bool:
        return self.value(tensor).has_rows_first

    @contextlib.contextmanager
    def recording(self) -> Iterator[list[Any]]:
        """Afterwards the list holds the operations that were made meanwhile."""
        made, before = list[Any](), len(self.graph.get_operations())
        yield made
        made += self.graph.get_operations()[before:]

    @contextlib.contextmanager
    def trusted(self) -> Iterator[None]:
        """Exempts the operations made in a block from `verify`. They are ours, so their side effects need no proof."""
        with self.recording() as made:
            yield
        self._trusted.update(made)

    def declare_shared(self, tensor: Any, axes: Any = None, **known: Any) -> Any:
        """Tells the analysis that a tensor, the result of an exchange, is equal in all workers."""
        if axes is None and tensor.shape.rank is not None:
            axes = tuple((Length(Symbol()),) if n is None else (n,) * (n != 1) for n in tensor.shape)
        self.scope.given[tensor.name] = Value(Kind.SHARED, axes, **known)
        return tensor

    def verify(self) -> None:
        """Raises unless all side effects are those of the whole step. The hooks only help a step to pass this."""
        self._mark_metrics()
        for operation in self.graph.get_operations():
            if operation.op_def.is_stateful and operation not in self._trusted:
                self.scope.visit(operation.name)
        for reason in self.scope.findings.effects:
            raise Unsplittable(reason)

    def term(self, tensor: Any) -> tuple[Any, int]:
        """Returns this worker's term of a global value, and the power of its share by which the sum weighs it."""
        value = self.value(tensor)
        if value.kind is Kind.TOTAL and not value.mixing and not value.is_local:
            return tensor, value.power
        return self.whole(tensor), 1

    def mean(self, tensor: Any) -> Any:
        """Returns this worker's term of a global value, for a sum that is weighted by the workers' shares."""
        tensor, power = self.term(tensor)
        if power == 1:
            return tensor
        tensor = tensor if tensor.dtype.is_floating else tf.cast(tensor, tf.float64)
        return tensor * self.collectives.weight(power - 1, tensor.dtype)

    def whole(self, structure: Any) -> Any:
        """Computes the tensors for the global batch, equal in all workers. Gradients flow back to each one's rows."""
        given = [each for each in keras.tree.flatten(structure) if _is_traced(each)]
        carried = [getattr(each, name, None) for each in given for name in (MASK, LOGITS)]
        found = self._computed(
            tf.nest.flatten([*given, *filter(_is_traced, carried)], expand_composites=True)
        )

        def replaced(tensor: Any) -> Any:
            if not _is_traced(tensor):
                return tensor
            whole = tf.nest.map_structure(lambda each: found[each.ref()], tensor, expand_composites=True)
            for name in (MASK, LOGITS):
                if _is_traced(getattr(tensor, name, None)):
                    setattr(whole, name, found[getattr(tensor, name).ref()])
            return whole

        return keras.tree.map_structure(replaced, structure)

    def can_compute(self, tensor: Any) -> bool:
        try:
            self._plan([tensor])
        except Unsplittable:
            return False
        return True

    def _computed(self, tensors: list[Any]) -> dict[Any, Any]:
        """Exchanges the nearest rows and totals behind the tensors, and repeats on them what mixed them."""
        sources, operations = self._plan(tensors)
        found = {each.ref(): each for each in sources[Kind.SHARED]}
        found |= {each.ref(): self._count(each) for each in sources[Kind.COUNT]}
        if rows := sources[Kind.ROWS]:
            with self.trusted():
                wholes = self.collectives.all_gather(rows)
            for own, whole in zip(rows, wholes, strict=True):
                axes = ((Length(Symbol()),), *refilled(self.value(own).shape[1:]))
                found[own.ref()] = self.declare_shared(whole, axes)
        if totals := sources[Kind.TOTAL]:
            with self.trusted():
                sums = self.collectives.all_reduce(totals, [self.value(each).power for each in totals])
            for own, total in zip(totals, sums, strict=True):
                found[own.ref()] = self.declare_shared(total, self.value(own).axes)
        for operation in operations:
            outputs = repeated(operation, [found[each.ref()] for each in operation.inputs])
            for old, new in zip(operation.outputs, outputs, strict=True):
                found.setdefault(old.ref(), new)
        return found

    def _plan(self, tensors: list[Any]) -> tuple[dict[Kind, list[Any]], list[Any]]:
        sources: dict[Kind, list[Any]] = {kind: [] for kind in Kind}
        operations, seen, waiting = set(), set(), list(tensors)
        while waiting:
            tensor = waiting.pop()
            if tensor.ref() in seen:
                continue
            seen.add(tensor.ref())
            value = self.value(tensor)
            if _can_exchange(value):
                sources[value.kind].append(tensor)
                continue
            operation = tensor.op
            is_opaque = operation.type in (*CONTAINERS, "Placeholder") or not hasattr(
                tf.raw_ops, operation.type
            )
            # Repeated, a read could see a later value, and an operation would lose its custom gradient.
            if is_opaque or operation.op_def.is_stateful or _has_custom_gradient(operation):
                raise Unsplittable(value.mixing or f"{operation.type} at {operation.name!r}")
            operations.add(operation)
            waiting.extend(operation.inputs)
        return sources, [
            each for each in self.graph.get_operations() if each in operations
        ] if operations else []

    def _count(self, tensor: Any) -> Any:
        content: Any = self.value(tensor).content
        powers = [each.lengths.count(ROWS) if isinstance(each, Extent) else 0 for each in content.flat]
        exponent = tf.constant(np.reshape(powers, content.shape), tensor.dtype)
        own, total = (tf.cast(each, tensor.dtype) for each in (self._own_rows, self.collectives.part.total))
        return self.declare_shared(tensor // own**exponent * total**exponent)

    def _mark_metrics(self) -> None:
        """Tells the analysis which of the variables used so far hold only this worker's part of a metric."""
        handles = {id(variable.value.handle) for variable in self._metrics.summed}
        self.scope.given |= {
            inner.name: _METRIC_STATE for outer, inner in self.graph.captures if id(outer) in handles
        }


def _is_traced(value: Any) -> bool:
    return tf.is_symbolic_tensor(value) or isinstance(value, tf.RaggedTensor | tf.SparseTensor)


def _can_exchange(value: Value) -> bool:
    if value.mixing or value.is_local:
        return False
    if value.kind is Kind.COUNT:
        return value.content is not None
    return value.has_rows_first or value.kind in (Kind.SHARED, Kind.TOTAL)


def _has_custom_gradient(operation: Any) -> bool:
    return "_gradient_op_type" in operation.node_def.attr
