"""Predicts house values straight from a CSV file that has gaps and a text column. It needs no Spark.

    python examples/housing.py --data-dir DIR

DIR holds housing.csv: the California data of Pace and Barry (1997), as edited for ageron/handson-ml2. Every
fifth row is held out.
"""

import argparse
import tempfile
from pathlib import Path

import keras
import tensorflow as tf

import tensorkiln as tk

COUNTS = ["total_rooms", "total_bedrooms", "population", "households"]
OTHERS = ["longitude", "latitude", "housing_median_age", "median_income"]
DOLLARS = 100_000


def transform(columns: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
    numbers = [tf.math.log1p(tf.cast(columns[name], "float32")) for name in COUNTS]
    numbers += [tf.cast(columns[name], "float32") for name in OTHERS]
    return {"numbers": tf.stack(numbers, axis=1), "coast": columns["ocean_proximity"]}


def build() -> keras.Model:
    numbers = keras.Input((len(COUNTS) + len(OTHERS),), name="numbers")
    coast = keras.Input((1,), dtype="string", name="coast")
    # tk.fit adapts both layers to the training rows.
    scaled = keras.layers.Normalization()(numbers)
    kind = keras.layers.StringLookup(max_tokens=8, pad_to_max_tokens=True, output_mode="one_hot")(coast)
    hidden = keras.layers.Concatenate()([scaled, kind])
    for width in (128, 64):
        hidden = keras.layers.Dense(width, "relu")(hidden)
    model = keras.Model([numbers, coast], keras.layers.Rescaling(DOLLARS)(keras.layers.Dense(1)(hidden)))
    model.compile(keras.optimizers.Adam(0.003), "mse", metrics=[keras.metrics.RootMeanSquaredError("rmse")])
    return model


def split(source: Path, folder: Path) -> tuple[Path, Path]:
    header, *rows = source.read_bytes().splitlines(keepends=True)
    train, test = folder / "train.csv", folder / "test.csv"
    train.write_bytes(header + b"".join(row for number, row in enumerate(rows) if number % 5))
    test.write_bytes(header + b"".join(rows[::5]))
    return train, test


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data-dir", type=Path, required=True)
    with tempfile.TemporaryDirectory() as folder:
        train, test = split(parser.parse_args().data_dir / "housing.csv", Path(folder))
        result = tk.fit(
            build,
            train,
            label="median_house_value",
            fill={"total_bedrooms": 435},  # about the median
            transform=transform,
            validation=test,
            workers=2,
            epochs=20,
            batch_size=128,
        )
        scored = tk.predict(result, test)
    print(scored.select(["ocean_proximity", "median_house_value", "prediction"])[:3].to_pylist())
    print(f"Held-out RMSE: {result.metrics['val_rmse']:.0f}")


if __name__ == "__main__":
    main()
