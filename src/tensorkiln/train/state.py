"""Captures and restores every variable that a resumed run needs in order to be the same run."""

import contextlib
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tensorkiln.errors import ModelError
from tensorkiln.model.layers import all_layers, finalise
from tensorkiln.model.snapshot import Snapshot, numbered, unnumbered
from tensorkiln.model.weights import read, weight_names, write
from tensorkiln.train.metrics import kept
from tensorkiln.train.replica import Replica

_SEED_STRIDE = 1_000_003


class Averages:
    """Exponential moving averages of the trainable weights, which start from their values now."""

    def __init__(self, model: Any, decay: float | None) -> None:
        self._decay = decay
        self._weights = list(model.trainable_weights) if decay else []
        if decay and getattr(getattr(model.optimizer, "inner_optimizer", model.optimizer), "use_ema", False):
            raise ModelError(
                "Both `ema_decay` and the optimizer's use_ema average the weights. Use one of them."
            )
        self.variables = [tf.Variable(weight.value, trainable=False) for weight in self._weights]

    def update(self) -> None:
        for average, weight in zip(self.variables, self._weights, strict=True):
            average.assign_sub((average - weight.value) * (1 - (self._decay or 0)))

    def adopt(self) -> None:
        write(self._weights, self.variables)

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        with kept(self._weights):
            self.adopt()
            yield


class State:
    def __init__(
        self, replica: Replica, tables: Sequence[Any], averages: Averages, captured: Sequence[Any]
    ) -> None:
        """`captured` are the variables that the traced step uses."""
        self._replica, self.tables, self._averages, self._captured = replica, tables, averages, captured
        self._model, self._mesh = replica.model, replica.mesh
        # An optimizer that a callback assigns later is no part of the traced step.
        self._held = list(optimizers_of(self._model).values())
        self._tolerated: dict[int, tuple[int, int]] = {}
        self.tolerate_constants()

    @property
    def optimizers(self) -> list[Any]:
        found = [*self._held, *self._replica.tracer.optimizers.values()]
        return list({id(each): each for each in found}.values())

    @property
    def learning_rates(self) -> list[Any]:
        return [v for optimizer in self.optimizers for v in optimizer.variables if v.name == "learning_rate"]

    def snapshot(self) -> Snapshot:
        return Snapshot(weight_names(self._model), read(self._model.weights), self.tables)

    def capture(self) -> dict[str, np.ndarray]:
        """Returns, in the chief, all workers' state as arrays for a checkpoint. Every worker must call this."""
        everyone = self._mesh.all_gather(read(self._own()))
        if self._mesh.rank:
            return {}
        arrays = self.snapshot().to_arrays()
        arrays |= numbered("optimizer", read(self._slots())) | numbered(
            "learning_rate", read(self.learning_rates)
        )
        arrays |= numbered("averages", read(self._averages.variables))
        for rank, own in enumerate(everyone):
            arrays |= numbered(f"worker/{rank}", own)
        return arrays

    def restore(
        self, arrays: Mapping[str, np.ndarray], workers: int, keeps_rates: bool, keeps_slots: bool
    ) -> bool:
        """Returns whether the optimizers' state could be restored."""
        write(self._model.weights, Snapshot.from_arrays(arrays).weights)
        _write_if_alike(self._averages.variables, unnumbered("averages", arrays))
        if keeps_rates:
            _write_if_alike(self.learning_rates, unnumbered("learning_rate", arrays))
        is_same_gang = workers == self._mesh.size
        own = unnumbered(f"worker/{self._mesh.rank if is_same_gang else 0}", arrays)
        if _write_if_alike(self._own(), own) and not is_same_gang:
            self.separate_seeds()
        return keeps_slots and _write_if_alike(self._slots(), unnumbered("optimizer", arrays))

    def separate_seeds(self) -> None:
        """Gives each worker its own random state, or all would drop out the same units."""
        for variable in self._seeds():
            state = np.array(variable.numpy())
            state[0] = (int(state[0]) + self._mesh.rank * _SEED_STRIDE) % 2**31
            variable.assign(state)

    def tolerate_constants(self) -> None:
        """Notes the NaNs and infinities that the non-trainable weights hold now, such as a mask's."""
        self._tolerated = {id(w): _non_finite(w) for w in self._model.non_trainable_weights}

    def check(self, step: int) -> None:
        """Refuses to go on with weights that are not finite, or that differ between the workers."""
        weights = [weight for weight in self._model.weights if weight.dtype != "string"]
        sizes = np.array([float(tf.reduce_sum(tf.abs(tf.cast(w.value, tf.float32)))) for w in weights])
        everyone = np.array(self._mesh.all_gather(sizes))
        for weight, column in zip(weights, everyone.T, strict=True):
            if not np.isfinite(column).all():
                nans, both = np.max(self._mesh.all_gather(_non_finite(weight)), axis=0)
                tolerated = self._tolerated.get(id(weight), (0, 0))
                if nans > tolerated[0] or both > tolerated[1]:
                    raise diverged(f"Weight {weight.path!r}", step)
            # Not to the bit: different processors round the same update differently.
            if not np.allclose(column, column[0], rtol=1e-4, atol=1e-7, equal_nan=True):
                raise ModelError(
                    f"Weight {weight.path!r} differs between the workers at step {step}: the model's train_step, "
                    "or a callback, changes it in a way that is not shared. Change it through an optimizer's "
                    "apply() or with assign() on a Keras variable, or use workers=1."
                )

    def _slots(self) -> list[Any]:
        return [v for optimizer in self.optimizers for v in optimizer.variables if v.name != "learning_rate"]

    def _seeds(self) -> list[Any]:
        weights = {id(weight) for weight in self._model.weights}
        return list({id(v): v for v in self._model.variables if id(v) not in weights}.values())

    def _own(self) -> list[Any]:
        """What differs from worker to worker: random state, running metrics, and whatever else the step uses."""
        named = [*self._seeds(), *self._replica.metrics.variables]
        shared = [*self._model.weights, *self._slots(), *self.learning_rates]
        known = {id(variable.value) for variable in (*named, *shared)} | set(
            map(id, self._averages.variables)
        )
        return [*named, *(variable for variable in self._captured if id(variable) not in known)]


