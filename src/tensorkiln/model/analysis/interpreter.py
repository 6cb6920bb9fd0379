"""Works out the Value of each tensor that is asked for, from those of the graph's inputs."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from tensorkiln.model.analysis import effects
from tensorkiln.model.analysis.axes import ROWS, Symbol, axis_of, leaks_of, lengths_in
from tensorkiln.model.analysis.call import Call, Rule, as_extents
from tensorkiln.model.analysis.folding import fold
from tensorkiln.model.analysis.nodes import Body, Function, GraphNode, node_name
from tensorkiln.model.analysis.rules import PATTERNS, RULES
from tensorkiln.model.analysis.rules.control import CONTAINERS
from tensorkiln.model.analysis.values import Kind, Unproven, Value, from_content

_SHAPE_ARITHMETIC = {"Pack", "ConcatV2", "Mul"}
_UNPROVEN = (Unproven, ArithmeticError, LookupError, StopIteration, TypeError, ValueError)
"""The others come of a use of an operation that its rule does not foresee."""


@dataclass
class Findings:
    """Collects a graph's side effects and custom gradients, which no tensor's Value shows."""

    effects: list[str] = field(default_factory=list)
    """Why the graph's side effects on a part of a batch may not be those on the whole."""
    gradients: list[GraphNode] = field(default_factory=list)
    """Operations whose gradient the user has replaced."""
    writes: list[GraphNode] = field(default_factory=list)
    """Operations that change a variable."""
    leaks: dict[Symbol, str] = field(default_factory=dict)
    """The padding that may have altered what they write."""


