"""Rules for operations that work item by item, with broadcasting."""

from dataclasses import replace
from typing import Any

import numpy as np

from tensorkiln.model.analysis.call import Call, Labels, Rule
from tensorkiln.model.analysis.folding import fold
from tensorkiln.model.analysis.nodes import GraphNode
from tensorkiln.model.analysis.values import Kind, Unproven, Value

_OPERATIONS = """
    Abs Acos Acosh Add AddN AddV2 AsString Asin Asinh Atan Atan2 Atanh BitwiseAnd BitwiseOr BitwiseXor Bucketize Cast
    Ceil CheckNumerics ClipByValue Complex ComplexAbs Cos Cosh Digamma Div DivNoNan Elu EnsureShape Equal Erf Erfc
    Erfinv Exp Expm1 FakeQuantWithMinMaxArgs Floor FloorDiv FloorMod Greater GreaterEqual Identity Imag Inv Invert
    IsFinite IsInf IsNan LeakyRelu LeftShift Less LessEqual Lgamma Log Log1p LogicalAnd LogicalNot LogicalOr Maximum
    Minimum Mod Mul MulNoNan Ndtri Neg NotEqual OnesLike PlaceholderWithDefault Pow PreventGradient Real RealDiv
    Reciprocal RegexFullMatch RegexReplace Relu Relu6 RightShift Rint Round Rsqrt SelectV2 Selu Sigmoid Sign Sin Sinh
    Snapshot Softplus Softsign Sqrt Square SquaredDifference StaticRegexFullMatch StaticRegexReplace StopGradient
    StringJoin StringLength StringLower StringStrip StringToHashBucket StringToHashBucketFast
    StringToHashBucketStrong StringToNumber StringUpper Sub Substr Tan Tanh TruncateDiv TruncateMod Xdivy Xlog1py
    Xlogy ZerosLike DecodeBase64 EncodeBase64 UnicodeTranscode Angle BesselI0 BesselI1 Betainc Conj Igamma Igammac
    NextAfter Polygamma Zeta FakeQuantWithMinMaxVars UnicodeScript
"""
_LINEAR = {"Identity", "StopGradient", "Neg", "Snapshot", "EnsureShape"}
_SUMS = {"Add", "AddV2", "AddN", "Sub"}
_PRODUCTS = {"Mul", "MulNoNan"}
_QUOTIENTS = {"RealDiv", "DivNoNan"}

FAR_BELOW = object()
"""The fill of scores to which a large negative number was added. A softmax gives them no weight."""


def is_far_below(fill: Any) -> bool:
    return fill is FAR_BELOW or (is_number(fill) and fill <= -1e4)


def is_number(fill: Any) -> bool:
    return isinstance(fill, np.ndarray) and fill.dtype != object


def is_zero(fill: Any) -> bool:
    return is_number(fill) and bool(fill == 0)


def broadcast(values: list[Value]) -> tuple[list[tuple[Value, Labels]], Labels]:
    rank = max(value.rank for value in values)
    return [(value, range(rank - value.rank, rank)) for value in values], range(rank)


def _elementwise(call: Call) -> Value:
    if any(value.kind in (Kind.TOTAL, Kind.COUNT) for value in call.inputs):
        return _of_totals(call)
    values = [call.operand(n) for n in range(len(call.inputs))]
    if call.node.op in ("ZerosLike", "OnesLike"):
        call.handled(0)
    operands, labels = broadcast(values)
    return call.combine(operands, labels, lambda fills: _fill(call.node, fills))


def _fill(node: GraphNode, fills: list[Any]) -> Any:
    """Works out the result's value in the padding, for known masks. Whatever is masked is taken to be finite."""
    op = node.op
    if all(isinstance(fill, np.ndarray) for fill in fills) and (folded := fold(node, fills)):
        return folded[0]
    if op in ("Select", "SelectV2") and is_number(fills[0]):
        return fills[1] if fills[0] else fills[2]
    if op in (*_PRODUCTS, "LogicalAnd"):
        return next(filter(is_zero, fills), None)
    if op in _QUOTIENTS and is_zero(fills[0]):
        return fills[0]
    if op == "LogicalOr":
        return next((fill for fill in fills if is_number(fill) and fill), None)
    if op in ("ZerosLike", "OnesLike") and node.dtype().is_numeric | node.dtype().is_bool:
        return np.asarray(op == "OnesLike", node.dtype().as_numpy_dtype)
    is_lowered = op in ("Add", "AddV2", "Identity") and any(map(is_far_below, fills))
    return FAR_BELOW if is_lowered or (op == "Sub" and is_number(fills[1]) and fills[1] >= 1e4) else None


def _of_totals(call: Call) -> Value:
    """Handles totals and counts. Only what is linear in a total is still one."""
    node, values = call.node, call.inputs
    if any(value.kind is Kind.ROWS or (value.kind is Kind.COUNT and value.rank) for value in values):
        raise Unproven
    totals = [value.kind is Kind.TOTAL for value in values]
    if node.op in _LINEAR or (node.op == "Cast" and node.dtype("DstT").is_floating):
        power = values[0].power
    elif node.op in _SUMS:
        power = common_power(values)
    elif (node.op in _PRODUCTS and not all(totals)) or (node.op in _QUOTIENTS and not totals[1]):
        growths = [-value.power if value.kind is Kind.TOTAL else value.power for value in values]
        growth = sum(growths) if node.op in _PRODUCTS else growths[0] - growths[1]
        power = -growth if any(totals) else growth
    else:
        raise Unproven
    call.unclaimed.clear()
    kind = Kind.TOTAL if any(totals) else Kind.COUNT
    return replace(call.combine(*broadcast(values)), kind=kind, power=power)


def common_power(terms: list[Value]) -> int:
    """Returns the power of totals that are added or stacked. What is shared is a mean: the shares add up to 1."""
    powers = {
        term.power if term.kind is Kind.TOTAL else 1 - term.power
        for term in terms
        if not is_zero(term.uniform)
    }
    if len(powers) > 1 or not any(term.kind is Kind.TOTAL for term in terms):
        raise Unproven
    return powers.pop()


def _bitcast(call: Call) -> Value:
    if call.node.dtype().size != call.node.dtype("type").size:
        raise Unproven
    return _elementwise(call)


def _select(call: Call) -> Value:
    """Handles the old Select, whose condition lies along the first axis."""
    values = [call.operand(n) for n in range(3)]
    operands = [(value, range(value.rank)) for value in values]
    return call.combine(operands, operands[1][1], lambda fills: _fill(call.node, fills))


def _bias_add(call: Call) -> Value:
    value = call.operand(0)
    axis = 1 if call.node.attribute("data_format").s == b"NCHW" else value.rank - 1
    return call.combine([(value, range(value.rank)), (call.operand(1), [axis])], range(value.rank))


RULES: dict[str, Rule] = {
    **dict.fromkeys(_OPERATIONS.split(), _elementwise),
    "Bitcast": _bitcast,
    "Select": _select,
    "BiasAdd": _bias_add,
}
