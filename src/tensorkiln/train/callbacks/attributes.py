"""Carries the Python attributes that callbacks set, such as a temperature, to a model that is built again."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tensorkiln.errors import ModelError
from tensorkiln.model.layers import all_layers
from tensorkiln.train.replica import Replica
from tensorkiln.train.setup.resuming.identity import computation_digest, traced_code

_Values = dict[tuple[int, str], Any]


class Attributes:
    def __init__(self, replica: Replica) -> None:
        """Notes the model as `build` made it."""
        self._replica = replica
        self._built, self._computation = _plain_attributes(replica.model), self._forward()

    def changes(self) -> dict[str, Any] | None:
        """Returns, as JSON, what `set_attributes` needs. None if the model predicts as `build` made it."""
        changed = self._forward()
        # Code that traces differently each time tells nothing about the callbacks.
        if changed == self._computation or changed != self._forward():
            return None
        model, now = self._replica.model, _plain_attributes(self._replica.model)
        new = {
            key: value for key, value in now.items() if key not in self._built or self._built[key] != value
        }
        layers = all_layers(model)
        held = {(number, name): getattr(layers[number], name) for number, name in new}
        for number, name in new.keys() - self._built.keys():
            vars(layers[number]).pop(name)
        _assign(model, {key: self._built[key] for key in new.keys() & self._built.keys()})
        try:
            is_all = self._forward() == self._computation
        except AttributeError:  # `build` had given it a value that is not a plain one
            is_all = False
        _assign(model, held)
        values = [
            [number, type(layers[number]).__name__, name, value] for (number, name), value in new.items()
        ]
        return {"values": values, "is_all": is_all}

    def _forward(self) -> str:
        return computation_digest(traced_code(self._replica, self._replica.batch_size, trains=False))


def set_attributes(model: Any, changes: Mapping[str, Any] | None) -> None:
    if not changes:
        return
    kinds = dict(enumerate(type(layer).__name__ for layer in all_layers(model)))
    if not changes["is_all"] or any(kinds.get(number) != kind for number, kind, _, _ in changes["values"]):
        raise ModelError(
            "A callback changed what the model predicts, through something other than its weights or a layer's "
            "numbers, flags and strings, so `build` cannot make the trained model again. Only the export that "
            "fit writes has the change: give it to tk.predict, or make the change in `build`."
        )
    _assign(model, {(number, name): value for number, _, name, value in changes["values"]})


def _plain_attributes(model: Any) -> _Values:
    return {
        (number, name): value.item() if isinstance(value, np.generic) else value
        for number, layer in enumerate(all_layers(model))
        for name, value in vars(layer).items()
        if isinstance(value, int | float | str | np.integer | np.floating | np.bool_ | None)
        and not name.startswith(("_", "stop_"))
    }


def _assign(model: Any, values: _Values) -> None:
    layers = all_layers(model)
    for (number, name), value in values.items():
        setattr(layers[number], name, value)
