"""Whole TensorFlowOnSpark programs, with TensorFlow in their nodes."""

import re
import sys

import drivers
import pytest
import sessions
import tfos_nodes as nodes
from paths import EXAMPLES, FIXTURES
from sample_images import COLOURS, encoded

from tensorkiln.compat import dfutil, pipeline
from tensorkiln.errors import ArgumentError

pytestmark = pytest.mark.slow
KERAS = """
from tensorkiln.compat import TFCluster, compat

def main(args, ctx):
    import numpy as np
    import tensorflow as tf

    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    keras = __import__("keras") if args["new"] else tf.keras
    feed = ctx.get_data_feed()

    def rows():
        while batch := feed.next_batch(1):
            yield np.float32(batch[0][:1]), np.float32(batch[0][1:])

    options = tf.data.Options()
    compat.disable_auto_shard(options)
    dataset = tf.data.Dataset.from_generator(rows, output_signature=(tf.TensorSpec([1]),) * 2)
    with strategy.scope():
        model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
        model.compile(keras.optimizers.SGD(0.3), "mse")
    model.fit(dataset.batch(16).with_options(options), steps_per_epoch=60, verbose=0)
    feed.terminate()
    compat.export_saved_model(model, args["out"], ctx.job_name == "chief")

spark = builder.master("local-cluster[2,1,1024]").getOrCreate()
rows = spark.sparkContext.parallelize([(n % 7 / 3 - 1, 2 * (n % 7 / 3 - 1) + 1) for n in range(500)], 3)
for new in (False, True):
    try:
        args = {"out": os.path.abspath("export"), "new": new}
        cluster = TFCluster.run(spark.sparkContext, main, args, 2, 0, input_mode=1, master_node="chief")
        cluster.train(rows, 100)
        cluster.shutdown()
    except tk.TensorkilnError as error:
        print("refused", new, str(error).splitlines()[-1])
print("line", tk.predict("export", {"x": [[0.0], [1.0]]})["prediction"].round(2).tolist())
"""


def test_keras_2_trains_on_single_core_executors_and_keras_3_is_told_what_to_do(tmp_path):
    script = drivers.write(tmp_path / "job.py", "import os, tensorkiln as tk", drivers.SESSION, KERAS)
    out, _ = drivers.finished(
        script, [*drivers.loopback_only(), sys.executable], PYSPARK_PYTHON=sys.executable
    )
    assert "line [1.0, 3.0]" in out
    assert re.findall(r"refused (\w+) (.*`legacy`.*tk\.fit)?", out) == [
        ("True", re.search("Keras 3's.*tk.fit", out)[0])
    ]


def test_the_curve_example(tmp_path):
    example = EXAMPLES / "legacy/curve_on_spark.py"
    script = drivers.write(tmp_path / "job.py", example.read_text())
    out, _ = drivers.finished(script, [*drivers.loopback_only(), sys.executable])
    assert "The variables are on /job:ps/task:0" in out
    assert float(re.search(r"Mean squared error: (\S+)", out)[1]) < 0.01


@pytest.fixture(scope="module")
def spark():
    with sessions.classic("local[2]") as session:
        yield session


def test_a_pipeline_trains_and_scores_by_signature_by_tensor_and_from_a_checkpoint(spark, tmp_path):
    rows = spark.range(400).selectExpr("id % 7 / 3 - 1 AS a").selectExpr("a", "2 * a + 1 AS b")
    estimator = pipeline.TFEstimator(nodes.train_a_line, {}).setInputMapping({"a": "x", "b": "y"})
    estimator.setExportDir(str(tmp_path / "out")).setModelDir(str(tmp_path)).setBatchSize(14).setEpochs(2)
    model = estimator.fit(rows).setTagSet("serve,mine")
    new = spark.createDataFrame([(0.0, "a"), (2.0, "b")], "a double, line string").coalesce(1)

    def scored(tensor_in, tensor_out):
        frame = model.setInputMapping({"a": tensor_in}).setOutputMapping({tensor_out: "z"}).transform(new)
        assert frame.columns == ["z"]
        return [round(row.z[0], 3) for row in frame.collect()]

    assert scored("x", "guess") == [1, 5]
    model.setSignatureDefKey("score")
    assert scored("value", "line") == [1, 5]
    with pytest.raises(ArgumentError, match="no output 'guess'"):
        scored("value", "guess")
    for name in ("signature_def_key", "export_dir"):
        model.clear(model.getParam(name))
    assert scored("x", "guess") == [1, 5]


def test_a_tensorflow_2_export_scores_with_no_signature_named(spark):
    export = FIXTURES / "export-v2"
    model = pipeline.TFModel({}).setExportDir(str(export)).setInputMapping({"photo": "image"})
    photos = spark.createDataFrame(
        [(encoded(colour),) for colour in COLOURS.values()], "photo binary"
    ).coalesce(1)
    scored = model.setOutputMapping({"prediction": "scores"}).transform(photos).collect()
    assert [row.scores.index(max(row.scores)) for row in scored] == [0, 1, 2]


def test_dfutil(spark, tmp_path):
    frame = spark.createDataFrame(
        [(1, "é", b"\xff", [0.5, 1.5])], "n long, s string, b binary, v array<float>"
    )
    dfutil.saveAsTFRecords(frame, str(tmp_path / "out"))
    loaded = dfutil.loadTFRecords(spark.sparkContext, str(tmp_path / "out"), binary_features=["b"])
    expected = [(b"\xff", 1, "é", [0.5, 1.5])]
    assert [tuple(row) for row in loaded.collect()] == expected
    assert (dfutil.isLoadedDF(loaded), dfutil.isLoadedDF(frame)) == (True, False)

    import tensorflow as tf

    records = dfutil.toTFExample(frame.dtypes)(frame.collect())
    assert [tuple(row) for row in dfutil.fromTFExample(records, ["b"])] == expected
    schema = dfutil.infer_schema(tf.train.Example.FromString(bytes(records[0][0])), ["b"])
    assert schema.simpleString() == "struct<b:binary,n:bigint,s:string,v:array<double>>"
