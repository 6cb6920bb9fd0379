"""What a function that runs on a node is given."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from tensorkiln.arguments import require_count, require_flag
from tensorkiln.cluster.node import Node
from tensorkiln.collective.mesh import Mesh
from tensorkiln.data.columns.convert import ColumnSpec, to_numpy
from tensorkiln.data.shards import batches
from tensorkiln.data.shards.shard import Shard
from tensorkiln.errors import ArgumentError


class Context:
    """Tells a node its place in the job, and gives it its rows and a sum over the workers.

    `run` passes one to its function, and `fit` to a function that makes a dataset.

    Attributes:
        role: Either "worker" or "ps".
        rank: The node's place among those of its role, from 0.
        size: The number of workers.
        cluster_spec: For each role, the "host:port" that is set aside for each node.

    Example:
        >>> import tensorkiln as tk
        >>> tk.run(lambda ctx: (ctx.role, ctx.rank, ctx.size), workers=2)
        [('worker', 0, 2), ('worker', 1, 2)]
    """

    def __init__(
        self,
        node: Node,
        mesh: Mesh,
        cluster_spec: dict[str, list[str]],
        rows: tuple[Shard, Mapping[str, ColumnSpec], int] | None = None,
    ) -> None:
        self.size, self.cluster_spec = node.job.workers, cluster_spec
        self.role, self.rank = node.job.task(node.index)
        self._mesh, self._rows = mesh, rows
        self._shuffles = 0

    def __repr__(self) -> str:
        return f"Context(role={self.role!r}, rank={self.rank}, size={self.size})"

    @property
    def is_chief(self) -> bool:
        return self.role == "worker" and self.rank == 0

    def batches(
        self, batch_size: int, epochs: int = 1, shuffle: bool = False
    ) -> Iterator[dict[str, np.ndarray]]:
        """Iterates over this worker's rows. The workers may have different numbers of batches.

        Args:
            batch_size: The rows in a batch of this worker. An epoch's last batch may be smaller.
            epochs: The number of passes.
            shuffle: Gives each pass a new order.

        Returns:
            Batches, each a dict of NumPy arrays by column.

        Raises:
            TensorkilnError: If `run` was given no `data`, or this node is a parameter server.
        """
        shard, specs, seeds = self._epochs(batch_size, epochs, shuffle)
        return (batch for seed in seeds() for batch in batches.batches(shard, specs, batch_size, seed))

    def dataset(self, batch_size: int, epochs: int = 1, shuffle: bool = False) -> Any:
        """Returns what `batches` gives as a `tf.data.Dataset`. With `shuffle`, each pass over it has a new order."""
        import tensorflow as tf

        shard, specs, seeds = self._epochs(batch_size, 1, shuffle)
        require_count("epochs", epochs)
        signature = {name: tf.TensorSpec((None, *spec.shape), spec.dtype) for name, spec in specs.items()}
        if any(spec.varies for spec in specs.values()):
            padded = tf.data.Dataset.from_generator(
                lambda: self.batches(batch_size, 1, shuffle), output_signature=signature
            )
            return padded.repeat(epochs)

        def chunks() -> Iterator[dict[str, np.ndarray]]:
            for chunk in batches.chunks(shard, specs, batch_size, next(seeds())):
                yield {name: to_numpy(chunk[name], spec) for name, spec in specs.items()}

        # Python runs once for each large chunk, and TensorFlow cuts the batches from it.
        return (
            tf.data.Dataset.from_generator(chunks, output_signature=signature)
            .rebatch(batch_size)
            .repeat(epochs)
        )

    def all_reduce(self, value: Any) -> Any:
        """Adds up a value over the workers, all of which must make this call.

        Args:
            value: A number, an array, or a dict, list or tuple of those.

        Returns:
            The sums, in the same structure. Every worker gets the same bits.

        Raises:
            TensorkilnError: If the workers' shapes differ, or this node is a parameter server.
        """
        self._require_worker("all_reduce")
        arrays: list[np.ndarray] = []

        def collect(leaf: Any) -> tuple[int, ...]:
            arrays.append(_summable(leaf))
            return arrays[-1].shape

        outline = _outline(_map(value, collect))
        everyone = self._mesh.all_gather((outline, [array.dtype for array in arrays]))
        for rank, (theirs, _) in enumerate(everyone):
            if theirs != everyone[0][0]:
                raise ArgumentError(
                    f"all_reduce got shapes {everyone[0][0]} in worker 0 but {theirs} in worker {rank}. "
                    "Every worker must pass the same shapes."
                )
        dtypes = [np.result_type(*theirs) for theirs in zip(*(dtypes for _, dtypes in everyone), strict=True)]
        totals = iter(
            [
                self._mesh.all_reduce(a.astype(dtype, copy=False))
                for a, dtype in zip(arrays, dtypes, strict=True)
            ]
        )
        return _map(
            value, lambda leaf: next(totals).item() if isinstance(leaf, int | float) else next(totals)[()]
        )

    def _epochs(
        self, batch_size: int, epochs: int, shuffle: bool
    ) -> tuple[Shard, Mapping[str, ColumnSpec], Callable[[], Iterator[tuple[int, ...] | None]]]:
        self._require_worker("batches")
        if self._rows is None:
            raise ArgumentError("This context has no rows. They come from `data` in tk.run(fn, data=...).")
        require_count("batch_size", batch_size)
        require_count("epochs", epochs)
        require_flag("shuffle", shuffle)
        shard, specs, seed = self._rows

        def seeds() -> Iterator[tuple[int, ...] | None]:
            for _ in range(epochs):
                self._shuffles += shuffle
                yield (seed, self._shuffles, self.rank) if shuffle else None

        return shard, specs, seeds

    def _require_worker(self, method: str) -> None:
        if self.role != "worker":
            raise ArgumentError(f"ctx.{method} is for workers, and this node is a ps. Check ctx.role first.")


def _summable(leaf: Any) -> np.ndarray:
    array = np.asarray(leaf)
    if array.dtype.kind not in "biufc":
        raise ArgumentError(f"all_reduce sums numbers and arrays of numbers, but got {repr(leaf)[:80]}.")
    # As in NumPy's own sum, small integers are widened, so that the total does not wrap.
    return array.astype(np.int64) if array.dtype.kind in "biu" and array.itemsize < 8 else array


def _outline(shapes: Any) -> str:
    """Describes a structure of shapes as text, since a key may be any object. Equal ones read the same."""
    if isinstance(shapes, dict):
        return (
            "{" + ", ".join(f"{_key(key)}: {_outline(shapes[key])}" for key in sorted(shapes, key=_key)) + "}"
        )
    if isinstance(shapes, list | tuple) and not all(isinstance(each, int) for each in shapes):
        return ("[{}]" if isinstance(shapes, list) else "({})").format(", ".join(map(_outline, shapes)))
    return repr(shapes)


def _key(key: Any) -> str:
    return repr(key.item() if isinstance(key, np.generic) else key)


def _map(value: Any, function: Callable[[Any], Any]) -> Any:
    if isinstance(value, Mapping):
        results = {key: _map(value[key], function) for key in sorted(value, key=_key)}
        return {key: results[key] for key in value}
    if isinstance(value, list | tuple):
        items = [_map(item, function) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return function(value)
