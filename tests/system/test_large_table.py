"""A table beyond the 2 GB that a protocol buffer, a JVM's array or a Spark block can hold."""

import gc
import shutil

import keras
import numpy as np
import pytest
import sessions
from click_models import fit
from paths import FIXTURES
from servers import serving

import tensorkiln as tk

ROWS = 17_000_000


def build():
    user = keras.Input((), dtype="int64", name="user")
    table = tk.layers.ShardedEmbedding(ROWS, 32, embeddings_initializer="ones")
    model = keras.Model(user, keras.ops.mean(table(user), axis=1))
    model.compile(keras.optimizers.SGD(32.0), "mse")  # one step brings two rows to their labels
    return model


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_it_is_scored_on_spark_and_served(tmp_path):
    ids, expected = [0, ROWS - 1, ROWS - 2], [3, 5, 1]
    result = fit(build, {"user": ids[:2], "y": [3.0, 5.0]}, epochs=1, export="last")
    with sessions.classic("local[1]") as spark:
        scored = tk.predict(result, spark.createDataFrame([(each,) for each in ids], "user long")).collect()
    np.testing.assert_allclose([row.prediction for row in scored], expected, rtol=1e-5)
    with serving(result.export_dir, tmp_path) as server:
        status, answer = server.ask(":predict", {"instances": ids})
    assert (status, answer["predictions"]) == (200, pytest.approx(expected, rel=1e-5))


@pytest.mark.slow
def test_saving_a_stage_leaves_its_pieces_in_no_jvm(tmp_path):
    export = shutil.copytree(FIXTURES / "run-v2/export/1", tmp_path / "export")
    (export / "assets/padding").write_bytes(np.random.bytes(200 << 20))
    with sessions.classic("local[1]") as spark:
        runtime, sizes = spark._jvm.Runtime.getRuntime(), []
        gc.disable()  # as good as so in a process that has imported TensorFlow
        try:
            for name, model in (("small", FIXTURES / "run-v2"), ("large", export)):
                tk.ml.KerasModel(model=model).save(str(tmp_path / name))
                runtime.gc()
                sizes.append(runtime.totalMemory() - runtime.freeMemory())
        finally:
            gc.enable()
    assert sizes[1] - sizes[0] < 120 << 20
