"""What training and evaluating have in common in a worker: the ring, TensorFlow's set-up and the feeds."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from tensorkiln.cluster.node import Node
from tensorkiln.collective.ring import Ring
from tensorkiln.collective.tensors import Exchange, TensorFlowExchange
from tensorkiln.data.shard import Shard
from tensorkiln.errors import ClusterError
from tensorkiln.train.dataset_feed import DatasetFeed
from tensorkiln.train.feed import Feed, ShardFeed
from tensorkiln.train.messages import DataSet
from tensorkiln.train.settings import DEFAULT_BATCH_SIZE


class Worker:
    def __init__(self, node: Node, ring: Ring, context: Any) -> None:
        """Must be made before any TensorFlow operation runs. `context` is what a data function gets."""
        self.node, self.ring, self._context = node, ring, context
        self.is_chief = ring.rank == 0
        gpus = node.job.gpus
        if gpus and not tf.config.list_physical_devices("GPU"):
            raise ClusterError(
                f"gpus=True, but TensorFlow cannot use GPU {os.environ['CUDA_VISIBLE_DEVICES']}. "
                "Install tensorflow[and-cuda] and the NVIDIA driver where the workers run."
            )
        uses_collectives = ring.size > 1 and (gpus or os.environ.get("TENSORKILN_EXCHANGE") == "tensorflow")
        self.exchange = TensorFlowExchange(ring, node.host, gpus) if uses_collectives else Exchange(ring)
        if not self.is_chief:
            keras.config.disable_interactive_logging()

    def say(self, text: str) -> None:
        if self.is_chief:
            self.node.ask("note", text)

    def feeds(self, sets: Sequence[DataSet], batch_size: int | None) -> list[Feed]:
        cargo = self.node.cargo()
        numbers = iter(range(len(cargo.descriptors)))

        def spilled(name: str) -> Feed:
            number = next(numbers)
            shard = Shard(cargo.descriptors[number], *cargo.notes[self.ring.rank][number])
            profiles = [notes[number][0] for notes in cargo.notes]
            return ShardFeed(name, self.ring, shard, profiles, batch_size or DEFAULT_BATCH_SIZE)

        def made(name: str, function: Callable[[Any], Any]) -> Feed:
            feed = DatasetFeed(name, self.ring, function(self._context), batch_size)
            if feed.fixed_batch:
                self.say(
                    f"Each element of {name} is taken as a batch of {feed.fixed_batch} rows. "
                    "If it is one row, call dataset.batch()."
                )
            return feed

        return [made(each.name, each.function) if each.function else spilled(each.name) for each in sets]
