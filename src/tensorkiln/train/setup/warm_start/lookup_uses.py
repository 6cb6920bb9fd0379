"""Follows each lookup's output through the traced model, to the weights that have a row for each token."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import keras
import tensorflow as tf
from keras import layers

from tensorkiln.errors import ModelError
from tensorkiln.model.graphs import trace, upstream
from tensorkiln.model.keras_hooks import LOOKUPS, NORMALISING, hooked
from tensorkiln.model.layers import watching_adaptables

_SAME_VALUES = {"Identity", "Cast", "EnsureShape"}
_RESHAPING = {"Reshape", "Squeeze", "ExpandDims"}
_KEEPS_INDICES = _SAME_VALUES | _RESHAPING | {"StridedSlice", "Slice", "Transpose", "Tile", "GatherV2"}
_KEEPS_COLUMNS = _SAME_VALUES | {"Log", "Log1p", "Sqrt", "Tanh", "Sigmoid", "Relu", "Sign", "ClipByValue"}
_SCALING = {"Mul", "RealDiv", "DivNoNan", "AddV2", "Sub", "Minimum", "Maximum"}
_HIDES_VALUES = {"Shape", "NotEqual"}  # a mask is `indices != 0`


class RowRange(NamedTuple):
    """Neighbouring rows of a weight. Row i is for the lookup's index i, if there is a lookup."""

    lookup: Any
    size: int
    encoder: Any = None
    """The layer that gave each index a column, if one did: the lookup itself, or a CategoryEncoding."""


@dataclass(frozen=True)
class TableUse:
    """One call of a layer whose `weights` have a row for each index or each column of its input."""

    layer: Any
    weights: list[Any]
    blocks: list[RowRange]


@dataclass
class LookupUses:
    readers: list[TableUse] = field(default_factory=list)
    limits: list[tuple[Any, Any, int]] = field(default_factory=list)
    """Each lookup with a layer that takes only so many of its indices."""
    followed: set[int] = field(default_factory=set)
    """The ids of the lookups whose output reaches nothing but the readers."""

    def readers_of(self, lookup: Any) -> list[TableUse]:
        return [each for each in self.readers if any(block.lookup is lookup for block in each.blocks)]

    def encodings_of(self, lookup: Any) -> dict[str, Any]:
        """Returns the widths of a lookup's encodings, which a later warm start must know to find its rows."""
        limits = [(layer, size) for source, layer, size in self.limits if source is lookup]
        widths = {layer.name: size for layer, size in limits if isinstance(layer, layers.CategoryEncoding)}
        return {"encodings": widths} if widths else {}

    def owns_its_rows(self, lookup: Any) -> bool:
        """Whether all rows for the lookup's tokens are known, and stand for nothing else."""
        return id(lookup) in self.followed and all(
            other.blocks == reader.blocks
            for reader in self.readers_of(lookup)
            for other in self.readers
            if other.layer is reader.layer
        )

    def require_room(self) -> None:
        """Raises if a lookup has more tokens than its reader has room for. A GPU would silently give zeros."""
        for lookup, layer, room in self.limits:
            if isinstance(layer, layers.Embedding) and lookup.vocabulary_size() > room:
                raise ModelError(
                    f"Layer {lookup.name!r} has {lookup.vocabulary_size():,} tokens, but Embedding "
                    f"{layer.name!r} has room for {room:,}. Give the lookup max_tokens=N and the Embedding "
                    "input_dim=N: vocabulary_size() is not known yet when `build` runs."
                )


def lookup_uses(forward: Callable[[Any], Any], signature: Any) -> LookupUses:
    found = []

    def look(arrays: Any) -> None:
        follower = _Follower()
        with watching_adaptables(follower.on_adaptable), hooked("index_reader", follower.on_call):
            outputs = forward(arrays)
        found.append(follower.uses(outputs))

    trace(look, signature)
    return found[-1]