def optimizers_of(model: Any) -> dict[str, Any]:
    """The model's optimizer and those that it or its layers hold, such as a GAN's, as messages call them."""
    found = {} if model.optimizer is None else {"the optimizer": model.optimizer}
    for layer in all_layers(model):
        for name, value in vars(layer).items():
            if isinstance(value, keras.optimizers.Optimizer) and value not in found.values():
                found[f"the optimizer {name}" + ("" if layer is model else f" of {layer.name}")] = value
    return found


def start_alike(model: Any, gather: Callable[[Any], list[Any]], rank: int) -> None:
    """Gives every worker the chief's weights, in case `build` draws from a source that no seed reaches."""
    values = read(model.weights)
    everyone = gather([(value.shape, zlib.crc32(value.tobytes())) for value in values])
    if any([shape for shape, _ in theirs] != [shape for shape, _ in everyone[0]] for theirs in everyone):
        raise ModelError("`build` made different models in different workers. Have it make the same one.")
    if any(theirs != everyone[0] for theirs in everyone):
        write(model.weights, gather(None if rank else values)[0])
    finalise(model)


def diverged(what: str, step: int) -> ModelError:
    return ModelError(
        f"{what} became NaN or infinite by step {step}. Lower the learning rate, clip the gradients (clipnorm), "
        "scale the features, or look for infinite values in the data. No checkpoint holds this state."
    )


def _non_finite(weight: Any) -> tuple[int, int]:
    """Counts a weight's NaNs, and its NaNs and infinities together."""
    if "float" not in weight.dtype:
        return 0, 0
    (values,) = read([weight])
    return int(np.isnan(values).sum()), int(values.size - np.isfinite(values).sum())


def _write_if_alike(variables: Sequence[Any], values: Sequence[np.ndarray]) -> bool:
    is_alike = [tuple(variable.shape) for variable in variables] == [value.shape for value in values]
    if is_alike:
        write(variables, values)
    return is_alike
