"""Predicts film ratings by matrix factorisation, fed from Spark, and validates on a random tenth.

    python examples/movielens.py --data-dir FOLDER

FOLDER holds ratings.csv of ml-latest-small, from https://grouplens.org/datasets/movielens/, which states its
terms. The ratings are the MovieLens users', collected by GroupLens: F. Maxwell Harper and Joseph A. Konstan,
"The MovieLens Datasets: History and Context", ACM TiiS 5(4), 2015.
"""

import argparse
from functools import partial
from pathlib import Path

import keras
from keras import layers
from pyspark.sql import SparkSession
from pyspark.sql import functions as F

import tensorkiln as tk


def embed(ids: keras.KerasTensor, count: int) -> tuple[keras.KerasTensor, keras.KerasTensor]:
    """The factors and the bias of each id."""
    index = layers.IntegerLookup()(ids)  # tensorkiln adapts it; index 0 is for ids that it has not seen
    factors = layers.Embedding(count + 1, 32, embeddings_regularizer=keras.regularizers.L2(1e-4))(index)
    bias = layers.Embedding(count + 1, 1, "zeros", embeddings_regularizer=keras.regularizers.L2(2e-5))(index)
    return layers.Flatten()(factors), layers.Flatten()(bias)


def build(users: int, films: int, mean: float) -> keras.Model:
    # The inputs find their columns by name.
    user = keras.Input((1,), dtype="int64", name="userId")
    film = keras.Input((1,), dtype="int64", name="movieId")
    user_factors, user_bias = embed(user, users)
    film_factors, film_bias = embed(film, films)
    rating = layers.Dot(axes=1)([user_factors, film_factors]) + user_bias + film_bias + mean

    model = keras.Model([user, film], rating)
    rmse = keras.metrics.RootMeanSquaredError(name="rmse")
    model.compile(keras.optimizers.Adam(0.003), "mean_squared_error", metrics=[rmse])
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data-dir", type=Path, required=True, help="the folder with ratings.csv")
    path = parser.parse_args().data_dir / "ratings.csv"

    quiet = {"spark.ui.enabled": False, "spark.ui.showConsoleProgress": False}
    spark = SparkSession.builder.master("local[2]").config(map=quiet).getOrCreate()
    spark.sparkContext.setLogLevel("ERROR")
    schema = "userId long, movieId long, rating float, timestamp long"
    train, test = spark.read.csv(str(path), schema, header=True).randomSplit([0.9, 0.1], seed=0)
    summary = train.agg(F.countDistinct("userId"), F.countDistinct("movieId"), F.avg("rating"))
    users, films, mean = summary.first()

    result = tk.fit(
        partial(build, users, films, mean),
        train,
        label="rating",
        validation=test,
        workers=2,
        epochs=10,
        batch_size=1024,
    )

    print(f"Held-out RMSE: {result.metrics['val_rmse']:.4f}")
    spark.stop()


if __name__ == "__main__":
    main()
