"""Rules for operations that read features from each row's record."""

from tensorkiln.model.analysis.axes import ROWS, Length, axis_of, refilled
from tensorkiln.model.analysis.call import Call, Rule
from tensorkiln.model.analysis.rules.forms import splits
from tensorkiln.model.analysis.rules.ragged import sparse_tensor
from tensorkiln.model.analysis.values import Unproven, Value, with_axes


def _examples(call: Call) -> list[Value]:
    node = call.node
    if call.operand(0).shape != ((ROWS,),):
        raise Unproven
    found = [call.new_entries() for _ in node.attribute("sparse_types").list.type]
    sparse = [sparse_tensor(call, each.axis, (ROWS,), (Length(each.widest),)) for each in found]
    shapes, dense = node.attribute("dense_shapes").list.shape, []
    for shape, default in zip(shapes, call.inputs[len(call.inputs) - len(shapes) :], strict=True):
        longest = (Length(call.new_entries().widest, default.uniform),)
        dense.append(with_axes([(ROWS,), *(longest if d.size < 0 else axis_of([d.size]) for d in shape.dim)]))
    kinds = node.attribute("ragged_value_types").list.type if node.op == "ParseExampleV2" else ()
    ragged = [call.new_entries().axis for _ in kinds]
    return [
        *(tensor[part] for part in range(3) for tensor in sparse),
        *dense,
        *(with_axes([axis]) for axis in ragged),
        *(splits(call, (ROWS,), axis) for axis in ragged),
    ]


def _fields(call: Call) -> list[Value]:
    return [with_axes(refilled(call.operand(0).shape))] * call.node.output_starts[""]


def _bytes(call: Call) -> Value:
    axes = refilled(call.operand(0).shape)
    return with_axes([*axes, call.fresh(len(axes))])


RULES: dict[str, Rule] = {
    **dict.fromkeys(["ParseExample", "ParseExampleV2"], _examples),
    "DecodeCSV": _fields,
    "DecodePaddedRaw": _bytes,
}
