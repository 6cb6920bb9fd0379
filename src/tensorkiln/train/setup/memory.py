"""Refuses a model that cannot fit the workers' memory, before the kernel would kill them for it."""

import contextlib
import math
import socket
from collections import Counter
from pathlib import Path
from typing import Any

import psutil
import tensorflow as tf

from tensorkiln.collective.mesh import Mesh
from tensorkiln.errors import ClusterError
from tensorkiln.layers.sharded_embedding import layer_of
from tensorkiln.model.layers import sharded_layers
from tensorkiln.train.tables.updates import RULES

_WORKING_BYTES = 200 << 20
"""What a worker needs at least for its batches, traces and exchanges."""


class MemoryBudget:
    """What the worker with the least has for a model. Every worker must make one, before it builds anything."""

    def __init__(self, mesh: Mesh, on_gpu: bool) -> None:
        self._workers, self._on_gpu = mesh.size, on_gpu
        limits = [limit for theirs in mesh.all_gather(_limits()) for limit in theirs]
        sharers = Counter(place for place, _ in limits)
        least = min(free // sharers[place] for place, free in limits)
        self.bytes = max(least - _WORKING_BYTES, _WORKING_BYTES)  # a small model is never the cause
        self._taken = 0

    def takes(self, layer: Any, size: int) -> bool:
        """Whether a table of which this worker would have `size` bytes may be made."""
        self._taken += size
        return self._taken <= self.bytes

    def require_room(self, model: Any, trains: bool, averages: bool) -> None:
        """Counts only what is sure to be needed: the weights, their averages, and the known optimizers' slots."""
        sharded = replicated = 0
        for weight in model.weights:
            layer, item = layer_of(weight), tf.as_dtype(weight.dtype).size
            optimizer = (layer and layer.optimizer) or model.optimizer
            rule = next((RULES[kind] for kind in type(optimizer).__mro__ if kind in RULES), None)
            copies = 1 + (trains and weight.trainable) * (
                averages + len(rule.slots(optimizer) if rule else ())
            )
            if layer:
                sharded += layer.input_dim * layer.output_dim * item * copies
            elif not self._on_gpu:
                replicated += math.prod(weight.shape) * item * copies
        is_hollow = any(layer.share.is_hollow for layer in sharded_layers(model))
        if replicated + sharded / self._workers <= self.bytes and not is_hollow:
            return
        need = (
            f"The model needs {_size(replicated + sharded / self._workers)} in each of {self._workers} workers, "
            f"which have {_size(self.bytes)} free each: with the optimizer's state, {_size(sharded)} of sharded "
            f"tables in all, and {_size(replicated)} that every worker holds."
        )
        if replicated >= self.bytes:
            raise ClusterError(
                f"{need} Use tk.layers.ShardedEmbedding for large tables, or workers with more memory."
            )
        workers = max(math.ceil(sharded / (self.bytes - replicated)), self._workers + 1)
        raise ClusterError(
            f"{need} Use {workers:,} workers with as much memory each, on more hosts if need be."
        )


def _limits() -> list[tuple[Any, int]]:
    """Names this host and any container, each with its free bytes. A cache of files counts as free."""
    host = socket.gethostname()
    limits: list[tuple[Any, int]] = [(host, psutil.virtual_memory().available)]
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        file = Path("/sys/fs/cgroup", name)
        with contextlib.suppress(OSError, ValueError):  # not this version of cgroups, or no limit
            free = int(file.read_text()) - psutil.Process().memory_info().rss
            limits.append(((host, file.stat().st_ino), free))
    return limits


def _size(size: float) -> str:
    return f"{size / 1e9:,.1f} GB"
