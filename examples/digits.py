"""Trains on handwritten digits from a Spark DataFrame, with two workers, and scores held-out rows on Spark.

    python examples/digits.py

The 1,797 images of 8 x 8 pixels come with scikit-learn. They are by E. Alpaydin and C. Kaynak, from the UCI
Machine Learning Repository.
"""

import warnings
from typing import TYPE_CHECKING

from pyspark.sql import SparkSession
from pyspark.sql import functions as F
from sklearn.datasets import load_digits

import tensorkiln as tk

if TYPE_CHECKING:
    import keras


def build() -> "keras.Model":
    import keras  # only the workers need it, and importing TensorFlow takes seconds

    model = keras.Sequential(
        [
            keras.Input((64,), name="pixels"),
            keras.layers.Rescaling(1 / 16),
            keras.layers.Dense(256, activation="relu"),
            keras.layers.Dropout(0.2),
            keras.layers.Dense(10, activation="softmax"),
        ]
    )
    model.compile(keras.optimizers.Adam(0.005), "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


def main() -> None:
    warnings.filterwarnings("ignore", "PySpark does not yet fully support pandas")
    quiet = {"spark.ui.enabled": False, "spark.ui.showConsoleProgress": False}
    spark = SparkSession.builder.master("local[2]").config(map=quiet).getOrCreate()
    spark.sparkContext.setLogLevel("ERROR")

    images, digits = load_digits(return_X_y=True)
    rows = zip(images.tolist(), digits.tolist(), strict=True)
    frame = spark.createDataFrame(rows, "pixels array<float>, digit int")
    train, test = frame.randomSplit([0.8, 0.2], seed=0)

    result = tk.fit(build, train, label="digit", workers=2, epochs=15, batch_size=64)

    scored = tk.predict(result.export_dir, test)  # adds "prediction": ten probabilities
    guess = F.expr("array_position(prediction, array_max(prediction)) - 1")
    accuracy = scored.select(F.avg((guess == F.col("digit")).cast("int"))).first()[0]
    print(f"Held-out accuracy: {accuracy:.4f}")
    spark.stop()


if __name__ == "__main__":
    main()
