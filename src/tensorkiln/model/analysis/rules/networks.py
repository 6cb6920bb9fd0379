"""Convolutions, pooling and other operations on each image or signal of a batch, which is their first axis."""

import math

from tensorkiln.model.analysis.axes import Axis, axis_of, lengths_in, refilled
from tensorkiln.model.analysis.call import Call, Rule
from tensorkiln.model.analysis.extents import Extent, as_axis
from tensorkiln.model.analysis.rules.elementwise import is_zero
from tensorkiln.model.analysis.values import Unproven, Value, with_axes

_ON_EACH = """
    AdjustContrastv2 AdjustHue AdjustSaturation DepthToSpace Dilation2D ExtractImagePatches ExtractVolumePatches
    HSVToRGB LRN MaxPoolV2 RGBToHSV ResizeArea ResizeBicubic ResizeBilinear ResizeNearestNeighbor ScaleAndTranslate
    SpaceToDepth
"""
_WINDOWED = "AvgPool AvgPool3D Conv2D Conv3D DepthwiseConv2dNative MaxPool MaxPool3D"


def _from(call: Call, source: Value, first: Axis, least_rank: int = 4) -> Value:
    if source.rank < least_rank:
        raise Unproven
    call.consume(*source.shape[1:])
    return with_axes([*refilled([first]), *(call.fresh(n) for n in range(1, source.rank))])


def _on_each(call: Call) -> Value:
    source = call.operand(0)
    return _from(call, source, source.shape[0] if source.rank else ())


def _windowed(call: Call) -> Value:
    """Handles convolution and pooling. With padding="same" and no stride, a list keeps its length."""
    source, node = call.operand(0), call.node
    if node.attribute("padding").s != b"SAME" or set(node.attribute("strides").list.i) != {1}:
        return _on_each(call)
    channels = 1 if node.attribute("data_format").s.startswith(b"NC") else source.rank - 1
    for n, axis in enumerate(source.shape[1:], 1):
        is_blank = len(axis) == 1 and any(is_zero(each.fill) for each in lengths_in([axis]))
        if n == channels or "Conv" not in node.op or not is_blank:
            call.consume(axis)
    return with_axes(
        call.fresh(n) if n == channels else axis for n, axis in enumerate(refilled(source.shape))
    )


def _transposed_convolution(call: Call) -> Value:
    source, (first, *rest) = call.operand(2), call.extents(0)
    if first != Extent.of(source.shape[0]):
        raise Unproven
    call.consume(*map(as_axis, rest))
    return _from(call, source, source.shape[0])


def _batch_norm(call: Call) -> list[Value]:
    """Handles batch normalisation at inference. Its other results serve only the gradient."""
    if call.node.attribute("is_training").b:
        raise Unproven
    return [_on_each(call)]


def _projective(call: Call) -> Value:
    images, transforms = call.operand(0), call.operand(1)
    first = call.combine([(images, "rhwc"), (transforms, "rt")], "r").shape[0]
    return _from(call, images, first)


def _space_to_batch(call: Call) -> Value:
    """Handles the reshaping around a dilated convolution, which stacks its phases outside of the rows."""
    source, blocks = call.operand(0), math.prod(map(int, call.constant(1).flat))
    first = source.shape[0]
    if call.node.op == "SpaceToBatchND":
        return _from(call, source, axis_of([blocks, *first]), 3)
    if blocks > 1 and first[:1] != (blocks,):
        raise Unproven
    return _from(call, source, first[blocks > 1 :], 3)


RULES: dict[str, Rule] = {
    **dict.fromkeys(_ON_EACH.split(), _on_each),
    **dict.fromkeys(_WINDOWED.split(), _windowed),
    **dict.fromkeys(["Conv2DBackpropInput", "Conv3DBackpropInputV2"], _transposed_convolution),
    **dict.fromkeys(["FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3"], _batch_norm),
    **dict.fromkeys(["SpaceToBatchND", "BatchToSpaceND"], _space_to_batch),
    "ImageProjectiveTransformV3": _projective,
}
