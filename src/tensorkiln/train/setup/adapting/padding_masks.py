"""Follows the padding of list columns through a traced graph, to tell it from data at a layer's input."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import tensorflow as tf

from tensorkiln.data.columns.convert import ColumnSpec, to_numpy
from tensorkiln.model.graphs import upstream

_ELEMENTWISE = """
    Abs Acos Acosh Add AddN AddV2 Asin Asinh AsString Atan Atan2 Atanh BiasAdd BitwiseAnd BitwiseOr BitwiseXor
    Bucketize Cast Ceil CheckNumerics ClipByValue Cos Cosh Div DivNoNan Elu EnsureShape Equal Erf Exp Expm1
    Floor FloorDiv FloorMod Greater GreaterEqual Identity IsFinite IsInf IsNan LeakyRelu LeftShift Less
    LessEqual Log Log1p LogicalAnd LogicalNot LogicalOr LookupTableFindV2 Maximum Minimum Mod Mul MulNoNan Neg
    NotEqual OnesLike Pow RealDiv Reciprocal RegexFullMatch RegexReplace Relu Relu6 RightShift Rint Round Rsqrt
    SelectV2 Selu Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Square SquaredDifference StaticRegexFullMatch
    StaticRegexReplace StopGradient StringJoin StringLength StringLower StringStrip StringToHashBucket
    StringToHashBucketFast StringToHashBucketStrong StringToNumber StringUpper Sub Substr Tan Tanh TruncateDiv
    TruncateMod Xdivy Xlog1py Xlogy ZerosLike
"""
_MOVING = """
    BroadcastTo ConcatV2 ExpandDims Pack Pad Reshape ReverseV2 Roll Slice Split SplitV Squeeze StridedSlice Tile
    Transpose Unpack
"""
_SUMMARISING = """
    All Any ArgMax ArgMin BatchMatMulV2 DenseBincount EuclideanNorm MatMul Max Mean Min Prod RaggedBincount Rank
    ReduceJoin Shape Size SparseBincount Sum Where
"""
_KINDS = {
    name: kind
    for kind, names in {"elementwise": _ELEMENTWISE, "moving": _MOVING, "summarising": _SUMMARISING}.items()
    for name in names.split()
}


@dataclass(frozen=True)
class PaddingMask:
    """Tracks where one tensor holds padding."""

    mask: Any = None
    """True where the value stands for padding. None if no value does."""
    is_summarised: bool = False
    """Whether values were computed from whole lists, as a sum or a length is."""
    lost_in: str | None = None
    """The operation beyond which padding cannot be told from data."""


def padding_mask(column: pa.Array, spec: ColumnSpec) -> np.ndarray:
    """True where `to_numpy` pads the column."""
    spec = dataclasses.replace(spec, marked=False)
    other: Any = int(not spec.pad)
    if isinstance(spec.pad, str | bytes):
        other = "" if spec.pad else "?"
    return np.not_equal(to_numpy(column, spec), to_numpy(column, dataclasses.replace(spec, pad=other)))


def follow_padding(tensor: Any, masks: Mapping[Any, Any]) -> PaddingMask:
    """Adds the operations that compute `tensor`'s mask. `masks` holds the columns', by their tensors' `ref()`."""
    known = {reference: PaddingMask(mask) for reference, mask in masks.items()}
    behind = upstream([tensor])
    for operation in tensor.graph.get_operations():
        if operation in behind and any(each.ref() in known for each in operation.inputs):
            inputs = [known.get(each.ref(), PaddingMask()) for each in operation.inputs]
            for output, padding in zip(operation.outputs, _through(operation, inputs), strict=True):
                known[output.ref()] = padding
    return known.get(tensor.ref(), PaddingMask())


def _through(operation: Any, inputs: list[PaddingMask]) -> list[PaddingMask]:
    kind, outputs = _KINDS.get(operation.type), operation.outputs
    values = _value_inputs(operation) if kind == "moving" else range(len(inputs))
    # A new shape, or a choice of places, leaves the values as they are, wherever it comes from.
    if operation.type == "Reshape" or (
        operation.type == "GatherNd" and operation.inputs[1].op.type == "Where"
    ):
        inputs = [inputs[0], PaddingMask()]
    is_summarised = any(each.is_summarised for each in inputs)
    lost_in = next((each.lost_in for each in inputs if each.lost_in), None)
    masks = [each.mask for each in inputs]
    if kind == "summarising":
        return [PaddingMask(None, True)] * len(outputs)
    if lost_in or all(mask is None for mask in masks):
        return [PaddingMask(None, is_summarised, lost_in)] * len(outputs)
    if kind == "elementwise":
        found = [_union(masks, outputs[0])]
    elif kind == "moving" and all(mask is None or n in values for n, mask in enumerate(masks)):
        found = _moved(operation, {n: masks[n] for n in values})
    elif (selected := _selected(operation, masks)) is not None:
        found = [selected]
    else:
        return [PaddingMask(None, is_summarised, operation.type)] * len(outputs)
    return [PaddingMask(mask, is_summarised) for mask in found]


def _union(masks: Iterable[Any], like: Any) -> Any:
    either = functools.reduce(tf.logical_or, [mask for mask in masks if mask is not None])
    return tf.broadcast_to(either, tf.shape(like))


def _value_inputs(operation: Any) -> list[int]:
    """The inputs that an operation moves, as opposed to those that say where to."""
    count = len(operation.inputs)
    return {"ConcatV2": [*range(count - 1)], "Pack": [*range(count)], "Split": [1]}.get(operation.type, [0])


def _moved(operation: Any, masks: Mapping[int, Any]) -> list[Any]:
    """Repeats the operation on the masks of its values."""
    inputs = list(operation.inputs)
    for number, mask in masks.items():
        inputs[number] = tf.zeros(tf.shape(inputs[number]), tf.bool) if mask is None else mask
    attributes = dict(operation.node_def.attr) | {"T": tf.compat.v1.AttrValue(type=tf.bool.as_datatype_enum)}
    return operation.graph.create_op(operation.type, inputs, attrs=attributes).outputs


def _selected(operation: Any, masks: list[Any]) -> Any:
    """The mask of what is picked from padded values, or by padded indices. None for other operations."""
    output = operation.outputs[0]
    if operation.type == "OneHot" and operation.get_attr("axis") in (-1, operation.inputs[0].shape.rank):
        return None if masks[0] is None else _union([masks[0][..., None]], output)
    if operation.type == "GatherNd" and masks[1] is None:
        return tf.gather_nd(masks[0], operation.inputs[1])
    if operation.type not in ("GatherV2", "ResourceGather"):
        return None
    axis = tf.get_static_value(operation.inputs[2]) if operation.type == "GatherV2" else 0
    indices, batch_axes = operation.inputs[1], operation.get_attr("batch_dims")
    if masks[1] is None:
        return tf.gather(masks[0], indices, axis=operation.inputs[2], batch_dims=batch_axes)
    if masks[0] is None and axis == 0 and not batch_axes and output.shape.rank is not None:
        return _union([masks[1][(..., *[None] * (output.shape.rank - indices.shape.rank))]], output)
    return None
