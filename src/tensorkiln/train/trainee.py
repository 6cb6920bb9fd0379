"""A model in a worker, with the way from columns to its steps."""

import contextlib
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tensorkiln.collective.tensors import Exchange
from tensorkiln.data.nesting import STRING, listed
from tensorkiln.errors import ArgumentError, DataError, ModelError
from tensorkiln.model.inputs import Assemble
from tensorkiln.model.layers import all_layers, watching_adaptables
from tensorkiln.model.recipe import Recipe
from tensorkiln.model.weights import has_own_train_step
from tensorkiln.train.feed import Feed
from tensorkiln.train.lockstep import Lockstep
from tensorkiln.train.metrics import Logs, MetricState, kept
from tensorkiln.train.part import NeedsExchange
from tensorkiln.train.steps import Step, Steps
from tensorkiln.train.wired import WiredModel


def built_by(build: Callable[[], Any], seed: int) -> Any:
    keras.utils.set_random_seed(seed)
    model = build()
    if not isinstance(model, keras.Model):
        kind = f"{type(model).__module__}.{type(model).__name__}"
        raise ModelError(
            f"`build` returned {'None' if model is None else 'a ' + kind}. Return a Keras 3 model."
        )
    if not model.compiled:
        raise ModelError("`build` returned a model that is not compiled. Call model.compile(...) in it.")
    return model


class Trainee(WiredModel):
    def __init__(
        self, model: Any, recipe: Recipe, assemble: Assemble, exchange: Exchange, say: Callable[[str], None]
    ) -> None:
        super().__init__(model, recipe, assemble)
        self.ring = exchange.ring
        self.lockstep = Lockstep(model, exchange)
        self.metrics = MetricState(model, self.ring, self.lockstep.global_metrics)
        self._say = say
        self._testing: Steps | None = None

    def rehearse(self, sample: Mapping[str, np.ndarray]) -> list[Any]:
        """Builds the model, its loss and its metrics on one row. Returns the adaptable layers that it called."""
        model, used = self.model, []
        arrays = {key: tf.constant(values) for key, values in sample.items()}
        x, y, weight = keras.utils.unpack_x_y_sample_weight(self.data(arrays))

        def note(layer: Any, inputs: Any, proceed: Any) -> Any:
            used.append(layer)
            return proceed()

        with watching_adaptables(note):
            predicted = model(x, training=False) if self.is_callable else None
        if not has_own_train_step(model):
            self._require_labels()
            self._require_fitting_labels(y, predicted)
            model.compute_loss(x, y, predicted, weight)
            model.compute_metrics(x, y, predicted, weight)
            model.reset_metrics()
            if model.optimizer is not None and not model.optimizer.built:
                model.optimizer.build(model.trainable_weights)
        self._refuse_what_cannot_be_shared()
        return list({id(layer): layer for layer in used}.values())

    def steps(
        self, method: str, wrap: Callable[[Step], Step] = lambda step: step, class_weight: Any = None
    ) -> Steps:
        """Traces the model's `train_step` or `test_step`."""
        step = getattr(self.model, method)
        is_stock = getattr(step, "__func__", None) is getattr(keras.Model, method)

        def traced(compiled: bool) -> Steps:
            return Steps(
                wrap(lambda data, share, number: self.lockstep.run(step, data, share, compiled)),
                lambda arrays: self.data(arrays, class_weight),
                self.recipe,
                self.ring,
                self.metrics,
                self.lockstep.assigned,
                self.model.run_eagerly,
            )

        if self.model.jit_compile and not self.model.run_eagerly:
            with contextlib.suppress(NeedsExchange):
                if is_stock or self.lockstep.is_alone:
                    return traced(compiled=True)
            self._say(f"This {method} exchanges values midway, so it runs without jit_compile.")
        return traced(compiled=False)

    @property
    def testing(self) -> Steps:
        self._testing = self._testing or self.steps("test_step")
        return self._testing

    def evaluate(
        self,
        feed: Feed,
        before_piece: Callable[[int], None],
        after_piece: Callable[[int], bool],
        most_steps: int,
    ) -> Logs | None:
        """The hooks get the steps done so far. If `after_piece` returns False, this gives up and returns None.

        It leaves the running metrics and the random state as they were, so evaluating never alters training.
        """
        if feed.is_endless:
            raise ArgumentError(f"{feed.name.capitalize()} repeats for ever. Drop .repeat().")
        steps, shared = self.testing, {id(weight.value) for weight in self.model.weights}
        own = [variable for variable in steps.variables if id(variable) not in shared]
        with kept([*self.metrics.variables, *own]):
            self.model.reset_metrics()
            reader, done = feed.read(), 0
            while not reader.is_done:
                before_piece(done)
                piece = reader.take(most_steps)
                steps.run(piece, done)
                done += len(piece.shares)
                if not after_piece(done):
                    return None
            return steps.logs()

    def _require_labels(self) -> None:
        if type(self.model).compute_loss is not keras.Model.compute_loss:
            return
        if getattr(self.model, "loss", None) is not None and not self.recipe.labels:
            raise ArgumentError(
                "The model was compiled with a loss, but `label` is not given. Name its column."
            )
        for group in self.recipe.labels.values():
            if group[0].dtype == STRING:
                raise DataError(
                    f"Label {group[0].column!r} holds text, but a loss takes numbers. Map the classes to 0, 1, "
                    "2, ..., e.g. with Spark's StringIndexer or pandas.factorize."
                )

    def _require_fitting_labels(self, y: Any, predicted: Any) -> None:
        """One row broadcasts against anything, so the loss is tried on a row count that no other axis has."""
        tensors = keras.tree.flatten((y, predicted))
        is_stock = type(self.model).compute_loss is keras.Model.compute_loss
        if not is_stock or not all(isinstance(each, tf.Tensor) and each.shape.rank for each in tensors):
            return
        count = next(n for n in itertools.count(2) if all(n not in each.shape for each in tensors))
        labels, outputs = (
            [(None, *each.shape[1:]) for each in keras.tree.flatten(group)] for group in (y, predicted)
        )
        try:
            self.model.compute_loss(
                None, *keras.tree.map_structure(lambda each: tf.repeat(each, count, axis=0), (y, predicted))
            )
        except (ValueError, tf.errors.InvalidArgumentError) as error:
            if labels == outputs or "shape" not in str(error.__cause__ or error):
                return  # the call on the real row raises it, with the user's traceback
            columns = listed(spec.column for group in self.recipe.labels.values() for spec in group)
            raise DataError(
                f"Label {columns} has shape {', '.join(map(str, labels))}, which the loss cannot compare with the "
                f"model's output of shape {', '.join(map(str, outputs))}. For class numbers use a sparse_ loss, and "
                f"for several outputs a dict as `label`. Keras says: {str(error)[:400]}"
            ) from None

    def _refuse_what_cannot_be_shared(self) -> None:
        if self.lockstep.is_alone:
            return
        for layer in all_layers(self.model):
            for option in ("synchronized", "stateful"):
                if getattr(layer, option, False) is True:
                    raise ModelError(
                        f"Layer {layer.name!r} has {option}=True, which several workers cannot honour. "
                        "Remove it, or use workers=1."
                    )
        for weight in self.model.non_trainable_weights:
            if weight.aggregation == "sum":
                raise ModelError(
                    f"Weight {weight.path!r} has aggregation='sum', but several workers average what a step "
                    "assigns. Keep the sum in a metric, or use workers=1."
                )
