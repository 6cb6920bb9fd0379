"""Finds the inputs that a graph takes as quantities, which may round, and not as ids, which may not.

An input is a quantity if every way from it leads into a weighted sum, a smooth function, a threshold or a
product. An output or an operation that is not listed here may need its exact value.
"""

import enum
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tensorkiln.data.columns.markers import marker
from tensorkiln.model.analysis.nodes import Body, Function, GraphNode, by_name, node_name, tensor_name


class Need(enum.IntEnum):
    """How far a tensor's exact value matters."""

    NONE = 0
    AS_GIVEN = 1
    """Unless it has been scaled, which nobody does to an id that is to be handed on."""
    ALWAYS = 2


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_KEEP = _names("""
    Identity IdentityN StopGradient EnsureShape CheckNumerics Cast Reshape ExpandDims Squeeze Transpose ConcatV2 Pack
    Unpack Split SplitV Slice StridedSlice Tile BroadcastTo Pad PadV2 MirrorPad ReverseV2 ReverseSequence GatherV2
    GatherNd Select SelectV2 Add AddV2 AddN BiasAdd Sub Neg Abs Maximum Minimum ClipByValue Relu LeakyRelu Max Min Sum
    Cumsum MaxPool MaxPool3D RaggedTensorToTensor SparseToDense TensorListFromTensor TensorListGetItem TensorListSetItem
    TensorListStack Switch Merge Enter Exit NextIteration TensorArrayScatterV3 TensorArrayReadV3
""")
_SCALE = _names("Mul MulNoNan RealDiv DivNoNan Pow Square SquaredDifference Mean AvgPool AvgPool3D")
_MEASURE = _names("""
    MatMul BatchMatMul BatchMatMulV2 BatchMatMulV3 Einsum Conv2D Conv3D DepthwiseConv2dNative Conv2DBackpropInput
    Conv2DBackpropFilter CudnnRNNV3 FusedBatchNorm FusedBatchNormV3 Log Log1p Exp Expm1 Sqrt Rsqrt Reciprocal Sigmoid
    Tanh Asinh Atan Softmax LogSoftmax Softplus Softsign Relu6 Sign Bucketize Less LessEqual Greater GreaterEqual IsNan
    IsInf IsFinite Shape ShapeN Size Rank ZerosLike OnesLike
""")
_DISCRETE = _names("AsString Bitcast Floor Ceil Round Rint FloorDiv FloorMod Mod TruncateDiv TruncateMod")
_PARSED = {"sparse_values": "sparse_types", "dense_values": "Tdense", "ragged_values": "ragged_value_types"}
_MARKERS = [marker("float32", level) for level in range(8)]


def quantities(
    graph_def: Any, inputs: Mapping[str, str], outputs: Iterable[str], whole: bool = False
) -> set[str]:
    """Returns the names of those `inputs` that are quantities. For serialised Examples, all float features must be.

    `inputs` and `outputs` are tensors by name. With `whole`, operations on which no output depends count too.
    """
    nodes = by_name(graph_def.node)
    library = {each.signature.name: each for each in graph_def.library.function}
    body: Body = Body(
        lambda name: GraphNode(nodes[name], [*map(tensor_name, nodes[name].input)]),
        lambda name: Function.defined(library[name], body.function),
    )
    results = dict.fromkeys(map(tensor_name, outputs), Need.AS_GIVEN)
    needs = _Walk().needs(body, results, nodes if whole else ())
    return {name for name, tensor in inputs.items() if not needs.get(tensor_name(tensor))}


