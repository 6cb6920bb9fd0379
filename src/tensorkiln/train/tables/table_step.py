"""Gives one step of a model its sharded tables: their rows on the way forward, and their updates on the way back."""

import contextlib
import itertools
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

import tensorflow as tf

from tensorkiln.errors import ModelError
from tensorkiln.layers.sharded_embedding import layer_of
from tensorkiln.layers.sharding import LOOK_UP, using
from tensorkiln.model.keras_hooks import hooked
from tensorkiln.train.parallel.gradients import ExchangedLater, is_alike
from tensorkiln.train.parallel.local_batch import CURRENT_BATCH
from tensorkiln.train.tables.early_ids import EarlyIds
from tensorkiln.train.tables.fetch import Fetch, RowUses
from tensorkiln.train.tables.sharded_tables import ShardedTables
from tensorkiln.train.tables.touched_rows import apply_scaled, global_factor
from tensorkiln.train.tables.updates import (
    RULES,
    RowGradient,
    clipping_factor,
    squares_each_use,
    sum_of_squares,
)


@dataclass(frozen=True, eq=False)
class _Lookup:
    layer: Any
    fetch: Fetch
    number: int
    rows: Any
    is_taped: bool
    is_alike: bool
    """Whether all workers look up the same ids, which plain Keras would look up once."""


