"""Lists the operations that are known to be safe, each with the rule that says on which axes."""

from tensorkiln.model.analysis.call import Rule
from tensorkiln.model.analysis.rules import (
    control,
    elementwise,
    indices,
    layout,
    loops,
    networks,
    parsing,
    ragged,
    reductions,
    sources,
    sparse,
)

RULES: dict[str, Rule] = {}
for _family in (control, elementwise, layout, networks, reductions, sources, parsing):
    RULES |= _family.RULES

PATTERNS: dict[str, list[Rule]] = {}
"""Rules for special uses of an operation. They are tried first, and even if an input is mixed."""
for _family in (control, indices, loops, ragged, sources, sparse):
    for _ops, _rule in _family.PATTERNS:
        for _op in _ops.split():
            PATTERNS.setdefault(_op, []).append(_rule)
