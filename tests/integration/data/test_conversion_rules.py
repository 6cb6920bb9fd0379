"""What tells an id from a quantity, how times meet, and which lists must be equally long."""

import datetime as dt
import json
from decimal import Decimal

import keras
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import tensorflow as tf
from conversions import export, first_step, served, wire
from keras import layers, ops
from saved_models import save, scaling, spec

import tensorkiln as tk
from tensorkiln.errors import ArgumentError, DataError
from tensorkiln.model.saved_model.manifest import MANIFEST

DAY = 86_400_000_000

ID = 2**24 + 1


def model_of(body, shape=(1,), dtype="float32", loss="mse"):
    def build():
        x = keras.Input(shape, dtype=dtype, name="x")
        model = keras.Model(x, body(x))
        model.compile(keras.optimizers.SGD(0.0), loss)
        return model

    return build


def summed(x):
    return layers.Dense(1, kernel_initializer="ones")(x)


def looked_up(x):
    return layers.Flatten()(layers.Embedding(4, 1)(layers.IntegerLookup(vocabulary=[5, 2**24])(x)))


def given_to(build, data, **arguments):
    data = first_step(wire(build, data, **arguments), data)
    return keras.utils.unpack_x_y_sample_weight(data)[0].numpy().tolist()


QUANTITIES = {
    "dense": summed,
    "normalised": lambda x: layers.Normalization(mean=1e7, variance=1e9)(x),
    "batch norm": lambda x: summed(layers.Dropout(0.1)(layers.BatchNormalization()(x))),
    "binned": lambda x: layers.Embedding(3, 1)(layers.Discretization([0.0, 1e7])(x)),
    "recurrent": lambda x: layers.LSTM(1)(layers.Masking()(x[..., None])),
}
IDS = {
    "lookup": looked_up,
    "hashed": lambda x: layers.Embedding(3, 1)(layers.Hashing(3)(x)),
    "both": lambda x: looked_up(x) + summed(x),
    "shifted": lambda x: layers.Embedding(3, 1)(x * 1.0 - 2.0**24),
    "compared": lambda x: summed(ops.cast(ops.equal(x, 2.0**24), "float32")),
    "handed back": lambda x: [summed(x), layers.Identity()(x)],
    "in a loop": layers.Lambda(
        lambda x: tf.map_fn(lambda row: tf.math.floormod(row, 7.0), x), output_shape=(1,)
    ),
}


@pytest.mark.parametrize("body", QUANTITIES)
def test_large_whole_doubles_round_where_they_are_quantities(body):
    assert given_to(model_of(QUANTITIES[body]), {"x": [float(ID), 0.5]}) == [[2**24], [0.5]]


@pytest.mark.parametrize("body", IDS)
def test_large_whole_doubles_are_refused_where_they_may_be_ids(body):
    with pytest.raises(DataError, match=f"'x' has whole numbers such as {ID}, which float32"):
        wire(model_of(IDS[body]), {"x": [0.5, None, float(ID)]}, fill={"x": 0})


@pytest.mark.parametrize(("dtype", "transform"), [("float32", dict), ("bfloat16", None), ("float16", None)])
def test_a_cast_within_the_graph_follows_the_same_rule(dtype, transform):
    data = {"x": [float(ID) if dtype == "float32" else 2049.0]}
    (rounded,) = given_to(model_of(summed, dtype=dtype), data, transform=transform)
    assert rounded == [data["x"][0] - 1]
    with pytest.raises(DataError, match="'x' has values that input 'x' cannot hold"):
        given_to(model_of(looked_up, dtype=dtype), data, transform=transform)


def test_a_quantity_does_not_overflow_float16():
    with pytest.raises(DataError, match="cannot hold as float16"):
        given_to(model_of(summed, dtype="float16"), {"x": [70000.5]})


def test_a_label_rounds_only_where_the_loss_takes_it_as_a_quantity():
    def by_class(y, scores):
        return ops.take(scores, ops.cast(y, "int64") % 2)

    data = {"x": [0.0], "y": [float(ID)]}
    assert first_step(wire(model_of(summed), data, label="y"), data)[1].numpy() == [2**24]
    with pytest.raises(DataError, match="'y' has whole numbers"):
        wire(model_of(summed, loss=by_class), data, label="y")


@pytest.mark.parametrize("transform", [None, dict])
def test_decimal_ids_and_their_fill_reach_an_integer_input(transform):
    ids = [1234567890123456789 + n for n in range(3)]
    data = {"x": pa.array([*map(Decimal, ids[:2]), None], pa.decimal128(20, 0))}
    found = given_to(
        model_of(looked_up, dtype="int64"), data, fill={"x": Decimal(ids[2])}, transform=transform
    )
    assert found == [[each] for each in ids]


def test_a_fill_that_would_round_is_refused_for_ids_only():
    data = {"x": [1.0, None]}
    assert given_to(model_of(summed), data, fill={"x": ID}) == [[1], [2**24]]
    for build, fill in ((model_of(looked_up), ID), (model_of(summed), 1e39)):
        with pytest.raises(ArgumentError, match="'x'"):
            wire(build, data, fill={"x": fill})


@pytest.mark.parametrize("transform", [None, dict])
@pytest.mark.parametrize(("column", "fill"), [([1, None], 2.5), ([True, None], 0.5), ([True, None], -1)])
def test_a_fill_need_not_be_of_the_columns_type(transform, column, fill):
    assert given_to(model_of(summed), {"x": column}, fill={"x": fill}, transform=transform) == [[1], [fill]]


