"""Draws a run's curves."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib import pyplot, ticker

_PANELS_PER_ROW = 3


def curves(history: Mapping[str, Sequence[Any]], prefixes: Sequence[str]) -> Any:
    """A metric shares its panel with the same metric on each validation set, known by its prefix."""
    names = [name for name, values in history.items() if all(isinstance(v, numbers.Real) for v in values)]
    panels: dict[str, list[str]] = {}
    for name in names:
        bases = [name.removeprefix(prefix) for prefix in prefixes if name.removeprefix(prefix) in names]
        panels.setdefault(min([name, *bases], key=len), []).append(name)
    columns = min(max(len(panels), 1), _PANELS_PER_ROW)
    rows = -(-max(len(panels), 1) // columns)
    figure = pyplot.figure(figsize=(4.5 * columns, 3.5 * rows), layout="constrained")
    for number, (title, members) in enumerate(panels.items()):
        axes = figure.add_subplot(rows, columns, number + 1, title=title, xlabel="epoch")
        for name in members:
            axes.plot(range(1, len(history[name]) + 1), history[name], marker=".", label=name)
        axes.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
        axes.legend()
    return figure
