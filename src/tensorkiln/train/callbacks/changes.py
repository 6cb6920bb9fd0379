"""Refuses the changes to a model that Keras's `fit` would train with, and that the traced steps would miss."""

from typing import Any

from tensorkiln.errors import ModelError
from tensorkiln.train.replica import Replica
from tensorkiln.train.setup.resuming.identity import computation_digest, traced_code

_TWO_STAGES = "To train in stages, call fit once for each, and give it the last one's result as warm_start."


class Compilation:
    """Notices when a callback compiles the model again. A resumed run could not repeat that."""

    def __init__(self, model: Any) -> None:
        # As under Keras's fit, these calls then do nothing unless they are forced. They trace nothing.
        model.make_train_function()
        model.make_test_function()
        self._model, self._was_eager = model, model.run_eagerly
        self._functions = model.train_function, model.test_function

    def require_unchanged(self, callback: Any, hook: str) -> None:
        model = self._model
        is_eager = self._was_eager and model.run_eagerly
        if not is_eager and self._functions != (model.train_function, model.test_function):
            raise ModelError(
                f"The callback {type(callback).__name__} compiles the model again in {hook}, with compile() or "
                f"with force=True, but the steps are already traced. Do that in on_train_begin. {_TWO_STAGES}"
            )


class FirstStep:
    """Notices a change in what the step computes. Keras traces late, and so trains with such a change."""

    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self._before = self._computation()

    def require_unchanged(self) -> None:
        now = self._computation()
        # Code that traces differently each time tells nothing about the callbacks.
        if now != self._before and now == self._computation():
            raise ModelError(
                "A callback changes what the model computes, such as `trainable`, the optimizer or a Python "
                "number, as the first epoch or batch begins, but the steps are already traced. Do that in "
                f"on_train_begin, and keep a value that varies in a keras.Variable. {_TWO_STAGES}"
            )

    def _computation(self) -> tuple[str, list[Any]]:
        traced = traced_code(self._replica, self._replica.batch_size)
        return computation_digest(traced), [variable.ref() for variable in traced.variables]


def require_same_weights(model: Any, before: list[Any]) -> None:
    if list(map(id, model.weights)) != list(map(id, before)):
        raise ModelError(
            "A callback adds or replaces weights, so `build` could not make this model again for a resume or "
            "for Result.model. Make them in `build`."
        )
