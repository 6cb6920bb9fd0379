"""Finds the columns that a subclassed model looks up by name, by calling a spare copy of it."""

import contextlib
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from tensorkiln.data.convert import ColumnSpec
from tensorkiln.data.nesting import STRING
from tensorkiln.model.layers import is_unadapted, watching_adaptables
from tensorkiln.train.adapt import give_stand_in


class _Probe(dict[str, Any]):
    """Holds the offered columns. The label and the weight are there only for a model that asks for them by name."""

    def __init__(self, columns: Mapping[str, Any], offered: list[str]) -> None:
        super().__init__({name: columns[name] for name in offered})
        self._columns = columns
        self.read: dict[str, None] = {}
        self.was_walked = False

    def __getitem__(self, key: str) -> Any:
        if isinstance(key, str):
            self.read[key] = None
        return self._columns[key]

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def values(self) -> Any:
        self.was_walked = True
        return super().values()

    def items(self) -> Any:
        self.was_walked = True
        return super().items()


def keys_read(spare: Any, available: Mapping[str, ColumnSpec], offered: list[str]) -> list[str]:
    """Empty for a model that takes one tensor. A model that walks over its dict gets all that are `offered`."""

    def zeros(spec: ColumnSpec) -> Any:
        dtype = "int64" if spec.dtype.startswith("int") else STRING if spec.dtype == STRING else "float32"
        return tf.zeros([1, *(size or 1 for size in spec.shape)], dtype)

    def adapted(layer: Any, inputs: Any, proceed: Any) -> Any:
        if is_unadapted(layer):
            give_stand_in(layer)
        return proceed()

    columns = {name: zeros(spec) for name, spec in available.items()}
    probe = _Probe(columns, offered)
    with contextlib.suppress(Exception):  # a model that takes one tensor fails here, having read no key
        if not spare.built:
            spare.build({name: tuple(tensor.shape) for name, tensor in columns.items()})
    with contextlib.suppress(Exception), watching_adaptables(adapted):
        spare.call(probe)
        if probe.was_walked:
            probe.read |= dict.fromkeys(offered)
    return list(probe.read)