class Scope:
    """Analyses a graph, or one call of a function, and remembers its tensors' Values."""

    def __init__(self, body: Body, given: Mapping[str, Value], findings: Findings | None = None) -> None:
        self.body, self.given, self.findings = body, dict(given), findings or Findings()
        self.revisions: dict[str, Callable[[Value], Value]] = {}
        """Corrections by who knows what a tensor was made by."""
        self.symbols: dict[tuple[str, str], Symbol] = {}
        """The lengths that are computed from a tensor, so that rules which compute one twice agree."""
        self._results: dict[str, list[Value]] = {}

    def value(self, tensor: str) -> Value:
        if tensor in self.given:
            return self.given[tensor]
        self.visit(node_name(tensor))
        return self._known(tensor)

    def visit(self, name: str) -> None:
        """Analyses an operation and all that runs before it. Graphs are too deep for recursion."""
        waiting, entered = [name], set()
        while waiting:
            name = waiting[-1]
            if name in self._results:
                waiting.pop()
            elif name in entered:
                self._results[name] = self._revised(name, self._evaluate(self.body.node(name)))
            else:
                entered.add(name)
                node = self.body.node(name)
                before = [node_name(each) for each in node.inputs if each not in self.given] + node.controls
                waiting.extend(each for each in before if each not in entered)

    def source(self, tensor: str, *ops: str) -> GraphNode | None:
        """Returns the operation that makes a tensor, if it is one of `ops`."""
        if tensor in self.given or tensor.startswith("<"):
            return None
        node = self.body.node(node_name(tensor))
        return node if node.op in ops else None

    def skip(self, name: str, result: Value) -> None:
        """Takes an operation to be harmless, without a look at what it reads."""
        self._results.setdefault(name, [result] * self.body.node(name).output_starts[""])

    def apply(self, function: str, arguments: Sequence[Value]) -> list[Value]:
        body = self.body.function(function)
        scope = self.enter(body, dict(zip(body.arguments, arguments, strict=True)))
        return [scope.value(each) for each in body.results]

    def enter(self, body: Function, given: Mapping[str, Value], *, may_write: bool = True) -> "Scope":
        """Makes the scope of a call, and analyses its side effects."""
        scope, writes = Scope(body, given, self.findings), len(self.findings.writes)
        for name in body.names:
            if body.node(name).is_stateful:
                scope.visit(name)
        if self.findings.writes[writes:] and not may_write:
            raise Unproven
        return scope

    def mixed(self, node: GraphNode, inputs: Sequence[Value]) -> Value:
        leaks: dict[Symbol, str] = {}
        for each in inputs:
            axes = (*(each.axes or ()), *(each.form.reach if each.form else ()))
            leaks |= leaks_of(axes, str(node)) | dict(each.leaks)
        reason = next(
            (each.reason for each in inputs if each.kind is Kind.MIXED and not each.form), str(node)
        )
        return Value(Kind.MIXED, leaks=leaks, reason=reason, is_drawn=any(each.is_drawn for each in inputs))

    def _known(self, tensor: str) -> Value:
        if tensor in self.given:
            return self.given[tensor]
        name, _, number = tensor.rpartition(":")
        results = self._results.get(name, [])
        if int(number) < len(results):
            return results[int(number)]
        return self.mixed(self.body.node(name), results)  # such as a cycle, in a loop of TensorFlow 1

    def _revised(self, name: str, results: list[Value]) -> list[Value]:
        revisions = [self.revisions.get(f"{name}:{number}") for number in range(len(results))]
        return [revise(each) if revise else each for revise, each in zip(revisions, results, strict=True)]

    def _evaluate(self, node: GraphNode) -> list[Value]:
        inputs, count = [self._known(each) for each in node.inputs], node.output_starts[""]
        if node.has("_gradient_op_type") and node.op not in CONTAINERS:
            self.findings.gradients.append(node)
        if effects.is_guarded_assertion(node, self) and effects.holds_by_row(node.inputs[0], self):
            return [inputs[0]]
        for pattern in PATTERNS.get(node.op, ()):
            with contextlib.suppress(*_UNPROVEN):
                return self._by_rule(pattern, Call(node, inputs, self))
        if node.op not in CONTAINERS:
            if not effects.is_known(node) and node.op != "Assert":
                self.findings.writes.append(node)
                self.findings.leaks |= self.mixed(node, inputs).leaks
            if objection := effects.objection(node, inputs, self):
                self.findings.effects.append(objection)
            is_mixed = node.op != "IdentityN" and any(each.kind is Kind.MIXED for each in inputs)
            if is_mixed or not effects.is_known(node):
                return [self.mixed(node, inputs)] * max(count, 1)
        try:
            return self._folded(node, inputs) or self._by_rule(RULES[node.op], Call(node, inputs, self))
        except _UNPROVEN:
            if node.op in CONTAINERS:
                self.findings.effects += [str(node)] * node.is_stateful
            elif all(each.kind is Kind.SHARED for each in inputs):
                call = Call(node, inputs, self)
                is_drawn = node.op in effects.DRAWS or "Random" in node.op or "Multinomial" in node.op
                results = [Value(Kind.SHARED, call.fresh_axes(n), is_drawn=is_drawn) for n in range(count)]
                return self._finished(call, results)
            return [self.mixed(node, inputs)] * max(count, 1)

    def _folded(self, node: GraphNode, inputs: list[Value]) -> list[Value] | None:
        contents = [each.content for each in inputs]
        if (
            node.op in _SHAPE_ARITHMETIC
            and node.dtype().is_integer
            and any(each is not None for each in contents)
        ):
            contents = [as_extents(each) for each in inputs]
        known = [each for each in contents if each is not None]
        results = fold(node, known) if known and len(known) == len(inputs) else None
        if not results:
            return None
        # A number that is read from a variable has a symbol here, but it still differs from call to call.
        is_stored, is_drawn = any(each.is_stored for each in inputs), any(each.is_drawn for each in inputs)
        return [
            replace(from_content(each, str(node)), is_stored=is_stored, is_drawn=is_drawn) for each in results
        ]

    def _by_rule(self, rule: Rule, call: Call) -> list[Value]:
        results = rule(call)
        return self._finished(call, results if isinstance(results, list) else [results])

    def _finished(self, call: Call, results: list[Value]) -> list[Value]:
        """Adds what all operations have in common."""
        leaks = dict(call.leaks)
        for number in call.unclaimed:
            if call.inputs[number].kind is not Kind.SHARED:
                raise Unproven
            leaks |= leaks_of(call.inputs[number].axes, str(call.node))
        data = [call.inputs[number] for number in call.data]
        for each in data:
            leaks |= each.leaks
        is_drawn = call.is_drawn or any(each.is_drawn for each in data)
        is_stored = call.node.op in effects.READS or any(each.is_stored for each in data)
        return [
            replace(
                _with_static_shape(call.node, number, each),
                leaks={**leaks, **each.leaks},
                is_drawn=is_drawn or each.is_drawn,
                is_stored=is_stored or each.is_stored,
            )
            for number, each in enumerate(results)
        ]


def _with_static_shape(node: GraphNode, output: int, value: Value) -> Value:
    """Takes the lengths that TensorFlow knows. If it knows the number of rows, the graph demands that number."""
    shape = node.shape(output)
    if shape is None or value.axes is None or len(shape) != len(value.axes) or node.op in CONTAINERS:
        return value
    axes, leaks = list(value.axes), dict(value.leaks)
    for number, size in enumerate(shape):
        if size is not None and any(lengths_in([axes[number]])):
            if ROWS in axes[number]:
                raise Unproven
            leaks |= leaks_of([axes[number]], str(node))
            axes[number] = axis_of([size])
    return replace(value, axes=tuple(axes), leaks=leaks)
