"""Fits y = x^2 + noise from an RDD of NumPy pairs.

    python examples/curve.py

The noise has a standard deviation of 0.05, so no model can expect a mean squared error below 0.0025.
"""

import keras
import numpy as np
from pyspark.sql import SparkSession

import tensorkiln as tk


def build() -> keras.Model:
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(32, "relu"), keras.layers.Dense(1)])
    model.compile(keras.optimizers.Adam(0.005), "mean_squared_error")
    return model


def points(count: int, seed: int) -> list[tuple[np.ndarray, np.ndarray]]:
    random = np.random.default_rng(seed)
    x = random.uniform(-1, 1, (count, 1))
    y = x**2 + random.normal(0, 0.05, x.shape)
    return list(zip(x, y, strict=True))


def main() -> None:
    quiet = {"spark.ui.enabled": False, "spark.ui.showConsoleProgress": False}
    spark = SparkSession.builder.master("local[2]").config(map=quiet).getOrCreate()
    spark.sparkContext.setLogLevel("ERROR")
    train = spark.sparkContext.parallelize(points(4000, seed=0))
    test = spark.sparkContext.parallelize(points(1000, seed=1))

    # With no `label` and no `features`, a pair means (features, label).
    result = tk.fit(build, train, validation=test, workers=2, epochs=10, batch_size=64)

    print(f"Held-out mean squared error: {result.metrics['val_loss']:.5f}")
    spark.stop()


if __name__ == "__main__":
    main()
