"""Carries the driver's registry of Keras's custom objects to the workers."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass

from tensorkiln.errors import ArgumentError
from tensorkiln.spark.code import PackagedFunction
from tensorkiln.train.keras_settings import keras_3


@dataclass(frozen=True)
class CustomObjects:
    """An entry that cannot travel is left out, since `build` may not need it. If it does, Keras names it."""

    packaged: Mapping[str, PackagedFunction]
    registered: frozenset[str]
    """The names under which Keras also saves their objects."""

    @classmethod
    def of_this_process(cls) -> "CustomObjects":
        keras = keras_3()
        if keras is None:
            return cls({}, frozenset())
        with keras.saving.custom_object_scope({}) as scope:
            entries = keras.saving.get_custom_objects() | scope.backup
        packaged, registered = {}, set()
        for name, value in entries.items():
            with contextlib.suppress(ArgumentError):
                packaged[name] = PackagedFunction.of(value, {name: value})
                if (
                    ">" in name
                    and hasattr(value, "__name__")
                    and keras.saving.get_registered_name(value) == name
                ):
                    registered.add(name)
        return cls(packaged, frozenset(registered))

    def install(self) -> None:
        """Makes the names known in a worker."""
        if not self.packaged:
            return
        import keras

        for name, packaged in self.packaged.items():
            with contextlib.suppress(Exception):  # whatever importing its module raises on this host
                keras.saving.get_custom_objects()[name] = packaged.open()
