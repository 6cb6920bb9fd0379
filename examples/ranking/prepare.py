"""Turns MovieLens into lists to rank, as SequenceExample TFRecords, and counts their vocabularies.

    python examples/ranking/prepare.py --data-dir MOVIELENS --output-dir FOLDER

Each user's ratings are put in order of time, and the last fifth is held out. Both parts are cut into lists of up
to 20 candidates. A list comes with a history: the user's 20 latest training ratings before it. So a held-out
rating is only ever a label in evaluation/.

MOVIELENS holds ratings.csv and movies.csv of ml-latest-small, from https://grouplens.org/datasets/movielens/,
which states its terms. The ratings are the MovieLens users', collected by GroupLens: F. Maxwell Harper and
Joseph A. Konstan, "The MovieLens Datasets: History and Context", ACM TiiS 5(4), 2015.
"""

import argparse

from pyspark.sql import Column, DataFrame, SparkSession, Window
from pyspark.sql import functions as F

import tensorkiln as tk

CANDIDATES, HISTORY, TITLE_WORDS = 20, 20, 6
FEATURES = ("title", "id", "type", "year")


def read_films(spark: SparkSession, path: str) -> DataFrame:
    films = spark.read.csv(path, "movieId long, title string, genres string", header=True, escape='"')
    name = F.lower(F.regexp_replace("title", r"\s\(.*", ""))
    year = F.regexp_extract("title", r"\((\d{4})\)\s*$", 1)
    return films.select(
        "movieId",
        F.slice(F.regexp_extract_all(name, F.lit(r"([\p{L}\p{N}]+)")), 1, TITLE_WORDS).alias("title"),
        F.col("movieId").cast("string").alias("id"),
        F.col("genres").alias("type"),
        F.when(year == "", "unknown").otherwise(year).alias("year"),  # "" would be taken for padding
    )


def make_lists(ratings: DataFrame, films: DataFrame) -> DataFrame:
    user = Window.partitionBy("userId")
    # Many ratings share a second. Ordering those by id would hold out the newer films.
    in_time = user.orderBy("timestamp", F.xxhash64("userId", "movieId"))
    events = ratings.join(films, "movieId").withColumns(
        {"place": F.row_number().over(in_time) - 1, "cut": F.floor(F.count("*").over(user) * 4 / 5)}
    )
    held_out = F.col("place") >= F.col("cut")
    start = F.when(held_out, F.col("cut")).otherwise(0)
    events = events.select(
        "userId",
        "cut",
        held_out.alias("held_out"),
        (F.col("place") - (F.col("place") - start) % CANDIDATES).alias("first"),
        F.struct("place", "rating", *FEATURES).alias("item"),
    )
    lists = events.groupBy("userId", "cut", "held_out", "first").agg(F.collect_list("item").alias("items"))
    lists = lists.where(F.size("items") > 1)

    end = F.least("first", "cut")
    past = events.select(F.col("userId").alias("owner"), "item")
    is_recent = (F.col("owner") == F.col("userId")) & F.col("item.place").between(end - HISTORY, end - 1)
    lists = (
        lists.join(past, is_recent, "left")
        .groupBy("userId", "held_out", "first")
        .agg(
            F.sort_array(F.first("items")).alias("items"), F.sort_array(F.collect_list("item")).alias("past")
        )
    )

    def columns(items: str, prefix: str) -> list[Column]:
        return [F.col(f"{items}.{name}").alias(prefix + name) for name in FEATURES]

    return lists.select(
        "held_out",
        F.col("userId").alias("user"),
        F.col("items.rating").alias("item_relevance"),
        *columns("items", "item_"),
        F.col("past.rating").alias("history_item_relevance"),
        *columns("past", "user_history_item_"),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data-dir", required=True, help="the folder with ratings.csv and movies.csv")
    parser.add_argument("--output-dir", required=True, help="gets train/, evaluation/ and vocabularies/")
    parser.add_argument("--min-count", type=int, default=5, help="rarer words and values share one index")
    flags = parser.parse_args()

    settings = {
        "spark.ui.enabled": False,
        "spark.ui.showConsoleProgress": False,
        "spark.sql.shuffle.partitions": 2,
    }
    spark = SparkSession.builder.master("local[2]").config(map=settings).getOrCreate()
    spark.sparkContext.setLogLevel("ERROR")
    schema = "userId long, movieId long, rating float, timestamp long"
    ratings = spark.read.csv(f"{flags.data_dir}/ratings.csv", schema, header=True, mode="FAILFAST")
    lists = make_lists(ratings, read_films(spark, f"{flags.data_dir}/movies.csv")).cache()

    train, evaluation = (lists.where(F.col("held_out") == part).drop("held_out") for part in (False, True))
    tk.write_tfrecords(train, f"{flags.output_dir}/train")
    tk.write_tfrecords(evaluation, f"{flags.output_dir}/evaluation")
    for name in FEATURES:
        tokens = tk.vocabulary(train, f"item_{name}", min_count=flags.min_count)
        tokens.save(f"{flags.output_dir}/vocabularies/item_{name}_voc_file/part-00000")
        print(f"item_{name}: {len(tokens):,} tokens")
    print(f"{train.count():,} lists to train on, and {evaluation.count():,} held out")
    spark.stop()


if __name__ == "__main__":
    main()
