"""Tells a `ShardedEmbedding` which of its rows this process holds, and how it gets the others."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

import tensorflow as tf

from tensorkiln.data.columns.markers import marker

T = TypeVar("T")
LookUp = Callable[[Any, Any], Any]
"""Takes a layer and a tensor of int64 ids, and returns their rows."""
PADDING = int(marker("int64"))
"""The id that stands for no item, in a layer with a combiner. Any row may be returned for it."""


class RowShare(NamedTuple):
    """Row i of a table belongs to worker i % size, which holds it at i // size."""

    rank: int = 0
    size: int = 1
    is_hollow: bool = False
    """Whether no row is held at all, as in a model that is only traced."""

    def count(self, rows: int) -> int:
        return 0 if self.is_hollow else len(range(self.rank, rows, self.size))


class Sharding(NamedTuple):
    """Applies to the layers that are built while it is in force."""

    share: RowShare = RowShare()
    takes: Callable[[Any, int], bool] = lambda layer, size: True
    """Whether there is room for a layer's share of so many bytes. If not, it is left hollow."""


HOLLOW = Sharding(RowShare(is_hollow=True))
SHARDING: ContextVar[Sharding] = ContextVar("sharding", default=Sharding())  # noqa: B039  (it is frozen)
LOOK_UP: ContextVar[LookUp | None] = ContextVar("look_up", default=None)


@contextlib.contextmanager
def using(variable: ContextVar[T], value: T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def rows_in(table: Any, layer: Any, ids: Any) -> Any:
    """Looks ids up in a variable that holds the layer's whole table."""
    if layer.combiner:
        ids = tf.where(tf.equal(ids, PADDING), tf.constant(0, tf.int64), ids)
    is_known = (ids >= 0) & (ids < layer.input_dim)
    message = [out_of_range(layer), tf.boolean_mask(tf.reshape(ids, [-1]), tf.reshape(~is_known, [-1]))]
    with tf.control_dependencies([tf.debugging.Assert(tf.reduce_all(is_known), message, summarize=3)]):
        return tf.gather(table, ids)


def outline_of_rows(layer: Any, ids: Any) -> Any:
    """Stands in for a lookup in a graph that is analysed and never run. It is alike for any number of workers."""
    return tf.stop_gradient(rows_in(layer.table, layer, ids))


def out_of_range(layer: Any) -> str:
    return f"Layer {layer.name!r} takes ids from 0 to {layer.input_dim - 1:,}, but got the id"
