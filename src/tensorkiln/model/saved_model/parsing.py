"""Finds which of a signature's inputs are serialised Examples, and the features that its graph reads from them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

_PARSERS = ("ParseExample", "ParseExampleV2", "ParseSingleExample")
_RESULTS = {"dense": "dense_values", "sparse": "sparse_values", "ragged": "ragged_values"}


class ParsedFeature(NamedTuple):
    name: str
    dtype: str
    is_required: bool
    """Whether parsing fails without it."""


def parsed_features(
    graph: Any, inputs: Mapping[str, Any], outputs: Iterable[Any]
) -> dict[str, list[ParsedFeature]]:
    """Features that are optional and that nothing uses, as a label may be, are left out."""
    if not any(tensor.dtype.name == "string" for tensor in inputs.values()):
        return {}
    definition = graph.as_graph_def()
    library = {function.signature.name: function for function in definition.library.function}
    given = {tensor.op.name: _Provenance(frozenset([name])) for name, tensor in inputs.items()}
    found: dict[str, dict[str, ParsedFeature]] = {}
    for sources, feature in _ParsingScope(
        definition.node, given, [t.name for t in outputs], library
    ).features():
        texts = [name for name in sources if inputs[name].dtype.name == "string"]
        if len(texts) == 1:
            known = found.setdefault(texts[0], {}).setdefault(feature.name, feature)
            found[texts[0]][feature.name] = max(known, feature)
    return {name: sorted(features.values()) for name, features in found.items()}


@dataclass(frozen=True)
class _Provenance:
    sources: frozenset[str]
    """The signature's inputs that it depends on."""
    constant: Any = None


class _ParsingScope:
    """The part of a graph, or of a function's body, that its results depend on."""

    def __init__(
        self, nodes: Any, given: Mapping[str, _Provenance], results: Sequence[str], library: Mapping[str, Any]
    ) -> None:
        self._nodes, self._given, self._library = {node.name: node for node in nodes}, given, library
        self._live = [self._nodes[name] for name in sorted(self._upstream(results) - given.keys())]
        self._read = {*results, *(edge for node in self._live for edge in node.input)}

    def features(self) -> Iterator[tuple[frozenset[str], ParsedFeature]]:
        for node in self._live:
            if node.op in _PARSERS:
                sources = self._value(node.input[0]).sources
                yield from ((sources, feature) for feature in self._parsed_by(node))
            for function in _called(node, self._library):
                if not _parses(function, self._library):
                    continue
                edges = [edge for edge in node.input if not edge.startswith("^")]
                # From the right, since a condition comes before the arguments of its branches.
                pairs = zip(reversed(function.signature.input_arg), reversed(edges), strict=False)
                given = {argument.name: _Provenance(frozenset()) for argument in function.signature.input_arg}
                given |= {argument.name: self._value(edge) for argument, edge in pairs}
                results = [*function.ret.values(), *(f"^{name}" for name in function.control_ret.values())]
                yield from _ParsingScope(function.node_def, given, results, self._library).features()

    def _parsed_by(self, node: Any) -> Iterator[ParsedFeature]:
        import tensorflow as tf

        types = {
            group: list(node.attr[attribute].list.type) if attribute in node.attr else []
            for group, attribute in zip(
                _RESULTS, ("Tdense", "sparse_types", "ragged_value_types"), strict=True
            )
        }
        edges = [edge for edge in node.input if not edge.startswith("^")]
        sparse, dense = len(types["sparse"]), len(types["dense"])
        if node.op == "ParseSingleExample":
            keys = [*node.attr["sparse_keys"].list.s, *node.attr["dense_keys"].list.s]
        else:
            constants = [self._value(edge).constant for edge in edges[2 : len(edges) - dense]]
            if any(constant is None for constant in constants):
                return
            keys = [key for constant in constants for key in tf.make_ndarray(constant).ravel()]
        names = iter(keys)
        # The results are the sparse indices, values and shapes, the dense values, and the ragged values.
        for group, first in (("sparse", sparse), ("dense", 3 * sparse), ("ragged", 3 * sparse + dense)):
            for number, dtype in enumerate(types[group]):
                name, is_required = next(names).decode(), False
                if group == "dense":
                    default = self._value(edges[len(edges) - dense + number]).constant
                    is_required = default is not None and not tf.make_ndarray(default).size
                spellings = {f"{node.name}:{first + number}", f"{node.name}:{_RESULTS[group]}:{number}"}
                spellings |= {node.name} if first + number == 0 else set()
                if is_required or group != "dense" or spellings & self._read:
                    yield ParsedFeature(name, tf.as_dtype(dtype).name, is_required)

    def _value(self, edge: str) -> _Provenance:
        name = _node_of(edge)
        if name in self._given:
            return self._given[name]
        node = self._nodes[name]
        if node.op == "Identity":
            return self._value(node.input[0])
        sources = (self._given[each].sources for each in self._upstream([edge]) if each in self._given)
        return _Provenance(
            frozenset().union(*sources), node.attr["value"].tensor if node.op == "Const" else None
        )

    def _upstream(self, edges: Iterable[str]) -> set[str]:
        found, waiting = set(), list(edges)
        while waiting:
            name = _node_of(waiting.pop())
            if name not in found:
                found.add(name)
                waiting.extend(() if name in self._given else self._nodes[name].input)
        return found


def _node_of(edge: str) -> str:
    return edge.lstrip("^").partition(":")[0]


def _called(node: Any, library: Mapping[str, Any]) -> list[Any]:
    names = [node.op]
    for value in node.attr.values():
        names += [value.func.name, *(function.name for function in value.list.func)]
    return [library[name] for name in names if name in library]


def _parses(function: Any, library: Mapping[str, Any]) -> bool:
    seen, waiting = set(), [function]
    while waiting:
        function = waiting.pop()
        if function.signature.name not in seen:
            seen.add(function.signature.name)
            if any(node.op in _PARSERS for node in function.node_def):
                return True
            waiting += [called for node in function.node_def for called in _called(node, library)]
    return False
