"""Trains a 784-128-10 MLP on MNIST with two local workers. It needs neither Spark nor Java.

    python examples/mnist.py --data-dir FOLDER

FOLDER holds the four gzipped idx files of the MNIST database, by Yann LeCun and Corinna Cortes
(CC BY-SA 3.0), from http://yann.lecun.com/exdb/mnist/ or one of its mirrors.
"""

import argparse
import gzip
from pathlib import Path

import keras
import numpy as np

import tensorkiln as tk


def build() -> keras.Model:
    model = keras.Sequential(
        [
            keras.Input((784,), name="pixels"),
            keras.layers.Rescaling(1 / 255),
            keras.layers.Dense(128, activation="relu"),
            keras.layers.Dense(10, activation="softmax"),
        ]
    )
    rate = keras.optimizers.schedules.CosineDecay(0.005, decay_steps=5 * 60_000 // 128)
    model.compile(keras.optimizers.Adam(rate), "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


def load(folder: Path, part: str) -> dict[str, np.ndarray]:
    def read(name: str, header: int) -> np.ndarray:
        return np.frombuffer(gzip.decompress((folder / name).read_bytes()), np.uint8, offset=header)

    return {
        "pixels": read(f"{part}-images-idx3-ubyte.gz", header=16).reshape(-1, 784),
        "digit": read(f"{part}-labels-idx1-ubyte.gz", header=8),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data-dir", type=Path, required=True, help="the folder with the idx files")
    folder = parser.parse_args().data_dir
    train, test = load(folder, "train"), load(folder, "t10k")

    result = tk.fit(build, train, label="digit", validation=test, workers=2, epochs=5, batch_size=128)

    print(f"Test accuracy: {result.metrics['val_accuracy']:.4f}")


if __name__ == "__main__":
    main()
