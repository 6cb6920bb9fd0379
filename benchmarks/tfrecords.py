"""Reading and writing TFRecords, in one process that may use every core. Imports are not timed.

The `numeric` table has 8 floats, 4 integers, an array of 16 floats and a label. The `mixed` table has 3 floats,
2 integers, 2 strings, 0 to 20 item ids and 1 to 8 words.

- Reading is the first pass over 400,000 records in four plain files, which are in the file cache. It runs from
  the paths to batches of 256 rows as arrays, with a list of varying length as values and offsets. Both sides are
  given the schema, check the checksums, and have read a small file before. Ours is `tk.read_tfrecords`, cut into
  NumPy arrays, with strings left in Arrow's buffers as TensorFlow leaves them in tensors. The baseline is the
  fastest of several `tf.data` pipelines with batched `parse_example`, drained inside a `tf.function`. Some
  of them parse 4,096 records at once, and are not charged for cutting those into batches.
- Writing is from an Arrow table to a closed plain file: 400,000 rows for us, and 40,000 for the loop that builds
  a `tf.train.Example` for each row. The loop's rows are turned into Python values before its clock starts.
- Scaling writes the mixed table at 200,000 rows and at 2 M, and reads it back with the schema inferred. Memory
  is the peak of the process's anonymous memory above what it held with the table made, sampled each 5 ms.
"""

import itertools
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from benchmarks.memory import anonymous_bytes
from benchmarks.rows import BATCH

ROWS, LOOP_ROWS, SCALING_ROWS, WARM_ROWS = 400_000, 40_000, 200_000, 2_000
FILES = 4


def numeric(count: int) -> pa.Table:
    random = np.random.default_rng(count)
    columns = {f"measure_{n}": random.random(count, np.float32) for n in range(8)}
    columns |= {f"count_{n}": random.integers(10 ** (2 * n + 1), size=count) for n in range(4)}
    embedding = pa.FixedSizeListArray.from_arrays(random.random(16 * count, np.float32), 16)
    return pa.table(columns | {"embedding": embedding, "label": random.integers(2, size=count)})


def mixed(count: int) -> pa.Table:
    random = np.random.default_rng(count)
    vocabulary = pa.array([f"word{n}" for n in range(50_000)])

    def ids(size: int) -> pa.Array:
        return pa.array(random.integers(len(vocabulary), size=size))

    def lists(least: int, most: int, values: Callable[[int], pa.Array]) -> pa.Array:
        offsets = np.append(0, random.integers(least, most + 1, size=count).cumsum())
        return pa.ListArray.from_arrays(offsets, values(offsets[-1]))

    return pa.table(
        {f"measure_{n}": random.random(count, np.float32) for n in range(3)}
        | {"user": ids(count), "label": random.integers(2, size=count)}
        | {"city": vocabulary.take(ids(count)), "device": vocabulary.take(ids(count))}
        | {"history": lists(0, 20, ids), "title": lists(1, 8, lambda size: vocabulary.take(ids(size)))}
    )


TABLES = {"numeric": numeric, "mixed": mixed}


def ours_read(folder: Path) -> dict[str, float]:
    return _reading(
        folder, lambda schema: [lambda files: sum(len(b["label"]) for b in _batches(files, schema))]
    )


def tf_data(folder: Path) -> dict[str, float]:
    settings = list(itertools.product((BATCH, 16 * BATCH), (False, True)))
    return _reading(folder, lambda schema: [_pipeline(schema, *each) for each in settings])


def _reading(folder: Path, readers: Callable[[pa.Schema], list[Any]]) -> dict[str, float]:
    figures = {}
    for name, make in TABLES.items():
        table = make(ROWS)
        warm, files = _files(table[:WARM_ROWS], folder / f"{name}-warm"), _files(table, folder / name)
        rates = []
        for read in readers(table.schema):
            read(warm)
            start = time.perf_counter()
            if (count := int(read(files))) != ROWS:
                raise RuntimeError(f"{count} of {ROWS} rows were read.")
            rates.append(ROWS / (time.perf_counter() - start))
        figures[name] = max(rates)
    return figures


def _files(table: pa.Table, folder: Path) -> list[str]:
    import tensorkiln as tk

    share = len(table) // FILES
    for number in range(FILES):
        tk.write_tfrecords(table.slice(number * share, share), folder / str(number))
    return sorted(map(str, folder.glob("*/part-*")))


def _batches(files: list[str], schema: pa.Schema) -> Iterator[dict[str, Any]]:
    import tensorkiln as tk

    for block in tk.read_tfrecords(files, schema=schema).to_batches():
        cutters = {name: _cutter(block[name]) for name in schema.names}
        for first in range(0, len(block), BATCH):
            yield {name: cut(slice(first, first + BATCH)) for name, cut in cutters.items()}


