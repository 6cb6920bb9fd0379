"""Judges whether an operation's side effects are the same for a batch as for its parts."""

from typing import TYPE_CHECKING

from tensorkiln.model.analysis.nodes import GraphNode
from tensorkiln.model.analysis.rules.sources import RANDOM
from tensorkiln.model.analysis.values import Kind, Value

if TYPE_CHECKING:
    from tensorkiln.model.analysis.interpreter import Scope

READS = {
    *("ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VarHandleOp", "VariableV2", "VariableShape"),
    *("HashTableV2", "MutableHashTableV2", "LookupTableFindV2", "LookupTableSizeV2", "VarIsInitializedOp"),
}
DRAWS = {*RANDOM, "RandomShuffle", "Multinomial", "RandomGamma", "RandomPoissonV2", "RngReadAndSkip"}
_SUMMARIES = {"WriteSummary", "WriteScalarSummary", "WriteHistogramSummary", "FlushSummaryWriter"}
_REPORTS = {*_SUMMARIES, "PrintV2", "Print", "CheckNumerics", "NoOp"}
_WRITES = (
    *("AssignVariableOp", "AssignAddVariableOp", "AssignSubVariableOp", "ResourceStridedSliceAssign"),
    *("ResourceApply", "ResourceSparseApply", "ResourceScatter"),
)


def is_known(node: GraphNode) -> bool:
    """Returns whether the operation's results depend on its inputs, on variables and on random numbers alone."""
    return not node.is_stateful or node.op in READS or node.op in DRAWS or node.op in _REPORTS


def objection(node: GraphNode, inputs: list[Value], scope: "Scope") -> str | None:
    if node.op == "Assert":
        return None if holds_by_row(node.inputs[0], scope) else inputs[0].mixing or str(node)
    if is_known(node):
        return None
    if not node.op.startswith(_WRITES):
        return str(node)
    for value in inputs:
        if value.kind is not Kind.SHARED or value.mixing or value.is_local or value.is_drawn:
            return (
                value.mixing
                or f"{node}, which stores {'random numbers' if value.is_drawn else 'part of a batch'}"
            )
    return None


def is_guarded_assertion(node: GraphNode, scope: "Scope") -> bool:
    """Returns whether the operation is the branch within which tf.Assert builds its message."""
    if node.op != "If":
        return False
    branches = [
        scope.body.function(node.attribute(each).func.name) for each in ("then_branch", "else_branch")
    ]
    ops = {branch.node(name).op for branch in branches for name in branch.names}
    return "Assert" in ops and ops <= {"Assert", "NoOp", "Identity", "Const"} and node.output_starts[""] == 1


def holds_by_row(condition: str, scope: "Scope") -> bool:
    """Returns whether a condition holds for a batch just if it holds for each of its parts."""
    value = scope.value(condition)
    if value.kind in (Kind.SHARED, Kind.ROWS):
        return not value.mixing

    source = scope.source
    if node := source(condition, "All", "Identity", "Squeeze", "LogicalAnd", "Pack"):
        return all(holds_by_row(each, scope) for each in node.inputs)
    if node := source(condition, "Switch"):  # tf.Assert's branch in TensorFlow 1
        copy = source(node.inputs[1], "Identity")
        return node.inputs[0] in (node.inputs[1], copy and copy.inputs[0]) and holds_by_row(
            node.inputs[0], scope
        )
    # No item is where it must not be.
    equal = source(condition, "Equal")
    size = equal and scope.value(equal.inputs[1]).uniform == 0 and source(equal.inputs[0], "Size")
    where = size and source(size.inputs[0], "Where")
    return bool(
        where and holds_by_row(where.inputs[0], scope) and scope.value(where.inputs[0]).kind is Kind.ROWS
    )
