"""Finds the lookups whose ids follow from the batch alone, so that one exchange can fetch the rows of them all."""

import contextlib
import re
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tensorkiln.layers.sharding import LOOK_UP, outline_of_rows, using
from tensorkiln.model.graphs import all_nodes, repeated, trace, upstream
from tensorkiln.model.keras_hooks import hooked

_READS_TABLE = ("LookupTableFindV2", "LookupTableSizeV2")
_CHANGES_TABLE = re.compile(r"LookupTable(Insert|Remove|Import)\w*")


class _ReachedUpdate(BaseException):
    """Ends a trace at the first update. Keras would rewrap an Exception."""


class EarlyIds:
    """Traces a step once for a look. The real trace then repeats, before all else, the operations behind the ids."""

    def __init__(self, run: Callable[[Any], Any], tensors: Any) -> None:
        self._tensors = tf.nest.flatten(tensors)
        self._keys: dict[Any, int] = {}
        self._numbers: dict[Any, int] = {}
        lookups: list[tuple[Any, Any]] = []

        def note(layer: Any, ids: Any) -> Any:
            lookups.append((layer, ids))
            return outline_of_rows(layer, ids)

        def look(placeholders: Any) -> None:
            lookups.clear()
            self._placeholders = tf.nest.flatten(placeholders)
            with using(LOOK_UP, note), hooked("tape_gradient", _stop), contextlib.suppress(_ReachedUpdate):
                run(placeholders)

        traced = trace(look, tf.nest.map_structure(tf.TensorSpec.from_tensor, tensors))
        self._graph = traced.graph
        self._has_fixed_tables = not any(_CHANGES_TABLE.fullmatch(node.op) for node in all_nodes(traced))
        self._lookups = [(layer, ids) for layer, ids in lookups if self._is_early(ids)]

    def computed(self) -> list[tuple[Any, Any]]:
        """Computes the ids in the graph that is being traced. Returns each lookup's layer and ids."""
        pairs = [*zip(self._tensors, self._placeholders, strict=True), *self._graph.captures]
        found = {inner.ref(): outer for outer, inner in pairs}
        needed = upstream(ids for _, ids in self._lookups)
        for operation in self._graph.get_operations():
            if operation in needed and operation.type != "Placeholder":
                outputs = repeated(operation, [found[each.ref()] for each in operation.inputs])
                found |= {old.ref(): new for old, new in zip(operation.outputs, outputs, strict=True)}
        return [(layer, found[ids.ref()]) for layer, ids in self._lookups]

    def key(self, tensor: Any) -> tuple[int, int]:
        """Is equal for two tensors of a graph only if the same operations make both from the same inputs."""
        waiting = [tensor.op]
        while waiting:
            operation = waiting[-1]
            inputs = list(operation.inputs) if self._can_repeat(operation) else None
            if unknown := [each.op for each in inputs or () if each.op not in self._keys]:
                waiting += unknown
                continue
            description: Any = waiting.pop()
            if inputs is not None:
                attributes = operation.node_def.attr
                description = (
                    operation.type,
                    *(attributes[each.name].SerializeToString() for each in operation.op_def.attr),
                    *((self._keys[each.op], each.value_index) for each in inputs),
                )
            self._keys[operation] = self._numbers.setdefault(description, len(self._numbers))
        return self._keys[tensor.op], tensor.value_index

    def _is_early(self, ids: Any) -> bool:
        if not tf.is_symbolic_tensor(ids) or ids.graph is not self._graph:
            return False
        return all(each.type == "Placeholder" or self._can_repeat(each) for each in upstream([ids]))

    def _can_repeat(self, operation: Any) -> bool:
        if operation.type in _READS_TABLE:
            return self._has_fixed_tables
        has_body = any("func" in each.type for each in operation.op_def.attr)
        is_plain = operation.type != "Placeholder" and "PyFunc" not in operation.type
        return (
            is_plain
            and hasattr(tf.raw_ops, operation.type)
            and not (has_body or operation.op_def.is_stateful)
        )


def _stop(*arguments: Any, **keywords: Any) -> None:
    raise _ReachedUpdate
