"""Runs `SwapEMAWeights` so that training and checkpoints always get the raw weights back, to the bit."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np

from tensorkiln.model.weights import read, write

Swap = keras.callbacks.SwapEMAWeights
SWAPPING_HOOKS = ("on_epoch_begin", "on_epoch_end", "on_test_begin", "on_test_end")


class Swaps:
    def __init__(self, callbacks: Sequence[Any], model: Any) -> None:
        self._model = model
        self._by_epoch = [each for each in callbacks if isinstance(each, Swap) and each.swap_on_epoch]
        self._last: tuple[list[np.ndarray], list[np.ndarray]] | None = None

    def exactly(self, hook: Callable[..., None], *arguments: Any) -> None:
        """Calls a hook that may swap. Keras swaps by adding and subtracting, so two swaps would round."""
        slots = [each for each in self._model.optimizer.variables if each.name != "learning_rate"]
        variables = [*self._model.trainable_weights, *slots]
        before = read(variables)
        hook(*arguments)
        after = read(variables)
        if are_equal(before, after):
            return
        if self._last and are_equal(before, self._last[1]):
            write(variables, self._last[0])
            self._last = None
        else:
            self._last = before, after

    def swap_in(self) -> None:
        """Puts the averages in the model, where swap_on_epoch=True has them between two epochs."""
        for callback in self._by_epoch:
            self.exactly(Swap.on_test_begin, callback)

    def swap_out(self) -> None:
        for callback in self._by_epoch:
            self.exactly(Swap.on_test_end, callback)

    def undo_stored_swap(self) -> None:
        """Gives the model the raw weights of a checkpoint that holds the averages in their place."""
        if self._by_epoch:
            once = Swap()
            once.set_model(self._model)
            once.on_test_begin()


def are_equal(ours: Sequence[np.ndarray], theirs: Sequence[np.ndarray]) -> bool:
    return len(ours) == len(theirs) and all(
        one.tobytes() == other.tobytes() for one, other in zip(ours, theirs, strict=True)
    )