class _Walk:
    """Carries each need backwards, from results to what they are made of."""

    def __init__(self) -> None:
        self._calls: dict[tuple[str, tuple[Need, ...]], list[Need]] = {}

    def needs(self, body: Body, results: Mapping[str, Need], also: Iterable[str]) -> dict[str, Need]:
        needs = dict(results)
        waiting = dict.fromkeys([*also, *map(node_name, results)])
        seen = set(waiting)
        while waiting:
            name = waiting.popitem()[0]
            if name.startswith("<"):  # a function's argument
                continue
            node = body.node(name)
            given = [needs.get(f"{name}:{n}", Need.NONE) for n in range(node.output_starts[""])]
            for tensor, need in zip(node.inputs, self._of_inputs(body, node, given), strict=True):
                if need > needs.get(tensor, Need.NONE):
                    needs[tensor] = need
                    waiting[node_name(tensor)] = None
            for source in (*map(node_name, node.inputs), *node.controls):
                if source not in seen:
                    seen.add(source)
                    waiting[source] = None
        return needs

    def _of_inputs(self, body: Body, node: GraphNode, given: list[Need]) -> list[Need]:
        op = node.op.removeprefix("Stateless").removeprefix("Stateful")
        if op == "PartitionedCall":
            return self._of_arguments(body, node.attribute("f").func.name, given)
        if op in ("If", "Case"):
            functions = (
                node.attribute("branches").list.func
                if op == "Case"
                else [node.attribute(f"{side}_branch").func for side in ("then", "else")]
            )
            branches = [self._of_arguments(body, each.name, given) for each in functions]
            return [Need.AS_GIVEN, *(max(each) for each in zip(*branches, strict=True))]
        if op == "While":
            needs = self._of_arguments(body, node.attribute("cond").func.name, [Need.NONE])
            needs = [max(pair) for pair in zip(needs, given, strict=True)]
            while True:
                earlier = self._of_arguments(body, node.attribute("body").func.name, needs)
                if all(a <= b for a, b in zip(earlier, needs, strict=True)):
                    return needs
                needs = [max(pair) for pair in zip(needs, earlier, strict=True)]
        return [_need(body, node, given)] * len(node.inputs)

    def _of_arguments(self, body: Body, name: str, given: Sequence[Need]) -> list[Need]:
        key = name, tuple(given)
        if key not in self._calls:
            function, results = body.function(name), dict[str, Need]()
            for tensor, need in zip(function.results, given, strict=True):
                results[tensor] = max(need, results.get(tensor, Need.NONE))
            needs = self.needs(function, results, function.names)
            self._calls[key] = [needs.get(each, Need.NONE) for each in function.arguments]
        return self._calls[key]


def _need(body: Body, node: GraphNode, given: list[Need]) -> Need:
    most = max(given, default=Need.NONE)
    if node.op == "Cast" and not node.dtype("DstT").is_floating:
        return Need.NONE if node.dtype("DstT").is_bool else Need.ALWAYS
    if node.op in _DISCRETE:
        return Need.ALWAYS
    if node.op in _KEEP:
        return most
    if node.op in _SCALE:
        return most if most is Need.ALWAYS else Need.NONE
    if node.op in ("Equal", "NotEqual") and any(_is_mask(body, each) for each in node.inputs):
        return Need.NONE
    if node.op in ("ParseExample", "ParseExampleV2", "ParseSingleExample"):
        floats = [
            given[node.output_starts[output] + number]
            for output, attribute in _PARSED.items()
            if output in node.output_starts
            for number, dtype in enumerate(node.attribute(attribute).list.type)
            if tf.as_dtype(dtype).is_floating
        ]
        return max(floats, default=Need.NONE)
    return Need.NONE if node.op in _MEASURE else Need.AS_GIVEN


def _is_mask(body: Body, tensor: str) -> bool:
    """Returns whether it is a constant such as 0, to which no other whole number rounds, or a marker of padding."""
    node = None if tensor.startswith("<") else body.node(node_name(tensor))
    if node and node.op in ("Cast", "Identity"):
        return _is_mask(body, node.inputs[0])
    if not node or node.op != "Const" or node.dtype("dtype") == tf.string:
        return False
    value = tf.make_ndarray(node.attribute("value").tensor).astype(np.float64)
    return bool(((np.abs(value) < 256) | np.isin(value, _MARKERS)).all())
