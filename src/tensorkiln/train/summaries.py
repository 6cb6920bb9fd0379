"""TensorBoard events. The chief writes them to its scratch folder, and sends the new bytes to the driver."""

import contextlib
import itertools
import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import tensorflow as tf

from tensorkiln.layers.sharded_embedding import layer_of
from tensorkiln.model.local_rows import LocalRows
from tensorkiln.model.weights import weight_names


class SummaryWriter:
    def __init__(self, folder: Path | None, every: int, send: Callable[[bytes], None]) -> None:
        """With no folder, nothing is written."""
        self._folder, self._every, self._send = folder, every, send
        self._writer = tf.summary.create_file_writer(str(folder), max_queue=1000) if folder else None
        self._sent = 0
        self._written: dict[str, int] = {}

    @contextlib.contextmanager
    def recording(self, step: Any) -> Iterator[None]:
        """Around a step: the model's own tf.summary calls are recorded at the first step and every so often."""
        if self._writer is None:
            yield
            return
        with (
            self._writer.as_default(step),
            tf.summary.record_if(lambda: (step % self._every == 0) | (step == 1)),
        ):
            yield

    def scalars(self, step: int, values: Mapping[str, Any]) -> None:
        if self._writer is None:
            return
        with self._writer.as_default(step):
            for name, value in values.items():
                if isinstance(value, numbers.Real) and self._written.get(name) != step:
                    self._written[name] = step
                    tf.summary.scalar(name, value)

    def written_at(self, step: int) -> list[str]:
        return [name for name, last in self._written.items() if last == step]

    def skip(self, step: int, names: Iterable[str]) -> None:
        """These were written before the checkpoint that the run resumes from."""
        self._written |= dict.fromkeys(names, step)

    def histograms(self, step: int, model: Any) -> None:
        if self._writer is None:
            return
        with self._writer.as_default(step):
            for name, weight in zip(weight_names(model), model.weights, strict=True):
                if layer := layer_of(weight):  # its first block stands for a table
                    for _, rows in itertools.islice(LocalRows.of(layer).own_blocks(), 1):
                        tf.summary.histogram(f"weights/{name}", rows)
                elif "float" in weight.dtype:
                    tf.summary.histogram(f"weights/{name}", weight.value)

    def send(self) -> None:
        if self._writer is None or self._folder is None:
            return
        self._writer.flush()
        with next(self._folder.iterdir()).open("rb") as file:
            file.seek(self._sent)
            events = file.read()
        self._sent += len(events)
        if events:
            self._send(events)
