"""Draws a model and its data from a seed, and trains it with plain Keras and with `fit`."""

import contextlib
import functools
import os
import random
import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf

import tensorkiln as tk
from generated import source
from generated.models import IDS, WIDTH, WORDS, Program
from tensorkiln.errors import DataError, ModelError

TOLERANCE = 1e-5
# A model is kept if a nudge of a few roundings to its first weights moves no result by half the tolerance.
_NUDGE = 3e-7
MOST_DISCARDS = 4
_PADDING = {"ids": 0, "words": "", "vectors": [0.0, 0.0], "numbers": [0.0] * WIDTH, "flags": [0.0] * WIDTH}
_PADDING["class"] = 0


def seeds(quick, in_all):
    """The first `quick` seeds and then the slow ones, or those of GENERATED_SEEDS, such as "7,300-399"."""
    if chosen := os.environ.get("GENERATED_SEEDS"):
        spans = [[int(end) for end in span.split("-")] for span in chosen.split(",")]
        return [seed for span in spans for seed in range(span[0], span[-1] + 1)]
    return [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= quick)) for seed in range(in_all)]


class Case:
    def __init__(self, seed, attempt=0, for_scoring=False):
        rng = random.Random(f"{seed} {attempt} {for_scoring}")
        self.seed, self.for_scoring = seed, for_scoring
        self.program = Program(rng, for_scoring)
        self.batch_size = self.program.batch_size
        self.epochs = 1 if for_scoring else 2
        self.longest = rng.randint(3, 6)
        self._values = np.random.default_rng(rng.getrandbits(32))
        self.train = self._table(self.batch_size + rng.randint(1, self.batch_size + 1), has_longest=True)
        self.validation = None
        if for_scoring or rng.random() < 0.3:
            self.validation = self._table(self.batch_size + rng.randint(1, 4), has_longest=False)
        self.oracle = self.history = None
        """What plain Keras made of it."""

    def __str__(self):
        lengths = [len(row) for row in self.train.get("items", ())]
        return (
            f"Seed {self.seed}: {', '.join(sorted(self.program.traits))}.\n{len(self.train['y'])} rows in batches "
            f"of {self.batch_size}{f', with lists of {lengths} items' if lengths else ''}.\n\n{self.program.source}"
        )

    def _table(self, rows, has_longest):
        program, values = self.program, self._values
        rows += -rows % (self.batch_size if program.takes_full_batches else 2 if program.takes_pairs else 1)
        lengths = values.integers(0 if program.takes_empty_lists else 1, self.longest, rows)
        lengths[values.integers(rows)] = self.longest - (not has_longest)

        def numbers(*shape):
            return values.normal(size=shape).astype("float32")

        draw = {
            "vector": lambda count: numbers(count, WIDTH),
            "grid": lambda count: numbers(count, 2, WIDTH),
            "id": lambda count: values.integers(0, IDS, count),
            "ids": lambda count: values.integers(1, IDS, count),
            "words": lambda count: values.choice(WORDS, count),
            "vectors": lambda count: numbers(count, 2),
            "floats": numbers,
            "numbers": lambda count: numbers(count, WIDTH),
            "flags": lambda count: np.float32(numbers(count, WIDTH) > 0),
            "class": lambda count: values.integers(0, WIDTH, count),
        }
        table = {
            name: [draw[kind](length).tolist() for length in lengths]
            if self.is_list(name)
            else draw[kind](rows)
            for name, kind in (program.inputs | program.labels).items()
        }
        if program.is_weighted:
            table["w"] = np.float32(values.uniform(0.2, 2, rows) * (values.random(rows) > 0.15))
        return table

    def is_list(self, name):
        return name == "items" or (name == "y" and self.program.is_per_item)

    def padded(self, name, rows, length):
        kind = (self.program.inputs | self.program.labels)[name]
        return [row + [_PADDING[kind]] * (length - len(row)) for row in rows]

    def tensors(self, table, names):
        """Columns as plain Keras is given them: padded lists have the length of the longest in the training data."""

        def tensor(name):
            if name == "items" and self.program.takes_ragged_lists:
                dtype = {"floats": tf.float32, "ids": tf.int64, "words": tf.string}[self.program.inputs[name]]
                return tf.ragged.constant(table[name], dtype, ragged_rank=1)
            return tf.constant(
                self.padded(name, table[name], self.longest) if self.is_list(name) else table[name]
            )

        return {name: tensor(name) for name in names}

    def batches(self, table, trims=False):
        """With `trims`, the lists of a model with an output for each item are only as long as their batch needs."""
        labels = self.tensors(table, self.program.labels)
        rows = self.tensors(table, self.program.inputs), labels if len(labels) > 1 else labels["y"]
        if "w" in table:
            rows += (dict.fromkeys(labels, table["w"]) if len(labels) > 1 else table["w"],)
        batches = tf.data.Dataset.from_tensor_slices(rows).batch(
            self.batch_size, self.program.takes_full_batches
        )
        if not trims:
            return batches
        lengths = tf.data.Dataset.from_tensor_slices([max(len(row), 1) for row in table["items"]])
        return tf.data.Dataset.zip(batches, lengths.batch(self.batch_size)).map(
            lambda batch, lengths: tf.nest.map_structure(
                lambda each: each[:, : tf.reduce_max(lengths)], batch
            )
        )

    def plain_model(self):
        keras.backend.clear_session(free_memory=False)  # or the names of metrics would count on
        keras.utils.set_random_seed(0)
        model = source.build(self.program.source)
        model.run_eagerly = True  # quicker for a few steps, and it weighs each output's reported loss by rows
        return model

    def fit_with_keras(self, nudge=0.0, trims=False):
        model, noise = self.plain_model(), np.random.default_rng(0)
        for weight in model.trainable_weights if nudge else ():
            weight.assign_add(nudge * noise.normal(size=weight.shape).astype("float32"))
        validation = self.validation and self.batches(self.validation, trims)
        given = {"validation_data": validation, "epochs": self.epochs, "shuffle": False, "verbose": 0}
        return model, model.fit(
            self.batches(self.train, trims), class_weight=self.program.class_weight, **given
        ).history

    def fit(self, workers, **given):
        """The result of `tk.fit`, or None if it refuses a model that it may refuse."""
        program = self.program
        gathers = {"all_gather": tk.all_gather} if "all_gather" in program.traits else {}
        try:
            return tk.fit(
                functools.partial(source.build, program.source, **gathers),
                self.train,
                label="y" if len(program.labels) == 1 else {name: name for name in program.labels},
                weight="w" if program.is_weighted else None,
                class_weight=program.class_weight,
                pad={"y": 0} if program.is_per_item else None,
                validation=self.validation,
                epochs=self.epochs,
                batch_size=self.batch_size,
                shuffle=False,
                workers=workers,
                summaries=False,
                verbose=False,
                **given,
            )
        except (ModelError, DataError) as error:
            if self._may_refuse(str(error), workers):
                return None
            raise

    def _may_refuse(self, message, workers):
        """A refusal must have a cause that the model has, and name the remedy."""
        program = self.program
        names_the_layer = any(name in message for name in program.mixing_layers)
        return (
            (workers > 1 and names_the_layer and "all_gather" in message)
            or (workers > 1 and program.alters_gradients and "gradient" in message and "clipnorm" in message)
            or (program.sees_padding and "pad" in message and "mask" in message)
        )


