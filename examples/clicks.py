"""Predicts whether a user likes a film with a deep and cross network on sharded tables, beside plain Keras.

    python examples/clicks.py --data-dir FOLDER

A rating of 4 or more counts as a click. FOLDER holds ratings.csv and movies.csv of ml-latest-small, from
https://grouplens.org/datasets/movielens/, which states its terms. The ratings are the MovieLens users', collected
by GroupLens: F. Maxwell Harper and Joseph A. Konstan, "The MovieLens Datasets: History and Context", ACM TiiS 5(4),
2015.
"""

import argparse
from pathlib import Path

import keras
import numpy as np
import pandas as pd
import tensorflow as tf
from keras import layers
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

import tensorkiln as tk

USER_BUCKETS, MOST_FILMS, MOST_GENRES, WIDTH = 20_000, 12_000, 32, 16
EPOCHS, BATCH_SIZE = 4, 256


def build() -> keras.Model:
    user = keras.Input((), dtype="int64", name="userId")
    film = keras.Input((), dtype="int64", name="movieId")
    genres = keras.Input((None,), dtype="string", name="genres")

    # tensorkiln adapts the lookups. Index 0 of the genres is the padding, which the mean leaves out.
    film_index = layers.IntegerLookup(max_tokens=MOST_FILMS, name="films")(film)
    genre_indices = layers.StringLookup(max_tokens=MOST_GENRES, mask_token="", name="genre_names")(genres)
    vectors = [
        tk.layers.ShardedEmbedding(USER_BUCKETS, WIDTH)(layers.Hashing(USER_BUCKETS)(user)),
        tk.layers.ShardedEmbedding(MOST_FILMS, WIDTH)(film_index),
        tk.layers.ShardedEmbedding(MOST_GENRES, WIDTH, combiner="mean", mask_zero=True)(genre_indices),
    ]
    crossed = features = layers.Concatenate()(vectors)
    for _ in range(2):
        crossed = features * layers.Dense(3 * WIDTH)(crossed) + crossed
    deep = layers.Dense(32, "relu")(layers.Dense(64, "relu")(features))
    click = layers.Dense(1, "sigmoid")(layers.Concatenate()([crossed, deep]))

    model = keras.Model({"userId": user, "movieId": film, "genres": genres}, click)
    optimizer = keras.optimizers.Adagrad(0.03, initial_accumulator_value=1e-4)
    model.compile(optimizer, "binary_crossentropy", metrics=[keras.metrics.AUC(name="auc")])
    return model


def clicks(spark: SparkSession, folder: Path) -> DataFrame:
    ratings = spark.read.csv(
        str(folder / "ratings.csv"), "userId long, movieId long, rating float", header=True
    )
    films = spark.read.csv(
        str(folder / "movies.csv"), "movieId long, title string, genres string", header=True, escape='"'
    )
    genres, click = (
        F.split("genres", r"\|").alias("genres"),
        (F.col("rating") >= 4).cast("float").alias("click"),
    )
    return ratings.join(films, "movieId").select("userId", "movieId", genres, click)


def plain_keras(train: pd.DataFrame, test: pd.DataFrame) -> float:
    """Trains the same model in this process, where its tables are ordinary embeddings."""

    def arrays(rows: pd.DataFrame) -> tuple[dict[str, np.ndarray], np.ndarray]:
        padded = tf.RaggedTensor.from_row_lengths(
            np.concatenate(list(rows["genres"])), rows["genres"].map(len)
        ).to_tensor()
        ids = {name: rows[name].to_numpy() for name in ("userId", "movieId")}
        return ids | {"genres": padded}, rows["click"].to_numpy()

    keras.utils.set_random_seed(0)
    model, (x, y) = build(), arrays(train)
    model.get_layer("films").adapt(x["movieId"])
    model.get_layer("genre_names").adapt(x["genres"])
    model.fit(x, y, epochs=EPOCHS, batch_size=BATCH_SIZE, verbose=0)
    return model.evaluate(*arrays(test), batch_size=BATCH_SIZE, verbose=0, return_dict=True)["auc"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--data-dir", type=Path, required=True, help="the folder with ratings.csv and movies.csv"
    )
    folder = parser.parse_args().data_dir

    quiet = {"spark.ui.enabled": False, "spark.ui.showConsoleProgress": False}
    spark = SparkSession.builder.master("local[2]").config(map=quiet).getOrCreate()
    spark.sparkContext.setLogLevel("ERROR")
    train, test = clicks(spark, folder).randomSplit([0.9, 0.1], seed=0)

    result = tk.fit(
        build, train, label="click", validation=test, workers=2, epochs=EPOCHS, batch_size=BATCH_SIZE
    )
    tk.predict(result, test).show(3)

    print(f"Plain Keras's AUC: {plain_keras(train.toPandas(), test.toPandas()):.4f}")
    print(f"Held-out AUC: {result.metrics['val_auc']:.4f}")
    spark.stop()


if __name__ == "__main__":
    main()
