"""`compat.tf1` changes its whole process, so each test is a script."""

import drivers
import pytest

START = """
import os
import numpy as np
import pytest
import tensorflow

before = dict(vars(tensorflow.compat.v1.train))
import tensorkiln as tk
from tensorkiln.compat import tf1 as tf
"""
FILES = """
root = os.environ["ROOT"]
tf.gfile.MakeDirs(f"{root}/a")
with tf.gfile.GFile(f"{root}/a/1.txt", "w") as file:
    file.write("é\\nb\\n")
with tf.io.gfile.GFile(name=f"{root}/a/1.txt", mode="ab") as file:
    file.write(b"c\\n")
tf.gfile.Copy(f"{root}/a/1.txt", f"{root}/a/2.txt")
with pytest.raises(tf.errors.AlreadyExistsError):
    tf.gfile.Copy(f"{root}/a/1.txt", f"{root}/a/2.txt")
tf.gfile.Rename(f"{root}/a/2.txt", f"{root}/a/3.txt")
with pytest.raises(tf.errors.InvalidArgumentError):
    tf.gfile.Rename(f"{root}/a", f"{root}/a/old")
assert list(tf.gfile.Open(f"{root}/a/3.txt")) == ["é\\n", "b\\n", "c\\n"]
assert sorted(tf.gfile.Glob(f"{root}/*/?.txt")) == [f"{root}/a/1.txt", f"{root}/a/3.txt"]
walked = [(folders, sorted(files)) for _, folders, files in tf.gfile.Walk(root)]
assert walked == [(["a"], []), ([], ["1.txt", "3.txt"])]
assert tf.gfile.IsDirectory(f"{root}/a") and tf.gfile.Stat(f"{root}/a/1.txt").length == 7
for name in ("c/d/d/x", "c/d/y"):
    tf.gfile.MakeDirs(os.path.dirname(f"{root}/{name}"))
    tf.gfile.Copy(f"{root}/a/1.txt", f"{root}/{name}")
with pytest.raises(tf.errors.FailedPreconditionError):
    tf.gfile.Rename(f"{root}/c/d", f"{root}/c", overwrite=True)
assert tf.gfile.Exists(f"{root}/c/d/d/x")
tk.write_tfrecords({"n": [4, 5]}, f"{root}/records")

def everything(dataset):
    with tf.Session() as session:
        return session.run(dataset.batch(99).make_one_shot_iterator().get_next()).tolist()

assert len(everything(tf.data.Dataset.list_files(f"{root}/a/*").flat_map(tf.data.TextLineDataset))) == 6
records = tf.data.TFRecordDataset(tf.gfile.Glob(f"{root}/records/part-r-*"))
assert isinstance(records, tf.data.Dataset)
spec = {"n": tf.FixedLenFeature([], tf.int64)}
assert everything(records.map(lambda record: tf.parse_single_example(record, spec)["n"])) == [4, 5]
with tf.summary.FileWriter(f"{root}/log") as writer:
    writer.add_summary(tf.Summary(), 1)
assert len(tf.gfile.ListDirectory(f"{root}/log")) == 1
tf.gfile.DeleteRecursively(f"{root}/a")
with pytest.raises(tf.errors.NotFoundError):
    tf.gfile.GFile(f"{root}/a/1.txt").read()
"""


def test_old_names_work_and_the_real_module_is_untouched(tmp_path):
    program = """
    from tensorkiln.compat.tf1.contrib.framework import get_or_create_global_step

    assert not tf.executing_eagerly()
    assert before == dict(vars(tensorflow.compat.v1.train)) and not hasattr(tensorflow, "contrib")
    assert tf.app.flags is tf.flags and tf.estimator.ModeKeys.TRAIN == "train"
    for name in ("crf", "framework.zero_initializer"):
        with pytest.raises(tk.TensorkilnError, match=f"tf.contrib.{name} was removed"):
            eval(f"tf.contrib.{name}")
    x = tf.feature_column.input_layer({"x": tf.ones([2, 3])}, [tf.feature_column.numeric_column("x", 3)])
    outputs, _ = tf.nn.dynamic_rnn(tf.nn.rnn_cell.LSTMCell(4), tf.layers.dense(x, 5)[..., None], dtype=tf.float32)
    train = tf.train.AdamOptimizer().minimize(tf.reduce_sum(outputs), get_or_create_global_step())
    with tf.train.MonitoredSession() as session:
        assert session.run([outputs, train])[0].shape == (2, 5, 4)
    """
    drivers.finished(drivers.write(tmp_path / "job.py", START, program, FILES), ROOT=tmp_path / "files")


@pytest.mark.slow
def test_files_on_s3_behave_as_local_ones_do(tmp_path, s3_uri):
    root, _, options = s3_uri.partition("?")
    endpoint = dict(option.split("=") for option in options.split("&"))["endpoint_override"]
    variables = {"ROOT": root, "AWS_ENDPOINT_URL": f"http://{endpoint}", "AWS_REGION": "us-east-1"}
    drivers.finished(drivers.write(tmp_path / "job.py", START, FILES), **variables)


