"""What a traced computation does with the row axis, which is a tensor's first if its length is open."""

import inspect
from collections.abc import Callable, Container, Iterable
from typing import Any

import tensorflow as tf

from tensorkiln.model.graphs import upstream

_UNCHANGING = {"Cast", "Identity", "Neg", "Reshape", "Squeeze", "ExpandDims"}
_PRODUCTS = {"Mul", "MulNoNan"}
_QUOTIENTS = {"RealDiv", "DivNoNan"}
_SUMS = {"AddV2", "Sub", "AddN", "Pack"}
_ALONG_THE_LAST_AXIS = {"Softmax", "LogSoftmax", "TopKV2"}
_OPAQUE = {
    *("If", "StatelessIf", "While", "StatelessWhile", "PartitionedCall", "StatefulPartitionedCall"),
    *("PyFunc", "PyFuncStateless", "EagerPyFunc", "IdentityN"),
}
_MAY_MIX = {
    "Transpose",
    "Einsum",
    "Cumsum",
    "Cumprod",
    "Roll",
    "ReverseV2",
    "Unique",
    "Tile",
    "GatherNd",
    *_OPAQUE,
}


def has_rows(tensor: Any) -> bool:
    return bool(tensor.shape.rank) and tensor.shape[0] is None


def growth(value: Any, means: Container[Any]) -> int | None:
    """0 if a value is a mean over rows or ignores them, 1 if it is a sum over them, and None if it is neither.

    `means` are operations that are known to give means. What a nested function gives is taken for one too.
    """
    if has_rows(value) and value.op not in means:
        return int(_reads_rows(value))  # Keras and gradient tapes both sum it
    known: dict[Any, tuple[bool, int] | None] = {}

    def kind(tensor: Any) -> tuple[bool, int] | None:
        """Whether it adds up the rows' values, and the power of the row count with which it grows."""
        if _is_mean(tensor, means):
            return True, 0
        if tensor.op not in known:
            known[tensor.op] = None if has_rows(tensor) else _kind(tensor.op, kind)
        return known[tensor.op]

    found = kind(value)
    if found and found[1] in (0, 1):
        return found[1]
    return None if _reads_rows(value) else 0


def _is_mean(tensor: Any, means: Container[Any]) -> bool:
    return tensor.op in means or (tensor.op.type in _OPAQUE and not has_rows(tensor))


def replayed(value: Any, means: Container[Any], substitute: Callable[[Any], Any]) -> Any:
    """Computes a value again, from substitutes for the nearest means and tensors with rows behind it."""
    again: dict[Any, Any] = {}

    def compute(tensor: Any) -> Any:
        if tensor.ref() not in again:
            operation = tensor.op
            if has_rows(tensor) or _is_mean(tensor, means):
                again[tensor.ref()] = substitute(tensor)
            else:
                inputs = [compute(each) for each in operation.inputs]
                is_same = all(new is old for new, old in zip(inputs, operation.inputs, strict=True))
                outputs = operation.outputs if is_same else _called(operation, inputs)
                again.update(zip((each.ref() for each in operation.outputs), outputs, strict=True))
        return again[tensor.ref()]

    return compute(value)


def may_mix_rows(result: Any, arguments: Iterable[Any]) -> bool:
    """Whether one row of `result` may depend on other rows of the arguments. In doubt, it may."""
    sources = {tensor.op for tensor in arguments}
    return any(map(_may_mix, upstream([result], sources.__contains__) - sources))


def _kind(operation: Any, kind: Callable[[Any], tuple[bool, int] | None]) -> tuple[bool, int] | None:
    name, inputs = operation.type, list(operation.inputs)
    if name in ("Sum", "Mean") and has_rows(inputs[0]):
        reads_rows = _reads_rows(inputs[0])
        return reads_rows, int(reads_rows and name == "Sum")
    if name == "Size" and has_rows(inputs[0]):
        return False, 1
    if name == "StridedSlice" and inputs[0].op.type == "Shape" and has_rows(inputs[0].op.inputs[0]):
        axis = tf.get_static_value(inputs[1])
        return None if axis is None or operation.outputs[0].shape.rank else (False, int(axis[0] == 0))
    if name in _SUMS:  # a total often starts from 0
        inputs = [each for each in inputs if not _is_zero(each)]
    kinds = [found for found in map(kind, inputs) if found]
    if len(kinds) < len(inputs):
        return None
    if all(found == (False, 0) for found in kinds):
        return False, 0
    if name in _UNCHANGING or name in ("Sum", "Mean"):
        return kinds[0]
    if name in _SUMS and len({power for _, power in kinds}) == 1:
        return any(adds for adds, _ in kinds), kinds[0][1]
    if name in _PRODUCTS and not (kinds[0][0] and kinds[1][0]):
        return kinds[0][0] or kinds[1][0], kinds[0][1] + kinds[1][1]
    if name in _QUOTIENTS and not kinds[1][0]:
        return kinds[0][0], kinds[0][1] - kinds[1][1]
    return None


def _reads_rows(tensor: Any) -> bool:
    """An open length need not be the rows': a mask may have picked from weights, or from a metric's state."""
    return any(op.type == "Placeholder" and has_rows(op.outputs[0]) for op in upstream([tensor]))


def _is_zero(tensor: Any) -> bool:
    return tensor.shape.rank == 0 and tf.get_static_value(tensor) == 0


def _called(operation: Any, inputs: list[Any]) -> list[Any]:
    """The same operation on other inputs, by way of its Python function, so that a gradient tape sees it."""
    function = getattr(tf.raw_ops, operation.type)
    keywords, inferred = {}, set()
    # Some inputs have another name in Python, but they come first and in order.
    for name, argument in zip(
        inspect.signature(function).parameters, operation.op_def.input_arg, strict=False
    ):
        inferred |= {argument.type_attr, argument.number_attr, argument.type_list_attr}
        if argument.number_attr or argument.type_list_attr:
            listed = operation.get_attr(argument.number_attr or argument.type_list_attr)
            count = listed if argument.number_attr else len(listed)
            keywords[name], inputs = inputs[:count], inputs[count:]
        else:
            keywords[name], *inputs = inputs
    for attribute in operation.op_def.attr:
        if attribute.name not in inferred:
            keywords[attribute.name] = operation.get_attr(attribute.name)
    return tf.nest.flatten(function(**keywords))


def _may_mix(operation: Any) -> bool:
    name, inputs, output = operation.type, list(operation.inputs), operation.outputs[0]
    if name == "Cast" and inputs[0].shape.rank == 0 and output.dtype.is_floating:
        return tf.get_static_value(inputs[0]) is None  # such as the row count
    if name == "Range" or (name in _MAY_MIX and any(map(has_rows, inputs))):
        return tf.get_static_value(output) is None
    if not any(map(has_rows, inputs)) or name in ("Shape", "Rank"):
        return False
    if not has_rows(output):
        return True
    if name in _ALONG_THE_LAST_AXIS:
        return inputs[0].shape.rank == 1
    if name == "StridedSlice":
        whole = operation.get_attr("begin_mask") & operation.get_attr("end_mask")
        steps = tf.get_static_value(inputs[3])
        return not (whole | operation.get_attr("ellipsis_mask")) & 1 or steps is None or steps[0] != 1
    if name in ("Sum", "Mean", "Max", "Min", "Prod", "ConcatV2", "GatherV2"):
        axes = tf.get_static_value(inputs[-1])
        return axes is None or bool((axes % (inputs[0].shape.rank or 1) == 0).any())
    if name in ("MatMul", "BatchMatMulV2") and output.shape.rank == 2:
        return has_rows(inputs[1])
    return False
