"""Tells cats from dogs with a small CNN, straight from JPEG files.

    python examples/cats_vs_dogs.py --data_dir DIR --train_dir runs/pets
    python examples/cats_vs_dogs.py --data_dir DIR --train_dir runs/pets --mode test

DIR/train holds files such as cat.12.jpg: the Asirra set, by Microsoft Research and Petfinder.com. Numbers 1 to
800 of each kind are trained on, and the rest are held out. On a platform that sets GEMINI_* variables, start it
on each node with that node's --rank.
"""

import argparse
import functools
import os
import re
from pathlib import Path

import keras

import tensorkiln as tk

SIZE = 224
LAST_TRAINING_NUMBER = 800


def build(learning_rate: float) -> keras.Model:
    model = keras.Sequential([keras.Input((SIZE, SIZE, 3)), keras.layers.Rescaling(1 / 255)])
    for filters in (32, 64, 128, 128):
        model.add(keras.layers.Conv2D(filters, 3, activation="relu"))
        model.add(keras.layers.MaxPooling2D())
    model.add(keras.layers.Flatten())
    model.add(keras.layers.Dropout(0.5))
    model.add(keras.layers.Dense(512, "relu"))
    model.add(keras.layers.Dense(2, "softmax"))
    model.compile(
        keras.optimizers.Adam(learning_rate), "sparse_categorical_crossentropy", metrics=["accuracy"]
    )
    return model


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--mode", choices=["train", "test"], default="train")
    parser.add_argument("--data_dir", "--data-dir", type=Path, required=True)
    parser.add_argument("--train_dir", help="keeps checkpoints and the export; without it nothing is kept")
    parser.add_argument("--num_epochs", type=int, default=8)
    parser.add_argument("--batch_size", type=int, default=16, help="for each worker")
    parser.add_argument("--learning_rate", type=float, default=1e-4)
    parser.add_argument("--num_workers", type=int, default=2)
    parser.add_argument("--rank", type=int, help="this node's, where a platform started one process a node")
    flags = parser.parse_args()
    if flags.mode == "test" and not flags.train_dir:
        parser.error("--mode test needs the --train_dir of a finished run")
    if flags.rank and "GEMINI_IP_taskrole1_0" not in os.environ:
        parser.error("--rank needs the GEMINI_* variables. Without them, one process starts every worker")
    return flags


def main() -> None:
    flags = parse_flags()
    if flags.rank is not None:
        os.environ["TENSORKILN_RANK"] = str(flags.rank)
    train, held_out = [], []
    for path in sorted((flags.data_dir / "train").iterdir()):
        if named := re.fullmatch(r"(cat|dog)\.(\d+)\.\w+", path.name, re.IGNORECASE):
            (train if int(named[2]) <= LAST_TRAINING_NUMBER else held_out).append(path)

    if flags.mode == "test":
        accuracy = tk.evaluate(flags.train_dir, tk.images(held_out), workers=flags.num_workers)["accuracy"]
    else:
        result = tk.fit(
            functools.partial(build, flags.learning_rate),
            tk.images(train, size=SIZE),
            validation=tk.images(held_out, size=SIZE),
            workers=flags.num_workers,
            batch_size=flags.batch_size * flags.num_workers,
            epochs=flags.num_epochs,
            model_dir=flags.train_dir,
        )
        accuracy = result.metrics["val_accuracy"]
    print(f"Held-out accuracy: {accuracy:.4f}")


if __name__ == "__main__":
    main()