class _Follower:
    def __init__(self) -> None:
        self._uses = LookupUses()
        self._lookups: dict[Any, Any] = {}
        """By the operations that give their outputs."""
        self._indices: dict[Any, Any] = {}
        self._columns: dict[Any, list[RowRange]] = {}
        self._ends: set[Any] = set()
        """The readers' outputs, which stay the same if rows move with their tokens."""
        self._unknown: list[Any] = []
        """Tensors that reach a reader in a way that is not followed."""

    def uses(self, outputs: Any) -> LookupUses:
        tensors = [each for each in _parts([outputs, self._unknown]) if tf.is_symbolic_tensor(each)]
        behind = upstream(tensors, lambda op: op in self._ends or op.type in _HIDES_VALUES)
        graph = tf.compat.v1.get_default_graph()
        lost = {id(layer) for op, layer in self._lookups.items() if op in behind or op.graph is not graph}
        self._uses.followed = set(map(id, self._lookups.values())) - lost
        return self._uses

    def on_adaptable(self, layer: Any, inputs: Any, proceed: Any) -> Any:
        output = proceed()
        if not isinstance(layer, LOOKUPS):
            return output
        output = tf.nest.map_structure(tf.identity, output, expand_composites=True)
        self._lookups[_key(output).op] = layer
        if layer.get_config()["output_mode"] == "int":
            self._indices[_key(output).op] = layer
        elif output.shape[-1] is not None:
            self._columns[_key(output).op] = [RowRange(layer, output.shape[-1], layer)]
        return output

    def on_call(self, original: Any, layer: Any, *arguments: Any, **keywords: Any) -> Any:
        output = original(layer, *arguments, **keywords)
        inputs, *others = [*arguments, *keywords.values()]
        self._unknown += others
        if not tf.is_symbolic_tensor(_key(inputs)):
            return output
        if isinstance(layer, layers.Embedding | layers.CategoryEncoding):
            self._read_indices(layer, inputs, output)
        elif inputs.shape.rank and inputs.shape[-1] is not None:
            self._read_columns(layer, inputs, output)
        return output

    def _read_indices(self, layer: Any, inputs: Any, output: Any) -> None:
        sources = self._sources(_key(inputs))
        size = layer.input_dim if isinstance(layer, layers.Embedding) else layer.num_tokens
        if len(sources) == 1 and sources[0] is not None:
            self._uses.limits.append((sources[0], layer, size))
        if isinstance(layer, layers.Embedding):
            weights = [weight for weight in layer.weights if weight.name != "lora_embeddings_b"]
            self._uses.readers += [TableUse(layer, weights, [RowRange(source, size)]) for source in sources]
            self._ends.add(_key(output).op)
        elif len(sources) == 1:
            self._columns[_key(output).op] = [RowRange(sources[0], size, layer)]

    def _read_columns(self, layer: Any, inputs: Any, output: Any) -> None:
        if isinstance(layer, NORMALISING):
            if keras.tree.flatten(layer.axis) not in ([], [-1], [inputs.shape.rank - 1]):
                return
            weights = [weight for weight in layer.weights if weight.ndim]
            blocks = self._columns[_key(output).op] = self._blocks(inputs)
        elif isinstance(layer, layers.Conv1D) and (layer.groups, layer.data_format) != (1, "channels_last"):
            return
        else:
            weights = [weight for weight in layer.weights if weight.name in ("kernel", "lora_kernel_a")]
            blocks = self._blocks(inputs)
            self._ends.update(each.op for each in _parts(output))
        self._uses.readers.append(TableUse(layer, weights, blocks))

    def _sources(self, tensor: Any) -> list[Any]:
        """The lookups whose indices a tensor holds, and None if it holds other values."""
        operation, inputs = tensor.op, list(tensor.op.inputs)
        if operation in self._indices:
            return [self._indices[operation]]
        if operation.type in _KEEPS_INDICES:
            self._unknown += inputs[1:]
            return self._sources(inputs[0])
        if operation.type == "SelectV2" and inputs[2].op.type == "Const":  # as where padding is dropped
            self._unknown.append(inputs[0])
            return self._sources(inputs[1])
        if operation.type in ("ConcatV2", "Pack"):
            parts = inputs[:-1] if operation.type == "ConcatV2" else inputs
            return list({id(source): source for part in parts for source in self._sources(part)}.values())
        self._unknown.append(tensor)
        return [None]

    def _blocks(self, tensor: Any) -> list[RowRange]:
        """What the columns along a tensor's last axis stand for."""
        blocks = self._columns.get(_key(tensor).op)
        if blocks is None and isinstance(tensor, tf.Tensor):
            blocks = self._blocks_behind(tensor)
        if blocks is None:
            self._unknown.append(tensor)
            return [RowRange(None, tensor.shape[-1])]
        return blocks

    def _blocks_behind(self, tensor: Any) -> list[RowRange] | None:
        kind, inputs, width = tensor.op.type, list(tensor.op.inputs), tensor.shape[-1]
        widths = [
            each.shape[-1] if each.shape.rank else 1 if each.shape.rank == 0 else None for each in inputs
        ]
        if kind == "ConcatV2":
            is_last = tf.get_static_value(inputs[-1]) in (-1, tensor.shape.rank - 1)
            parts = inputs[:-1] if is_last and None not in widths else []
            return [block for part in parts for block in self._blocks(part)] or None
        if kind in _SCALING and widths == [1, width]:
            inputs, widths = inputs[::-1], widths[::-1]
        if not inputs or not inputs[0].shape.rank or not widths[0]:
            return None
        if kind in ("Sum", "Mean", "Max"):
            axes = tf.get_static_value(inputs[1])
            keeps = axes is not None and not {-1, inputs[0].shape.rank - 1} & set(axes.flat)
        elif kind in _RESHAPING:
            keeps = width % widths[0] == 0
        else:
            keeps = kind in _KEEPS_COLUMNS | _SCALING and widths == [width, *[1] * len(inputs[1:])]
        if not keeps:
            return None
        self._unknown += inputs[1:]
        return self._blocks(inputs[0]) * (width // widths[0])


def _parts(structure: Any) -> list[Any]:
    return tf.nest.flatten(structure, expand_composites=True)


def _key(tensor: Any) -> Any:
    """The tensor itself, a ragged one's values, or a sparse one's indices."""
    return _parts(tensor)[0]
