"""Sums and gathers over the workers, through which gradients flow.

Each worker differentiates its own term of the global loss, so the gradient by an exchanged value is the sum of all
workers' gradients by it.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tensorkiln.collective.tensors import Exchange
from tensorkiln.errors import ModelError
from tensorkiln.train.parallel.local_batch import BatchShare, NeedsExchange, Unsplittable, places


class Collectives:
    def __init__(self, exchange: Exchange | None, part: BatchShare) -> None:
        """`exchange` is None within a function that XLA compiles."""
        self._exchange, self.part = exchange, part
        self.presence = tf.sign(part.share)
        """1, or 0 in a worker whose row is a stand-in."""
        self._is_differentiating = False

    @property
    def exchange(self) -> Exchange:
        if self._exchange is None:
            raise NeedsExchange
        return self._exchange

    @contextlib.contextmanager
    def differentiating(self) -> Iterator[None]:
        self._is_differentiating = True
        try:
            yield
        finally:
            self._is_differentiating = False

    def weight(self, power: int, dtype: Any) -> Any:
        """Returns this worker's share of the batch to a power, or 0 if it has only a stand-in row."""
        share = self.part.share
        return tf.cast(tf.where(share > 0, share ** float(power), 0.0), dtype)

    def all_reduce(self, tensors: Sequence[Any], powers: Sequence[int]) -> list[Any]:
        """Sums each tensor over the workers, weighted by a power of their shares."""
        exchange = self.exchange

        @tf.custom_gradient
        def summed(*terms: Any) -> Any:
            return exchange.sum(terms, self.presence), lambda *gradients: self._total(gradients, terms)

        # 16-bit floats would overflow, and 32-bit ones round integers.
        wide = [
            tf.cast(each, tf.float32 if each.dtype.size < 8 and each.dtype.is_floating else tf.float64)
            for each in tensors
        ]
        totals = summed(*(each * self.weight(n, each.dtype) for each, n in zip(wide, powers, strict=True)))
        return [
            tf.cast(total if own.dtype.is_floating else tf.round(total), own.dtype)
            for total, own in zip(totals, tensors, strict=True)
        ]

    def all_gather(self, tensors: Sequence[Any]) -> list[Any]:
        """Gathers each tensor's rows from all workers, in the global batch's order."""
        *wholes, own_places = self._gathered([tf.stop_gradient(each) for each in tensors])
        floats = [n for n, each in enumerate(tensors) if each.dtype.is_floating]

        @tf.custom_gradient
        def linked(*own: Any) -> Any:
            def backward(*gradients: Any) -> list[Any]:
                totals = self._total(gradients, [wholes[n] for n in floats])
                rows = [tf.gather(each, own_places) for each in totals]
                return [tf.where(self.presence > 0, each, tf.zeros_like(each)) for each in rows]

            return [tf.identity(wholes[n]) for n in floats], backward

        results = dict(zip(floats, linked(*(tensors[n] for n in floats)), strict=True)) if floats else {}
        return [results.get(n, whole) for n, whole in enumerate(wholes)]

    def has_first_row(self) -> Any:
        """True in exactly one worker, which has a real row."""
        rank = self.exchange.mesh.rank
        return self._gathered([tf.constant([rank])])[0][0] == rank

    def _gathered(self, tensors: list[Any]) -> list[Any]:
        """The whole tensors, and last the places of this worker's rows in them."""
        mesh = self.exchange.mesh

        def join(share: Any, lead: Any, *arrays: np.ndarray) -> list[np.ndarray]:
            everyone = mesh.all_gather([each if share else each[:0] for each in arrays])
            shapes = {tuple(each.shape[1:] for each in theirs) for theirs in everyone}
            if len(shapes) > 1:
                mesh.failure = ModelError(
                    f"A loss or metric needs the whole batch, but the workers' rows have the shapes {shapes}. Give "
                    "them one shape, or use workers=1."
                )
                raise mesh.failure
            counts = [len(theirs[0]) for theirs in everyone]
            found = places(counts, int(lead))
            order, own = np.argsort(found), np.split(found, np.cumsum(counts))[mesh.rank]
            wholes = [np.concatenate(parts)[order] for parts in zip(*everyone, strict=True)]
            return [*wholes, own.astype(np.int32) if share else np.zeros(len(arrays[0]), np.int32)]

        dtypes = [*(each.dtype for each in tensors), tf.int32]
        results = tf.numpy_function(join, [self.part.share, self.part.lead, *tensors], dtypes)
        for result, own in zip(results, [*tensors, tf.zeros([1])], strict=True):
            result.set_shape([None, *own.shape[1:]])
        return list(results)

    def _total(self, gradients: Sequence[Any], like: Sequence[Any]) -> list[Any]:
        if not self._is_differentiating:
            raise Unsplittable("a gradient that is not taken by GradientTape.gradient")
        dense = [
            tf.zeros_like(other) if each is None else tf.convert_to_tensor(each)
            for each, other in zip(gradients, like, strict=True)
        ]
        return self.exchange.sum(dense, self.presence)
