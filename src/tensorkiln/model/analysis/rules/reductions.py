"""Rules for operations that combine items along axes: reductions, products of matrices, softmax and sorting."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from tensorkiln.model.analysis.axes import ROWS, Length, entries_in, leaks_of, lengths_in, refilled
from tensorkiln.model.analysis.call import Call, Labels, Rule, common
from tensorkiln.model.analysis.rules.elementwise import is_far_below, is_number, is_zero
from tensorkiln.model.analysis.values import Kind, Unproven, Value

_ON_MATRICES = """
    Cholesky Eig FFT2D IFFT2D IRFFT2D LogMatrixDeterminant MatrixBandPart MatrixDeterminant MatrixDiagPartV3
    MatrixInverse Qr RFFT2D SelfAdjointEigV2 Svd
"""
_NEUTRAL: dict[str, Callable[[Any], bool]] = {
    "Sum": is_zero,
    "Any": is_zero,
    "EuclideanNorm": is_zero,
    "All": lambda fill: is_number(fill) and bool(fill),
    "Prod": lambda fill: is_number(fill) and bool(fill == 1),
    "Max": lambda fill: is_number(fill) and bool(fill <= -1e9),
    "Min": lambda fill: is_number(fill) and bool(fill >= 1e9),
    **dict.fromkeys(["Mean", "ReduceJoin"], lambda fill: False),
}
"""For each reduction, whether padding of this value leaves its result as it is."""


def _zero(fills: list[Any]) -> Any:
    return next(filter(is_zero, fills), None)


def _reduce(call: Call) -> Value:
    op = call.node.op
    adds = op == "Sum" or (op == "Mean" and call.node.dtype().is_floating)
    is_total = adds and call.inputs[0].kind is Kind.TOTAL
    value = call.inputs[0] if is_total else call.operand(0)
    call.unclaimed.discard(0)
    axes, labels = call.axes(1, value.rank), range(value.rank)
    keeps = call.node.attribute("keep_dims").b
    result = call.combine(
        [(value, labels)],
        [n for n in labels if n not in axes],
        common if op in ("Max", "Min", "Any", "All", "Mean") else _zero,
        ignores=lambda fills: _NEUTRAL[op](fills[0]),
        adds=adds,
    )
    if op == "Mean":
        call.consume(*((Length(each),) for each in entries_in(value.shape[n] for n in axes)))
    if keeps:
        kept = iter(result.shape)
        result = replace(result, axes=tuple(() if n in axes else next(kept) for n in labels))
    if is_total:
        return replace(result, kind=Kind.TOTAL, power=value.power)
    return replace(result, power=int(op == "Mean" and result.kind is Kind.TOTAL))


def _drop_axis(call: Call) -> Value:
    value = call.operand(0)
    labels, axes = range(value.rank), call.axes(1, value.rank)
    return call.combine([(value, labels)], [n for n in labels if n not in axes])


def _contract(call: Call, labels: list[Labels], result: Labels) -> Value:
    if any(len(set(each)) < len(each) for each in (*labels, result)):
        raise Unproven
    operands = [(call.operand(n), each) for n, each in enumerate(labels)]
    return call.combine(operands, result, _zero, ignores=lambda fills: any(map(is_zero, fills)), adds=True)


def _matmul(call: Call) -> Value:
    flags = ("transpose_a", "transpose_b") if call.node.op == "MatMul" else ("adj_x", "adj_y")
    first, second = (value.rank - 2 for value in call.inputs)
    labels: list[Labels] = [
        [*range(-rank, 0), *(inner[::-1] if call.node.attribute(flag).b else inner)]
        for rank, inner, flag in [(first, "ik", flags[0]), (second, "kj", flags[1])]
    ]
    return _contract(call, labels, [*range(-max(first, second), 0), "i", "j"])


def _einsum(call: Call) -> Value:
    terms, _, result = call.node.attribute("equation").s.decode().partition("->")

    def labelled(term: str, unnamed: int) -> Labels:
        before, dots, after = term.partition("...")
        return [*before, *(range(-unnamed, 0) if dots else ()), *after]

    pairs = list(zip(terms.split(","), call.inputs, strict=True))
    counts = [value.rank - len(term.replace(".", "")) for term, value in pairs]
    labels = [labelled(term, count) for (term, _), count in zip(pairs, counts, strict=True)]
    return _contract(call, labels, labelled(result, max(counts)))


def _softmax(call: Call) -> Value:
    """Handles softmax. Over nothing but padding it is uniform, so padding gets no weight only where an item is real.

    Self-attention is such a case: an item that is not masked itself has at least itself to attend to.
    """
    value = call.operand(0)
    kept = range(value.rank - 1)
    call.combine([(value, range(value.rank))], kept, ignores=lambda fills: is_far_below(fills[0]))
    *others, last = value.shape
    is_masked = all(is_far_below(each.fill) for each in lengths_in(value.axes) if (each,) == last)
    call.leaks |= {symbol.if_empty: reason for symbol, reason in leaks_of([last], str(call.node)).items()}
    is_weightless = call.node.op == "Softmax" and is_masked and last in others
    zero = np.zeros((), call.node.dtype().as_numpy_dtype) if is_weightless else None
    return Value(value.kind, (*refilled(others), *refilled([last], zero)))


def _scan(call: Call) -> Value:
    """Handles cumulative operations. Padding comes last, so a forward scan meets it after the real items."""
    value = call.operand(0)
    axis = value.shape[call.axes(1, value.rank)[0]]
    if call.node.attribute("reverse").b or len(axis) > 1 or ROWS in axis:
        call.consume(axis)
    return Value(value.kind, refilled(value.shape))


def _top_k(call: Call) -> list[Value]:
    value = call.operand(0)
    return [call.along(value, [value.rank - 1], output=n) for n in range(2)]


def _by_class(call: Call) -> list[Value]:
    """Handles scores as (row, class) with labels as (row) or the same. Gives a value a row, and a gradient."""
    operands = [(call.operand(n), "rc"[: call.inputs[n].rank]) for n in range(2)]
    return [call.combine(operands, "r"), call.combine(operands, "rC", output=1)]


def _search(call: Call) -> Value:
    return call.combine([(call.operand(0), "rs"), (call.operand(1), "rv")], "rv", broadcasts=False)


def _solve(call: Call) -> Value:
    matrices, sides = call.operand(0), call.operand(1)
    first, second = range(2 - matrices.rank, 0), range(2 - sides.rank, 0)
    operands: list[tuple[Value, Labels]] = [(matrices, [*first, "i", "j"]), (sides, [*second, "k", "n"])]
    return call.combine(operands, [*max(first, second, key=len), "m", "n"])


def _last_axes(count: int) -> Rule:
    """Makes the rule of an operation on each vector or matrix of its first input."""

    def rule(call: Call) -> list[Value]:
        value, results = call.operand(0), []
        for output in range(call.node.output_starts[""]):
            shape = call.node.shape(output)
            if shape is None or value.rank < count:
                raise Unproven
            kept = value.rank - count
            if len(shape) < kept or shape == (0,):  # a result that was not asked for
                results.append(call.scope.mixed(call.node, call.inputs))
                continue
            labels = [n if n < kept else ("new", n) for n in range(len(shape))]
            results.append(call.combine([(value, range(value.rank))], labels, output=output))
        return results

    return rule


RULES: dict[str, Rule] = {
    **dict.fromkeys(_NEUTRAL, _reduce),
    **dict.fromkeys(["ArgMax", "ArgMin"], _drop_axis),
    **dict.fromkeys(["MatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3"], _matmul),
    **dict.fromkeys(["Softmax", "LogSoftmax"], _softmax),
    **dict.fromkeys(["Cumsum", "Cumprod", "CumulativeLogsumexp"], _scan),
    **dict.fromkeys(
        ["SoftmaxCrossEntropyWithLogits", "SparseSoftmaxCrossEntropyWithLogits", "InTopKV2"], _by_class
    ),
    **dict.fromkeys(["FFT", "IFFT", "RFFT", "IRFFT", "NthElement", "MatrixDiagV3"], _last_axes(1)),
    **dict.fromkeys(_ON_MATRICES.split(), _last_axes(2)),
    **dict.fromkeys(["MatrixSolve", "MatrixTriangularSolve"], _solve),
    **dict.fromkeys(["LowerBound", "UpperBound"], _search),
    "Einsum": _einsum,
    "TopKV2": _top_k,
}
