"""The mesh's sums and gathers, as operations in a TensorFlow graph."""

import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tensorkiln.cluster.net.addresses import address_of
from tensorkiln.cluster.net.firewall import admitting
from tensorkiln.cluster.platforms import tf_config
from tensorkiln.collective.mesh import Mesh

_BUCKET_VALUES = 1 << 20


class Exchange:
    """The operations are stateful, so a graph runs them in the order in which they were traced."""

    def __init__(self, mesh: Mesh) -> None:
        self.mesh = mesh

    def sum(self, tensors: Sequence[Any], scale: Any = None) -> list[Any]:
        """Each tensor's sum over the workers, after each worker has scaled its own. A scale of 0 hides NaN."""
        totals: list[Any] = [None] * len(tensors)
        for dtype, members in _buckets(tensors):
            flat = tf.concat([tf.reshape(tf.cast(tensors[n], dtype), [-1]) for n in members], 0)
            if scale is not None:
                flat = tf.math.multiply_no_nan(flat, tf.cast(scale, dtype))
            parts = tf.split(self._sum_buffer(flat), [tf.size(tensors[n]) for n in members])
            for n, part in zip(members, parts, strict=True):
                totals[n] = tf.cast(tf.reshape(part, tf.shape(tensors[n])), tensors[n].dtype)
        return totals

    def gather(self, tensors: Sequence[Any]) -> list[Any]:
        """Each tensor's rows from all workers, in rank order."""

        def join(*arrays: np.ndarray) -> list[np.ndarray]:
            return [np.concatenate(parts) for parts in zip(*self.mesh.all_gather(arrays), strict=True)]

        joined = tf.nest.flatten(tf.numpy_function(join, tensors, [tensor.dtype for tensor in tensors]))
        for whole, own in zip(joined, tensors, strict=True):
            whole.set_shape([None, *own.shape[1:]])
        return joined

    def _sum_buffer(self, flat: Any) -> Any:
        return tf.ensure_shape(tf.numpy_function(self.mesh.all_reduce, [flat], flat.dtype), flat.shape)


class TensorFlowExchange(Exchange):
    """Sums through TensorFlow's collectives: NCCL between GPUs, so that gradients stay on them.

    It must be made before any other operation runs.
    """

    def __init__(self, mesh: Mesh, workers: Sequence[str], gpus: bool) -> None:
        """`workers` holds a free "host:port" for each."""
        super().__init__(mesh)
        os.environ["TF_CONFIG"] = tf_config({"worker": workers}, "worker", mesh.rank)
        addresses = [address_of(worker) for worker in workers]
        hosts = [*(host for host, _ in addresses), *mesh.callers(addresses)]
        with admitting(hosts, addresses[mesh.rank][1]):
            # Making it starts the server, and switches the collectives on. Its scope is never entered.
            self._strategy = tf.distribute.MultiWorkerMirroredStrategy()
        self._device, self._hint = ("GPU:0", "nccl") if gpus else ("CPU:0", "ring")
        self._next_key: Callable[[], int] = itertools.count(1 << 20).__next__

    def _sum_buffer(self, flat: Any) -> Any:
        with tf.device(self._device):
            return tf.raw_ops.CollectiveReduceV2(
                input=flat,
                group_size=self.mesh.size,
                group_key=1 << 20,
                instance_key=self._next_key(),
                ordering_token=[],
                merge_op="Add",
                final_op="Id",
                communication_hint=self._hint,
            )


def _buckets(tensors: Sequence[Any]) -> Iterator[tuple[Any, list[int]]]:
    """Small tensors cross together. A large one crosses alone, which saves copying it into a buffer."""
    for dtype in (tf.float32, tf.float64):
        members: list[int] = []
        size = 0
        for number, tensor in enumerate(tensors):
            if (tensor.dtype == tf.float64) != (dtype == tf.float64):
                continue
            values = tensor.shape.num_elements() or 0  # a gradient's shape may be known only when it runs
            if members and size + values > _BUCKET_VALUES:
                yield dtype, members
                members, size = [], 0
            members.append(number)
            size += values
        if members:
            yield dtype, members
