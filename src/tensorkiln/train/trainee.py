"""A model in a worker, with the way from columns to its steps."""

import contextlib
import functools
import itertools
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tensorkiln.collective.tensors import Exchange
from tensorkiln.data.nesting import STRING, listed
from tensorkiln.errors import ArgumentError, DataError, ModelError, TensorkilnError
from tensorkiln.model.building import eager_builds, with_open_or_fixed_batch
from tensorkiln.model.graphs import is_from_keras, trace
from tensorkiln.model.inputs import Assemble
from tensorkiln.model.layers import all_layers, watching_adaptables
from tensorkiln.model.recipe import Recipe
from tensorkiln.model.weights import has_own_train_step
from tensorkiln.train.feed import Feed, ShardFeed
from tensorkiln.train.metrics import Logs, MetricState, kept
from tensorkiln.train.parallel.chief import gathered
from tensorkiln.train.parallel.lockstep import Lockstep
from tensorkiln.train.parallel.part import NeedsExchange, Unsplittable
from tensorkiln.train.step_loop import StepLoop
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
        self.metrics = MetricState(model, self.ring)
        self.lockstep = Lockstep(exchange, self.metrics)
        self.batch_size: int | None = None
        """The rows of a step, if the model cannot be traced without knowing their number."""
        self._say = say
        self._testing: Steps | None = None
        self._feed: Feed
        self._trains_on_chief = False

    def rehearse(self, feed: Feed) -> list[Any]:
        """Builds the model, its loss and its metrics by tracing them. Returns the adaptable layers that it calls."""
        model, used, self._feed = self.model, {}, feed
        self._require_whole_batches()

        def note(layer: Any, inputs: Any, proceed: Any) -> Any:
            used[id(layer)] = layer
            return proceed()

        def build(arrays: dict[str, Any]) -> None:
            x, y, weight = keras.utils.unpack_x_y_sample_weight(self.data(arrays))
            with watching_adaptables(note):
                predicted = model(x, training=False) if self.is_callable else None
            if not has_own_train_step(model):
                self._require_labels()
                self._require_fitting_labels(y, predicted)
                model.compute_loss(x, y, predicted, weight)
                model.compute_metrics(x, y, predicted, weight)

        def attempt(rows: int | None) -> None:
            specs = self.recipe.specs
            with tf.variable_creator_scope(_created_at_once):
                trace(
                    build,
                    {key: tf.TensorSpec([rows, *spec.shape], spec.dtype) for key, spec in specs.items()},
                )
            self.batch_size = rows

        try:
            with_open_or_fixed_batch(attempt, lambda: self._rows_of_a_step)
        except TensorkilnError:
            raise
        except Exception:  # whatever a model raises that only runs eagerly
            if not model.run_eagerly:
                raise
            with kept(model.variables), eager_builds():
                build(self._first_batch())
            model.reset_metrics()
        if not has_own_train_step(model) and model.optimizer is not None and not model.optimizer.built:
            model.optimizer.build(model.trainable_weights)
        return list(used.values())

    def steps(
        self, method: str, wrap: Callable[[Step], Step] = lambda step: step, class_weight: Any = None
    ) -> Steps:
        """Traces the model's `train_step` or `test_step`, split among the workers if that is shown to be right."""
        step = getattr(self.model, method)

        def traced(run: Step, rows: int | None = None) -> StepLoop:
            prepare = functools.partial(self.data, class_weight=class_weight)
            with tf.variable_creator_scope(_created_at_once):
                return StepLoop(wrap(run), prepare, self.recipe, self.model.run_eagerly, rows)

        def whole(rows: int | None) -> StepLoop:
            compiled = self.model.jit_compile and not self.model.run_eagerly
            self.batch_size = rows = rows or self.batch_size
            return traced(lambda batch, part, number: self.lockstep.whole(step, batch, compiled), rows)

        # What training changes besides variables, such as a mutable table, is only in the chief.
        if self.ring.size > 1 and not self._trains_on_chief:
            loop, reason = self._split(method, traced)
            reason = next(filter(None, self.ring.gather(reason)), None)
            if loop and not reason:
                return Steps(loop, self.ring, self.metrics, self.lockstep.assigned, None)
        loop = with_open_or_fixed_batch(whole, lambda: self._rows_of_a_step)
        if self.ring.size == 1:
            return Steps(loop, self.ring, self.metrics, self.lockstep.assigned, None)
        if not self._trains_on_chief:
            self._say(
                f"Worker 0 runs each {method} on the whole batch, and the others only read rows. Splitting it is "
                f"not shown to give the same result, because of {reason}. Where rows mix on purpose, "
                "tk.all_gather before that place may let the workers share the rest."
            )
            self._trains_on_chief = method == "train_step"
        return Steps(loop, self.ring, self.metrics, self.lockstep.assigned, self._replicated)

    def _split(self, method: str, traced: Callable[[Step], StepLoop]) -> tuple[StepLoop | None, str | None]:
        """The split step, or the reason why there is none."""
        if self.model.run_eagerly or self.batch_size:
            return None, "run_eagerly=True" if self.model.run_eagerly else "its fixed batch size"
        step = getattr(self.model, method)
        is_stock = getattr(step, "__func__", None) is getattr(keras.Model, method)
        # A step that is a tf.function is traced in place, so that the hooks reach into it.
        step = getattr(step, "python_function", step)

        def split(compiled: bool) -> StepLoop:
            return traced(lambda batch, part, number: self.lockstep.split(step, batch, part, compiled))

        try:
            with eager_builds():
                if self.model.jit_compile and is_stock:
                    with contextlib.suppress(NeedsExchange):
                        return split(compiled=True), None
                loop = split(compiled=False)
        except Unsplittable as error:
            return None, str(error)
        except Exception as error:  # if the fault is the model's own, tracing the whole step raises it again
            return None, f"an error in tracing it ({type(error).__name__}: {str(error).strip()[:200]})"
        if self.model.jit_compile:
            self._say(f"This {method} exchanges values midway, so it runs without jit_compile.")
        return loop, None

    def _replicated(self) -> list[Any]:
        slots = [variable for each in self.lockstep.optimizers.values() for variable in each.variables]
        return [*self.model.variables, *slots, *self.metrics.variables]

    @functools.cached_property
    def _rows_of_a_step(self) -> int:
        if isinstance(self._feed, ShardFeed):
            return min(self._feed.schedule.batch_size, self._feed.schedule.rows)
        return self._feed.read().take(1).rows

    def _first_batch(self) -> dict[str, Any]:
        return {
            key: tf.constant(values)
            for key, values in gathered(self._feed.read().take(1), self.ring).arrays.items()
        }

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

    def _require_whole_batches(self) -> None:
        if not isinstance(self._feed, ShardFeed):
            return
        rows, size = self._feed.schedule.rows, self._rows_of_a_step
        for layer in all_layers(self.model):
            if isinstance(layer, keras.layers.RNN) and layer.stateful and layer.built:
                kept_rows = keras.tree.flatten(layer.states)[0].shape[0]
                if size != kept_rows or rows % size:
                    raise DataError(
                        f"Layer {layer.name!r} is stateful and keeps a state for each of {kept_rows} rows, but "
                        f"{self._feed.name} has {rows:,} rows in batches of {size}. Pass batch_size={kept_rows}, "
                        "and a whole number of batches."
                    )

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
        """An open number of rows broadcasts against anything, so the loss is traced with a known one.

        For Keras's losses it is one that no other axis has. A user's may need whole groups, so it gets the real one.
        """
        tensors = keras.tree.flatten((y, predicted))
        is_stock = type(self.model).compute_loss is keras.Model.compute_loss
        if not is_stock or not all(isinstance(each, tf.Tensor) and each.shape.rank for each in tensors):
            return
        labels, outputs = (
            [(None, *each.shape[1:]) for each in keras.tree.flatten(group)] for group in (y, predicted)
        )
        if labels == outputs or any(each.shape[0] is not None for each in keras.tree.flatten(predicted)):
            return
        losses = [getattr(each, "fn", each) for each in keras.tree.flatten(self.model.loss)]
        if all(each is None or isinstance(each, str) or is_from_keras(each) for each in losses):
            count = next(n for n in itertools.count(2) if all(n not in each.shape for each in tensors))
        elif isinstance(self._feed, ShardFeed):
            count = self._rows_of_a_step
        else:
            return
        try:
            counted = keras.tree.map_structure(
                lambda each: tf.ensure_shape(each, [count, *each.shape[1:]]), (y, predicted)
            )
            self.model.compute_loss(None, *counted)
        except ValueError as error:
            if "shape" not in str(error.__cause__ or error):
                return  # tracing the step raises it, with the user's traceback
            columns = listed(spec.column for group in self.recipe.labels.values() for spec in group)
            raise DataError(
                f"Label {columns} has shape {', '.join(map(str, labels))}, which the loss cannot compare with the "
                f"model's output of shape {', '.join(map(str, outputs))}. For class numbers use a sparse_ loss, and "
                f"for several outputs a dict as `label`. Keras says: {str(error)[:400]}"
            ) from None


def _created_at_once(create: Any, **options: Any) -> Any:
    """A trace leaves its variables' first values for later, and one that is given up never gives them any."""
    with contextlib.nullcontext() if tf.is_symbolic_tensor(options.get("initial_value")) else tf.init_scope():
        return create(**options)
