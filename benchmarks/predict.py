"""Rows per second scored on Spark (`local[2]`): 4 M rows from Parquet through a 16-32-1 MLP.

Both sides call the same SavedModel, keep the input columns, and write to Spark's `noop` sink. The same job
comes first once, so the JVM is warm and Spark's Python workers have imported TensorFlow. The figure runs from
building the scored DataFrame to the end of the write.

The baseline is Spark's `predict_batch_udf` at its best: it calls the signature directly, not Keras's slower
`predict`, on whole Arrow batches of 10,000 rows.
"""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import rows


def ours(folder: Path) -> dict[str, float]:
    import tensorkiln as tk

    model = _saved_model(folder)
    return _measure(folder, lambda frame: tk.predict(model, frame))


def batch_udf(folder: Path) -> dict[str, float]:
    from pyspark.ml.functions import predict_batch_udf
    from pyspark.sql.types import FloatType

    model = _saved_model(folder)

    def load() -> Callable[[np.ndarray], np.ndarray]:
        import tensorflow as tf

        loaded = tf.saved_model.load(model)

        def call(features: np.ndarray) -> np.ndarray:
            (output,) = loaded.signatures["serving_default"](features=tf.constant(features)).values()
            return output.numpy()[:, 0]

        return call

    # Made once, because the workers cache the model by UDF.
    udf = predict_batch_udf(
        load, return_type=FloatType(), batch_size=10_000, input_tensor_shapes=[[rows.WIDTH]]
    )
    return _measure(folder, lambda frame: frame.withColumn("prediction", udf("features")))


def _saved_model(folder: Path) -> str:
    path = folder.parent / "saved-model"
    if not path.exists():
        rows.build().export(str(path), verbose=False)
    return str(path)


def _measure(folder: Path, score: Callable[[Any], Any]) -> dict[str, float]:
    spark = rows.start_spark()

    def seconds() -> float:
        frame = rows.read_parquet(spark, folder, "full")
        start = time.monotonic()
        score(frame).write.format("noop").mode("overwrite").save()
        return time.monotonic() - start

    seconds()
    rate = rows.SIZES["full"] / seconds()
    spark.stop()
    return {"rows_per_s": rate}
