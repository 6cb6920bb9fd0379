"""Reads a stored graph. TensorFlow 1's loops, which are cycles, are presented as the loops of TensorFlow 2."""

import functools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tensorkiln.model.analysis.nodes import Body, Function, GraphNode, by_name, node_name, tensor_name

_ENTERS = ("Enter", "RefEnter")
_AS_LISTS = {
    "TensorArrayV3": ("TensorListReserve", (0, 0)),
    "TensorArrayScatterV3": ("TensorListFromTensor", (2, 2)),
    "TensorArrayReadV3": ("TensorListGetItem", (2, 1, 1)),
    "TensorArrayWriteV3": ("TensorListSetItem", (3, 1, 2)),
    "TensorArrayGatherV3": ("TensorListStack", (2, 2)),
}
"""The operation on lists for each on a TensorArray, and which inputs it takes. The array's flow stands for it."""


class StoredGraph(Body):
    def __init__(self, graph_def: Any) -> None:
        super().__init__(self._node, self._function)
        self._nodes, self._library = by_name(graph_def.node), graph_def.library.function
        self._loops: dict[str, Function] = {}

    @functools.cached_property
    def _definitions(self) -> dict[str, Any]:
        return {each.signature.name: each for each in self._library}

    def _function(self, name: str) -> Function:
        return self._loops.get(name) or Function.defined(self._definitions[name], self.function)

    def _raw(self, name: str) -> GraphNode:
        inputs = [tensor_name(each) for each in self._nodes[name].input]
        return GraphNode(
            self._nodes[name], [f"{each[:-2]}:0" if self._is_flow(each) else each for each in inputs]
        )

    def _is_flow(self, tensor: str) -> bool:
        return tensor.endswith(":1") and self._nodes[node_name(tensor)].op == "TensorArrayV3"

    def _maker(self, tensor: str) -> GraphNode:
        return self._raw(node_name(tensor))

    def _node(self, name: str) -> GraphNode:
        node = self._raw(name)
        if node.op == "LoopCond":
            return self._loop(node)
        if node.op == "Exit":
            switch = self._maker(node.inputs[0])
            loop = node_name(switch.inputs[1])
            return _made(node, "Identity", [f"{loop}:{self._switches(loop).index(switch.name)}"])
        if node.op in _AS_LISTS and self._is_whole(node):
            op, taken = _AS_LISTS[node.op]
            return _made(node, op, [node.inputs[n] for n in taken])
        return node

    def _is_whole(self, node: GraphNode) -> bool:
        """Returns whether an array has a fixed size, and is stacked or unstacked from end to end."""
        if node.op == "TensorArrayV3":
            return not node.attribute("dynamic_size").b
        if node.op not in ("TensorArrayScatterV3", "TensorArrayGatherV3"):
            return True
        array, positions = self._maker(node.inputs[0]), self._maker(node.inputs[1])
        if positions.op != "Range" or [self._number(each) for each in positions.inputs[::2]] != [0, 1]:
            return False
        if node.op == "TensorArrayScatterV3":
            return True
        stop, count = positions.inputs[1], self._maker(positions.inputs[1])
        if count.op == "TensorArraySizeV3":
            return count.inputs[0] == node.inputs[0]
        return array.op == "TensorArrayV3" and self._number(stop) == self._number(array.inputs[0])

    def _number(self, tensor: str) -> Any:
        """Returns a constant's value, or else the tensor's name."""
        node = self._maker(tensor)
        return tf.make_ndarray(node.attribute("value").tensor).tolist() if node.op == "Const" else tensor

    def _switches(self, loop: str) -> list[str]:
        return [name for name, each in self._nodes.items() if each.op == "Switch" and each.input[1] == loop]

    def _loop(self, condition: GraphNode) -> GraphNode:
        switches = self._switches(condition.name)
        merges = [self._maker(self._raw(each).inputs[0]) for each in switches]
        entries, updates = ([self._maker(each.inputs[n]) for each in merges] for n in (0, 1))
        if any(a.op not in _ENTERS or b.op != "NextIteration" for a, b in zip(entries, updates, strict=True)):
            return condition
        results = [each.inputs[0] for each in updates]
        edges = {*switches, *(each.name for each in merges)}
        after = [f"^{name}" for each in updates for name in each.controls]
        parts = [self._upstream(each, edges) for each in (condition.inputs, [*results, *after])]
        constants = [name for name in parts[0] | parts[1] if self._nodes[name].op in _ENTERS]
        kept = [f"{name}:0" for name in constants]

        def add(role: str, nodes: dict[str, GraphNode], arguments: list[str], outputs: list[str]) -> None:
            names = dict.fromkeys(name for name in nodes if name not in constants)

            def node(name: str) -> GraphNode:
                return nodes[name].keeping_controls(names) if name in nodes else self._raw(name)

            self._loops[f"{condition.name} {role}"] = Function(
                node, self.function, [*names], arguments + kept, outputs
            )

        add("cond", parts[0], [f"{each.name}:0" for each in merges], condition.inputs)
        add("body", parts[1], [f"{name}:1" for name in switches], results + kept)
        entries += map(self._raw, constants)
        definition = tf.compat.v1.NodeDef(name=condition.name, op="While")
        definition.attr["T"].list.type.extend(each.attribute("T").type for each in entries)
        for role in ("cond", "body"):
            definition.attr[role].func.name = f"{condition.name} {role}"
        controls = [f"^{name}" for each in entries for name in each.controls]
        return GraphNode(definition, [each.inputs[0] for each in entries] + controls)

    def _upstream(self, tensors: Sequence[str], edges: set[str]) -> dict[str, GraphNode]:
        """Returns what runs within a loop for these tensors, and the Enters by which it gets constants."""
        found: dict[str, GraphNode] = {}
        waiting = [each[1:] if each.startswith("^") else node_name(each) for each in tensors]
        while waiting:
            name = waiting.pop()
            if name not in found and name not in edges:
                node = found[name] = self.node(name)
                waiting += [] if node.op in _ENTERS else [*map(node_name, node.inputs), *node.controls]
        return found


def _made(original: GraphNode, op: str, inputs: list[str]) -> GraphNode:
    definition = tf.compat.v1.NodeDef(name=original.name, op=op)
    definition.attr["T"].type = original.attribute("T").type if original.has("T") else 0
    shapes = [original.shape()] if op in ("TensorListGetItem", "TensorListStack") else []
    return GraphNode(definition, inputs + [f"^{name}" for name in original.controls], shapes)