def _cutter(column: pa.Array) -> Callable[[slice], Any]:
    if pa.types.is_fixed_size_list(column.type):
        return column.flatten().to_numpy().reshape(len(column), -1).__getitem__
    if not pa.types.is_list(column.type):
        return (column if column.type == pa.string() else column.to_numpy()).__getitem__
    values, offsets = _cutter(column.values), column.offsets.to_numpy()

    def cut(rows: slice) -> tuple[Any, np.ndarray]:
        bounds = offsets[rows.start : rows.stop + 1]
        return values(slice(int(bounds[0]), int(bounds[-1]))), bounds - bounds[0]

    return cut


def _pipeline(schema: pa.Schema, parsed_at_once: int, per_file: bool) -> Callable[[list[str]], Any]:
    """With `per_file`, each file is read and parsed by a thread of its own. Otherwise only parsing is parallel."""
    import tensorflow as tf

    def feature(kind: pa.DataType) -> Any:
        leaf = getattr(kind, "value_type", kind)
        dtype = {pa.float32(): tf.float32, pa.int64(): tf.int64, pa.string(): tf.string}[leaf]
        if pa.types.is_list(kind):
            return tf.io.RaggedFeature(dtype)
        return tf.io.FixedLenFeature([] if kind == leaf else [kind.list_size], dtype)

    features = {field.name: feature(field.type) for field in schema}

    def parsed(files: Any) -> Any:
        records = tf.data.TFRecordDataset(files, buffer_size=1 << 20).batch(parsed_at_once)
        return records.map(
            lambda batch: tf.io.parse_example(batch, features),
            num_parallel_calls=None if per_file else tf.data.AUTOTUNE,
            deterministic=None if per_file else False,
        )

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string)])
    def count_rows(files: Any) -> Any:
        if per_file:
            batches = tf.data.Dataset.from_tensor_slices(files).interleave(
                parsed, FILES, num_parallel_calls=FILES, deterministic=False
            )
        else:
            batches = parsed(files)
        count = 0
        for batch in batches.prefetch(tf.data.AUTOTUNE):
            count += tf.shape(batch["label"])[0]
        return count

    return count_rows


def ours_write(folder: Path) -> dict[str, float]:
    import tensorkiln as tk

    figures = {}
    for name, make in TABLES.items():
        table = make(ROWS)
        tk.write_tfrecords(table[:WARM_ROWS], folder / f"{name}-warm")
        start = time.perf_counter()
        tk.write_tfrecords(table, folder / name)
        figures[name] = ROWS / (time.perf_counter() - start)
    return figures


def example_loop(folder: Path) -> dict[str, float]:
    import tensorflow as tf

    train = tf.train
    makers = {
        pa.float32(): lambda values: train.Feature(float_list=train.FloatList(value=values)),
        pa.int64(): lambda values: train.Feature(int64_list=train.Int64List(value=values)),
        pa.string(): lambda values: train.Feature(bytes_list=train.BytesList(value=map(str.encode, values))),
    }
    figures = {}
    for name, make in TABLES.items():
        table = make(LOOP_ROWS)
        maker = {field.name: makers[getattr(field.type, "value_type", field.type)] for field in table.schema}
        rows = [{k: v if isinstance(v, list) else [v] for k, v in row.items()} for row in table.to_pylist()]
        start = time.perf_counter()
        with tf.io.TFRecordWriter(str(folder / name)) as writer:
            for row in rows:
                features = train.Features(feature={key: maker[key](values) for key, values in row.items()})
                writer.write(train.Example(features=features).SerializeToString())
        figures[name] = LOOP_ROWS / (time.perf_counter() - start)
    return figures


def ours_scaling(folder: Path, count: int = SCALING_ROWS) -> dict[str, float]:
    import tensorkiln as tk

    def round_trip(table: pa.Table, path: Path) -> None:
        tk.write_tfrecords(table, path)
        (path / "_tensorkiln.json").unlink()
        if len(tk.read_tfrecords(path)) != len(table):
            raise RuntimeError("Rows were lost.")

    table = mixed(count)
    round_trip(table[:WARM_ROWS], folder / "warm")
    pa.default_memory_pool().release_unused()
    readings, done = [anonymous_bytes("self")], threading.Event()

    def sample() -> None:
        while not done.wait(0.005):
            readings.append(anonymous_bytes("self"))

    threading.Thread(target=sample, daemon=True).start()
    start = time.perf_counter()
    round_trip(table, folder / "data")
    done.set()
    return {"seconds": time.perf_counter() - start, "peak_mb": (max(readings) - readings[0]) / 1e6}


def ours_scaling_tenfold(folder: Path) -> dict[str, float]:
    return ours_scaling(folder, 10 * SCALING_ROWS)