@pytest.mark.slow
def test_the_workers_of_fit_keep_tensorflow_2(tmp_path):
    model = """
    import keras
    from tensorkiln.compat import tf1

    def build():
        assert tf1.executing_eagerly()
        model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, kernel_initializer="ones")])
        model.compile(keras.optimizers.SGD(0.0), "mse")
        return model
    """
    program = """
    from model import build

    result = tk.fit(build, {"x": [1.0, 2.0], "y": [1.0, 4.0]}, label="y")
    assert result.metrics["loss"] == 2
    assert tk.predict(result, {"x": [3.0]})["prediction"].tolist() == [3]
    """
    drivers.write(tmp_path / "model.py", model)
    drivers.finished(drivers.write(tmp_path / "job.py", START, program))


HABITS = r"""
import gzip, sys
from tensorkiln.compat.tf1.contrib import learn
from tensorkiln.compat.tf1.contrib.rnn.python.ops.core_rnn_cell import _linear
from tensorkiln.compat.tf1.examples.tutorials.mnist import input_data
from tensorkiln.compat.tf1.python.estimator.canned import head, optimizers
from tensorkiln.compat.tf1.python.ops import control_flow_ops
from tensorkiln.compat.tf1.python.util import nest

sys.argv[1:] = ["--log_dir=there"]
FLAGS = tf.app.flags.FLAGS
tf.flags.DEFINE_string("log_dir", "here", "Abseil has one too.")
tf.flags.DEFINE_integer("rate", 0.5, "Defaults were not checked.")
with pytest.raises(tf.flags.DuplicateFlagError):
    tf.flags.DEFINE_integer("rate", 1, "")
FLAGS._parse_flags()
FLAGS.width = 3
assert (FLAGS.log_dir, FLAGS.rate, FLAGS.width) == ("there", 0.5, 3)
assert tensorflow.compat.v1.flags.FLAGS.log_dir == "there"

words = learn.preprocessing.VocabularyProcessor(3, min_frequency=1)
assert np.array(list(words.fit_transform(["c b a b", "b a"]))).tolist() == [[0, 1, 2], [1, 2, 0]]
words.save("words")
assert list(learn.preprocessing.VocabularyProcessor.restore("words").reverse([[2, 0]])) == ["a <UNK>"]
open("rows.csv", "w").write("2,2\n1,2,0\n3,4,1\n")
table = learn.datasets.base.load_csv_with_header("rows.csv", int, np.float32)
assert table.data.tolist() == [[1, 2], [3, 4]] and table.target.tolist() == [0, 1]

with pytest.raises(tk.TensorkilnError, match="not downloaded"):
    input_data.read_data_sets(".")
for part in ("train", "t10k"):
    for name, shape in (("images-idx3", [4, 1, 1]), ("labels-idx1", [4])):
        with gzip.open(f"{part}-{name}-ubyte.gz", "wb") as file:
            file.write(np.array([2048 + len(shape), *shape], ">u4").tobytes() + bytes(range(4)))
digits = input_data.read_data_sets(".", one_hot=True, validation_size=1).train
images, labels = map(np.concatenate, zip(*(digits.next_batch(2) for _ in range(3))))
assert sorted(labels.argmax(1)) == [1, 1, 2, 2, 3, 3] and digits.epochs_completed == 1
np.testing.assert_allclose(images[:, 0] * 255, labels.argmax(1), rtol=1e-6)

logits = _linear([tf.ones([2, 1]), tf.ones([2, 2])], 1, True, kernel_initializer=tf.ones_initializer())
assert [each.op.name for each in tf.global_variables()] == ["kernel", "bias"]
binary = head._binary_logistic_head_with_sigmoid_cross_entropy_loss()
loss = binary.create_estimator_spec({}, "eval", logits, tf.zeros([2, 1])).loss
assert control_flow_ops.cond is tf.cond and control_flow_ops.with_dependencies and nest.is_sequence([])
assert isinstance(optimizers.get_optimizer_instance("Adam", 0.1), tensorflow.compat.v1.train.AdamOptimizer)
with tf.train.MonitoredSession() as session:
    assert session.run(loss) == pytest.approx(2 * np.log1p(np.exp(3)))

# A session that takes long to close has closed before the program goes on to exit.
import time
from tensorkiln.compat._graph import session as closing

closing._CLOSING_SECONDS = 0
slow, closed = closing.Session(), []
slow._close = lambda: closed.append(time.sleep(0.2))
slow.close()
assert closed
"""


@pytest.mark.slow
def test_habits_of_early_programs(tmp_path):
    drivers.finished(drivers.write(tmp_path / "job.py", START, f"os.chdir({str(tmp_path)!r})", HABITS))