def results(model, history):
    return {f"weight {n} ({weight.path})": weight.numpy() for n, weight in enumerate(model.weights)} | history


def _flaw(case):
    """Why plain Keras is no oracle for this case, if it is not."""
    try:
        case.oracle, case.history = case.fit_with_keras()
    except (ValueError, TypeError, LookupError, tf.errors.OpError) as error:
        return f"Keras cannot train it: {error}"
    expected = results(case.oracle, case.history)
    if not all(np.isfinite(values).all() for values in expected.values()):
        return "Keras does not keep it finite"
    if case.for_scoring:  # no error can build up, as the same weights are scored in every way
        return None
    nudged = results(*case.fit_with_keras(_NUDGE))
    for (name, values), others in zip(expected.items(), nudged.values(), strict=True):
        if not np.allclose(values, others, TOLERANCE / 2, TOLERANCE / 2):
            return f"{name} is ill conditioned"
    return None


@functools.lru_cache(maxsize=1)
def draw(seed, for_scoring=False):
    """The seed's first case that plain Keras trains, and trains to the same result despite rounding."""
    flaws = []
    for attempt in range(MOST_DISCARDS + 1):
        case = Case(seed, attempt, for_scoring)
        with warnings.catch_warnings(action="ignore"):
            flaws.append(_flaw(case))
        if not flaws[-1]:
            return case
    raise AssertionError(f"Seed {seed} gave no model to test: {flaws}")


@contextlib.contextmanager
def shown_on_failure(case, workers):
    try:
        yield
    except Exception as error:
        error.add_note(f"\nWith {workers} workers. {case}")
        raise


def assert_close(actual, expected, what):
    np.testing.assert_allclose(actual, expected, TOLERANCE, TOLERANCE, equal_nan=False, err_msg=what)