class TableGradient(ExchangedLater):
    """What a gradient tape gives for a sharded table. Only an optimizer can use it."""

    def __init__(self, layer: Any, parts: list[tuple[_Lookup, Any]]) -> None:
        self.layer, self.parts = layer, parts

    def _refuse(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise ModelError(
            f"The train_step computes with the gradient of ShardedEmbedding {self.layer.name!r}, which is spread "
            "over the workers. Pass it to the optimizer as it is, and give that clipnorm or global_clipnorm."
        )

    __tf_tensor__ = __array__ = __neg__ = __add__ = __radd__ = __sub__ = __rsub__ = _refuse
    __mul__ = __rmul__ = __truediv__ = __pow__ = _refuse
    shape = dtype = values = indices = property(_refuse)


class TableStep:
    def __init__(self, tables: ShardedTables, early: EarlyIds | None, presence: Any) -> None:
        """`presence` is 0 in a worker whose gradients do not count."""
        self._tables, self._early, self._presence = tables, early, presence
        self._layers = tables.layers
        self._graph = None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
        self._prefetched: dict[Any, list[Any]] | None = None
        self._lookups: list[_Lookup] = []
        self._tapes: list[Any] = []
        self._own: set[Any] = set()
        self._owners: dict[Any, Any] = {}

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        with (
            using(LOOK_UP, self._look_up),
            hooked("tape_enter", self._enter),
            hooked("tape_exit", self._exit),
            hooked("tape_gradient", self._gradient),
            hooked("optimizer_apply", self._apply),
        ):
            yield
        self._require_no_other_use()

    def _enter(self, original: Any, tape: Any) -> Any:
        self._tapes.append(tape)
        return original(tape)

    def _exit(self, original: Any, tape: Any, *error: Any) -> Any:
        self._tapes.remove(tape)
        return original(tape, *error)

    def _look_up(self, layer: Any, ids: Any) -> Any:
        self._require_own_graph(layer)
        batch = CURRENT_BATCH.get()
        with self._ours():
            fetch, number = self._prefetch_of(layer, ids) or (
                Fetch(self._tables.mesh, [(layer, ids)], self._presence),
                0,
            )
            fetched, positions = fetch.result(number)
            positions = tf.ensure_shape(positions, ids.shape)
        if batch:  # to the analysis this is a lookup of the ids in a weight
            batch.declare_shared(fetched, is_stored=True)
            batch.scope.given[positions.name] = batch.value(ids)
        rows = tf.stop_gradient(tf.gather(fetched, positions))
        for tape in self._tapes if layer.trainable else ():
            tape.watch(rows)
        is_shared = bool(batch and self._tapes and layer.trainable and is_alike(batch, ids))
        self._lookups.append(_Lookup(layer, fetch, number, rows, bool(self._tapes), is_shared))
        return rows

    def _prefetch_of(self, layer: Any, ids: Any) -> tuple[Fetch, int] | None:
        """The first call fetches the rows of all early lookups. Each is handed out once."""
        if self._early is None or not tf.is_symbolic_tensor(ids):
            return None
        if self._prefetched is None:
            self._prefetched, lookups = {}, self._early.computed()
            fetch = Fetch(self._tables.mesh, lookups, self._presence) if lookups else None
            for number, (each, own) in enumerate(lookups):
                self._prefetched.setdefault((each, self._early.key(own)), []).append((fetch, number))
        waiting = self._prefetched.get((layer, self._early.key(ids)))
        return waiting.pop() if waiting else None

    def _gradient(
        self, original: Any, tape: Any, target: Any, sources: Any, *rest: Any, **keywords: Any
    ) -> Any:
        flat = tf.nest.flatten(sources)
        layers = list(map(layer_of, flat))
        if not any(layers):
            return original(tape, target, sources, *rest, **keywords)
        lookups = [each for each in self._lookups if each.layer in layers]
        plain = [source for source, layer in zip(flat, layers, strict=True) if not layer]
        found = original(tape, target, [*plain, *(each.rows for each in lookups)], *rest, **keywords)
        parts = [pair for pair in zip(lookups, found[len(plain) :], strict=True) if pair[1] is not None]

        def of_table(layer: Any) -> TableGradient | None:
            own = [(lookup, tf.convert_to_tensor(each)) for lookup, each in parts if lookup.layer is layer]
            return TableGradient(layer, own) if own else None

        others = iter(found)
        return tf.nest.pack_sequence_as(
            sources, [of_table(each) if each else next(others) for each in layers]
        )

    def _apply(self, original: Any, optimizer: Any, grads: Any, trainable_variables: Any = None) -> Any:
        grads = list(grads)
        pairs = list(zip(grads, trainable_variables or [None] * len(grads), strict=True))
        sharded: list[tuple[Any, Any]] = [
            (g, layer_of(v)) for g, v in pairs if isinstance(g, TableGradient) or layer_of(v)
        ]
        if not sharded:
            return original(optimizer, grads, trainable_variables)
        given = [gradient for gradient, _ in sharded if gradient is not None]
        for gradient, layer in sharded:
            self._require_own_graph(layer or gradient.layer)
            if gradient is None and any(each.layer is layer and not each.is_taped for each in self._lookups):
                raise ModelError(
                    f"ShardedEmbedding {layer.name!r} gets no gradient. Call it within a tf.GradientTape, or give it "
                    "trainable=False."
                )
            if gradient is None:
                warnings.warn(
                    f"ShardedEmbedding {layer.name!r} has no gradient, so it is not trained.", stacklevel=2
                )
            elif getattr(gradient, "layer", None) is not layer:
                raise ModelError(
                    f"The train_step does not pair ShardedEmbedding {(layer or gradient.layer).name!r} with its "
                    "gradient from the tape. Call optimizer.apply(gradients, weights) with both as they are."
                )
        self._early = None  # later lookups must see the update
        plain = [(g, v) for g, v in pairs if not layer_of(v)]
        self._update(original, optimizer, given, plain if any(g is not None for g, _ in plain) else [])
        return None

    def _update(
        self, apply: Any, optimizer: Any, given: list[TableGradient], plain: list[tuple[Any, Any]]
    ) -> None:
        owners = {each.layer: self._tables.optimizer_for(each.layer, optimizer) for each in given}
        for layer, owner in owners.items():
            if self._owners.setdefault(layer, owner) is not owner:
                raise ModelError(
                    f"Two optimizers update ShardedEmbedding {layer.name!r}, which keeps the state of one. Give the "
                    "layer an optimizer of its own, or add up the losses."
                )
        with self._ours():
            uses = {each.layer: self._uses(each, optimizer, owners[each.layer]) for each in given}
            squares = self._sums_of_squares({k: own for k, own in uses.items() if _clips_norm(owners[k])})
            gradients = self._exchanged(uses, owners)
        factors = {
            each: global_factor(
                each, plain if each is optimizer else [], [squares[k] for k in owners if owners[k] is each]
            )
            for each in dict.fromkeys([optimizer, *owners.values()])
            if each.global_clipnorm
        }
        with self._ours():
            for layer, owner in owners.items():
                gradient = gradients[layer]
                if owner.clipnorm:
                    gradient = gradient.scaled(clipping_factor(squares[layer], owner.clipnorm))
                elif owner.global_clipnorm:
                    gradient = gradient.scaled(factors[owner])
                self._tables.update(layer, owner, gradient)
        for each in dict.fromkeys([optimizer, *owners.values()]):
            if each is not optimizer or not plain:
                each.iterations.assign_add(1)
            elif each.global_clipnorm:
                apply_scaled(apply, each, plain, factors[each])
            else:
                apply(each, *map(list, zip(*plain, strict=True)))

    def _uses(self, gradient: TableGradient, applier: Any, owner: Any) -> list[tuple[Fetch, RowUses]]:
        """Returns the gradients by the rows of each lookup, as zeros where they must not count."""
        found = []
        for lookup, values in gradient.parts:
            weight = self._presence
            if lookup.is_alike:
                (values,) = self._tables.exchange.sum([values], weight)
                weight = tf.cast(CURRENT_BATCH.get().collectives.has_first_row(), tf.float32)
            values = tf.math.multiply_no_nan(
                values, tf.cast(weight / (applier.loss_scale_factor or 1), values.dtype)
            )
            if owner.clipvalue:
                values = tf.clip_by_value(values, -owner.clipvalue, owner.clipvalue)
            found.append((lookup.fetch, RowUses(lookup.number, values, weight)))
        return found

    def _sums_of_squares(self, uses: dict[Any, list[tuple[Fetch, RowUses]]]) -> dict[Any, Any]:
        own = [sum_of_squares([each.gradient for _, each in parts]) for parts in uses.values()]
        totals = self._tables.exchange.sum(own)
        if batch := CURRENT_BATCH.get():
            totals = list(map(batch.declare_shared, totals))
        return dict(zip(uses, totals, strict=True))

    def _exchanged(
        self, uses: dict[Any, list[tuple[Fetch, RowUses]]], owners: dict[Any, Any]
    ) -> dict[Any, RowGradient]:
        by_fetch: dict[Fetch, list[RowUses]] = {}
        for fetch, each in itertools.chain(*uses.values()):
            by_fetch.setdefault(fetch, []).append(each)
        with_squares = {layer for layer, owner in owners.items() if squares_each_use(owner)}
        lazy = {layer for layer, owner in owners.items() if RULES[type(owner)].is_lazy}
        arrived = [fetch.gradients(own, with_squares, lazy) for fetch, own in by_fetch.items()]
        parts = {layer: [each[layer] for each in arrived if layer in each] for layer in owners}
        return {layer: own[0] if len(own) == 1 else RowGradient.merged(own) for layer, own in parts.items()}

    @contextlib.contextmanager
    def _ours(self) -> Iterator[None]:
        """Marks operations whose side effects differ between the workers, and rightly so."""
        batch, before = CURRENT_BATCH.get(), len(self._graph.get_operations()) if self._graph else 0
        with batch.trusted() if batch else contextlib.nullcontext():
            yield
        self._own.update(self._graph.get_operations()[before:] if self._graph else ())

    def _require_own_graph(self, layer: Any) -> None:
        if layer not in self._layers:
            raise ModelError(
                f"ShardedEmbedding {layer.name!r} is no layer of the model. Make it an attribute."
            )
        if self._graph is not (None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()):
            raise ModelError(
                f"ShardedEmbedding {layer.name!r} is used within a tf.function, a branch or a loop, where the "
                "workers cannot exchange its rows. Drop @tf.function, or call the layer before the branch or loop."
            )

    def _require_no_other_use(self) -> None:
        layers = {id(layer.table.handle): layer for layer in self._layers}
        for outer, inner in self._graph.captures if self._graph else ():
            if id(outer) in layers and (others := set(inner.consumers()) - self._own):
                raise ModelError(
                    f"The step reads the table of ShardedEmbedding {layers[id(outer)].name!r} itself, at "
                    f"{min(each.name for each in others)!r}, but each worker has only a part. Call the layer on "
                    "ids, outside any tf.function, and leave its weight out of penalties."
                )


def _clips_norm(optimizer: Any) -> bool:
    return bool(optimizer.clipnorm or optimizer.global_clipnorm)
