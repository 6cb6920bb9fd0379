"""TensorFlow reads what we write, and we read what it and others wrote."""

import pyarrow as pa
import pytest
import tensorflow as tf
from example_data import real_data  # noqa: F401
from written_records import by_protobuf

import tensorkiln as tk


@pytest.mark.parametrize("compression", ["", "GZIP", "ZLIB"])
def test_tensorflow_reads_ours_and_we_read_its(compression, tmp_path):
    flat = {
        "n": [-1, None, 2**40],
        "tags": [["é"], [], None],
        "x": pa.array([[0.5], [], [1, 2]], pa.list_(pa.float32())),
    }
    words = [[["a", "b"], []], [], [None, ["c"]]]
    features = {
        "n": tf.io.FixedLenFeature([], tf.int64, 9),
        "tags": tf.io.RaggedFeature(tf.string),
        "x": tf.io.RaggedFeature(tf.float32),
    }

    def records(name, data):
        tk.write_tfrecords(data, tmp_path / name, compression=compression)
        files = tf.io.gfile.glob(str(tmp_path / name / "*"))
        for pattern in ("part-r-*", "*.tfrecord*" if compression else "*.tfrecord"):
            assert len(tf.io.gfile.glob(str(tmp_path / name / pattern))) == 1
        return next(iter(tf.data.TFRecordDataset(files, compression).batch(10)))

    sequences = records("sequences", flat | {"words": words})
    context, lists, _ = tf.io.parse_sequence_example(sequences, features, {"words": features["tags"]})
    assert lists["words"].to_list() == [[[b"a", b"b"], []], [], [[], [b"c"]]]
    for parsed in (context, tf.io.parse_example(records("examples", flat), features)):
        assert parsed["n"].numpy().tolist() == [-1, 9, 2**40]
        assert parsed["tags"].to_list() == [["é".encode()], [], []]
        assert parsed["x"].to_list() == [[0.5], [], [1, 2]]

    with tf.io.TFRecordWriter(str(tmp_path / "theirs"), compression) as writer:
        for message in sequences.numpy():
            writer.write(tf.train.SequenceExample.FromString(message).SerializeToString())
    assert tk.read_tfrecords(tmp_path / "theirs").equals(
        pa.table(flat | {"words": words}).select(["n", "tags", "words", "x"])
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "pattern", ["tfx-taxi-*/*", "tfx-penguin-*/*", "tfx-sequence-*/*", "gdmix/d*", "gdmix/t*"]
)
def test_public_files_are_read_as_tensorflow_reads_them(pattern, real_data):  # noqa: F811
    files = sorted(map(str, (real_data / "tfrecords").glob(pattern)))
    inferred = tk.read_tfrecords(files).schema
    as_bytes = {field.name: "binary" for field in inferred if "string" in str(field.type)}
    rows = tk.read_tfrecords(files, schema=as_bytes).to_pylist()
    listed = [{k: v if v is None or isinstance(v, list) else [v] for k, v in row.items()} for row in rows]
    messages = (
        tf.data.TFRecordDataset(files, "GZIP" if "tfx" in pattern else "").batch(10_000).get_single_element()
    )
    assert listed == [by_protobuf(message, inferred.names) for message in messages.numpy()]