@pytest.mark.parametrize(("trained_on", "takes_integers"), [(1.0, False), (1e9 + 1, True)])
def test_predict_and_serve_agree_on_a_quantity(tmp_path, trained_on, takes_integers):
    export(wire(model_of(summed), {"x": [trained_on]}), tmp_path)
    with served(tmp_path) as server:
        for ask in (
            lambda x: tk.predict(tmp_path, {"x": [x]})["prediction"][0],
            lambda x: server.rest({"instances": [x]})["predictions"][0][0],
        ):
            assert ask(float(ID)) == 2**24
            if takes_integers:
                assert ask(ID) == 2**24
            else:
                with pytest.raises(DataError, match=f"'x' has .*{ID}"):
                    ask(ID)


def test_the_graph_of_another_program_is_judged_too(tmp_path):
    def bucket(x):
        return {"y": tf.cast(x, tf.int64) % 7}

    doubling, buckets = (
        scaling(tmp_path / "a", 2),
        save(tmp_path / "b", serving_default=(bucket, spec("float32"))),
    )
    assert tk.predict(doubling, {"x": [float(ID)]})["prediction"] == [2**25]
    with served(doubling) as server:
        assert server.rest({"instances": [ID]}) == {"predictions": [2**25]}
    with pytest.raises(DataError, match="ids would merge"):
        tk.predict(buckets, {"x": [float(ID)]})
    with served(buckets) as server, pytest.raises(DataError, match="ids would merge"):
        server.rest({"instances": [ID]})


def test_an_unsigned_output_does_not_wrap(tmp_path):
    save(tmp_path, serving_default=(lambda x: {"key": x}, spec("uint64")))
    assert tk.predict(tmp_path, {"x": np.uint64([2**63 - 1])})["prediction"].tolist() == [2**63 - 1]
    with pytest.raises(DataError, match=f"'key' holds {2**63}"):
        tk.predict(tmp_path, {"x": np.uint64([2**63])})


@pytest.mark.slow
def test_dates_meet_timestamps_in_fill_validation_predict_and_evaluate(tmp_path):
    def in_days(columns):
        return {"x": tf.cast(columns["at"], tf.float64) / DAY}

    rows = pd.DataFrame({"at": pd.to_datetime(["1970-01-03", None]), "y": [2.0, 4.0]})
    dates = {"at": [dt.date(1970, 1, 3), None], "y": [2.0, 4.0]}
    arguments = {"label": "y", "fill": {"at": dt.date(1970, 1, 5)}, "transform": in_days, "verbose": False}
    result = tk.fit(model_of(summed), rows, validation=dates, model_dir=tmp_path, **arguments)
    assert result.history["loss"] == result.history["val_loss"] == [0]
    assert tk.predict(tmp_path, dates)["prediction"].tolist() == [2, 4]
    assert tk.evaluate(tmp_path, dates, verbose=False) == {"loss": 0}
    (stored,) = json.loads(next(tmp_path.rglob(MANIFEST)).read_text())["recipe"]["features"]
    assert (stored["meaning"], stored["unit"]) == ("timestamps", "microseconds")


@pytest.mark.slow
def test_fit_and_evaluate_take_large_amounts_and_refuse_large_ids():
    small, large = ({"x": [1.0, x], "y": [1.0, x]} for x in (2.0, float(ID)))
    result = tk.fit(model_of(summed), small, label="y", export=False, verbose=False)
    assert tk.evaluate(result, large, verbose=False) == {"loss": 0}
    with pytest.raises(tk.TensorkilnError, match="validation data: Column 'x' has whole numbers"):
        tk.fit(model_of(looked_up), small, label="y", validation=large, workers=2, verbose=False)


STACKINGS = {
    "features": ((None, 2), {"features": ["a", "b"]}),
    "fixed": ((3, 2), {"features": ["a", "b"], "pad": {"a": 0, "b": 0}}),
    "passed on": ((None, 2), {"transform": lambda c: {"c": c["a"] * 2, "d": c["b"]}}),
    "stack": ((None, 2), {"transform": lambda c: {"x": tf.stack([c["a"], c["b"]], -1)}}),
    "concat": ((None, 2), {"transform": lambda c: {"x": tf.concat([c[n][..., None] for n in "ab"], 2)}}),
}


@pytest.mark.slow
@pytest.mark.parametrize("stacking", STACKINGS)
def test_lists_that_are_stacked_must_be_equally_long(tmp_path, stacking):
    shape, arguments = STACKINGS[stacking]
    even = {"a": [[1.0, 2.0, 3.0], [4.0], [7.0]], "b": [[1.0, 2.0, 3.0], [5.0], None]}
    uneven = even | {"a": [[1.0, 2.0, 3.0], [4.0, 6.0], [7.0]]}
    refusal = "'b' has a list of length 1 in a row where 'a' has 2"
    with pytest.raises(DataError, match=refusal):
        wire(model_of(summed, shape), uneven, fill={"b": 0}, **arguments)
    export(wire(model_of(summed, shape), even, fill={"b": 0}, **arguments), tmp_path)
    assert len(tk.predict(tmp_path, even)["prediction"]) == 3
    with pytest.raises(DataError, match=refusal):
        tk.predict(tmp_path, uneven)
    with served(tmp_path) as server, pytest.raises(DataError, match=r"stacked item by item|has shape"):
        server.rest({"instances": [{"a": [4, 6], "b": [5]}]})


def test_predict_stacks_lists_item_by_item_as_fit_does(tmp_path):
    save(tmp_path, serving_default=(lambda x: {"y": x}, spec("float32", 3, 2)))
    scored = tk.predict(tmp_path, {"a": [[1, 2, 3]], "b": [[4, 5, 6]]}, features=["a", "b"])
    assert scored["prediction"].tolist() == [[[1, 4], [2, 5], [3, 6]]]
