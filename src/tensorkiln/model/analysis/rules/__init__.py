"""The operations that are known to be safe, each with the rule that says on which axes."""

from tensorkiln.model.analysis.call import Rule
from tensorkiln.model.analysis.rules import control, elementwise, layout, networks, reductions, sources

RULES: dict[str, Rule] = {
    **control.RULES,
    **elementwise.RULES,
    **layout.RULES,
    **networks.RULES,
    **reductions.RULES,
    **sources.RULES,
}
