"""Writes and reads TensorBoard's event files in any folder."""

import copy
import secrets
import time
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf

from tensorkiln.compat._graph.mirror import download, mirror_of
from tensorkiln.compat._graph.stored_graphs import remove_credentials
from tensorkiln.storage import InputFile, scratch_folder

_PREFIX = "events.out.tfevents."


class FileWriter(tf.summary.FileWriter):
    """`tf.summary.FileWriter`, for a path or a URI."""

    def __init__(
        self,
        logdir: Any,
        graph: Any = None,
        max_queue: int = 10,
        flush_secs: float = 120,
        graph_def: Any = None,
        filename_suffix: str | None = None,
        session: Any = None,
    ) -> None:
        self._mirror, self._push_seconds, self._pushed = mirror_of(logdir), flush_secs, time.monotonic()
        # TensorFlow names the file by host and second, so two writers would overwrite each other.
        suffix = f".{secrets.token_hex(4)}{filename_suffix or ''}"
        super().__init__(str(self._mirror.local), graph, max_queue, flush_secs, graph_def, suffix, session)

    def get_logdir(self) -> str:
        return str(self._mirror.folder)

    def add_meta_graph(self, meta_graph_def: Any, global_step: Any = None) -> None:
        stored = copy.deepcopy(meta_graph_def)
        remove_credentials(stored.graph_def)
        super().add_meta_graph(stored, global_step)

    def _add_graph_def(self, graph_def: Any, global_step: Any = None) -> None:
        super()._add_graph_def(remove_credentials(copy.deepcopy(graph_def)), global_step)

    def add_summary(self, summary: Any, global_step: Any = None) -> None:
        super().add_summary(summary, global_step)
        if time.monotonic() > self._pushed + self._push_seconds:
            self.flush()

    def flush(self) -> None:
        super().flush()
        self._push()

    def close(self) -> None:
        super().close()
        self._push()

    def _push(self) -> None:
        self._mirror.push(_PREFIX)
        self._pushed = time.monotonic()


def summary_of(values: Mapping[str, Any]) -> Any:
    """Builds a Summary: numbers become scalars, arrays tensors, and serialised summaries are taken in."""
    summary = tf.Summary()
    for tag, value in values.items():
        if isinstance(value, bytes):
            for number, inner in enumerate(tf.Summary.FromString(value).value):
                inner.tag = f"{tag}/{number}"
                summary.value.append(inner)
        elif np.ndim(value) == 0 and np.asarray(value).dtype.kind in "biuf":
            summary.value.add(tag=tag, simple_value=float(value))
        else:
            summary.value.add(tag=tag, tensor=tf.make_tensor_proto(value))
    return summary


def scalars_in(file: InputFile) -> Iterator[tuple[int, dict[str, float]]]:
    """Yields each event's step and numbers, up to where a killed writer broke off."""
    path = scratch_folder() / "events"
    download(file.folder, file.name, path)
    try:
        for event in tf.train.summary_iterator(str(path)):
            if values := {
                each.tag: each.simple_value for each in event.summary.value if each.HasField("simple_value")
            }:
                yield event.step, values
    except tf.errors.DataLossError:
        return
    finally:
        path.unlink()
