"""`validation=0.2` holds out the same rows, however they arrive."""

import keras
import linear
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from meshes import on_mesh

import tensorkiln as tk
from tensorkiln.errors import ArgumentError, DataError
from tensorkiln.train.feeds import holdout

COUNT = 48


def build():
    """Its metric counts how often each id was seen."""
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.01), "mse", metrics=[Seen()])
    return model


class Seen(keras.Metric):
    def __init__(self):
        super().__init__(name="seen")
        self.counts = self.add_variable((COUNT,), "zeros")

    def update_state(self, y_true, y_pred, sample_weight=None):
        self.counts.assign_add(
            keras.ops.sum(keras.ops.one_hot(keras.ops.reshape(y_true, [-1]), COUNT), axis=0)
        )

    def result(self):
        return self.counts


def seen(data, **changes):
    result = tk.fit(
        build, data, **{"label": "id", "features": "x", "validation": 0.25, "export": False} | changes
    )
    return result.metrics["seen"], result.metrics["val_seen"]


def table(ids):
    return pa.table({"id": ids, "x": ids / 50, "tags": [["a"] * (each % 3) for each in ids]})


def test_the_rows_are_the_same_for_any_order_files_seed_features_and_workers(tmp_path):
    ids = np.arange(COUNT)
    trained, held = seen(table(ids))
    assert np.add(trained, held).tolist() == [1] * COUNT
    assert 4 <= sum(held) <= 20
    for number, part in enumerate(np.array_split(np.random.default_rng(0).permutation(ids), 5)):
        pq.write_table(table(part), tmp_path / f"{number}.parquet")
    assert seen(tmp_path, workers=3, seed=5, features="id") == (trained, held)
    with tk.distribute(table(ids), workers=2) as shards:
        assert seen(shards) == (trained, held)


def test_equal_rows_are_split_like_any_others(monkeypatch):
    monkeypatch.setattr(holdout, "_ROWS_A_ROUND", 700)

    def counts(values, workers):
        def work(mesh):
            own = values[mesh.rank :: workers]
            return np.bincount(
                own[holdout.held_out(own.astype(np.uint64) * np.uint64(2**32 + 1), 0.25, mesh)], minlength=3
            )

        return sum(each.result() for each in on_mesh(workers, work)).tolist()

    values = np.arange(3_000) % 3
    assert all(200 < count < 300 for count in counts(values, 1))
    assert counts(np.sort(values), 2) == counts(values, 3) == counts(values, 1)


@pytest.mark.slow
def test_without_shuffling_any_workers_take_the_same_steps():
    rows = linear.rows(101)
    rows = {name: np.concatenate([values, values[:40]]) for name, values in rows.items()}
    alone, three = (linear.fit(data=rows, validation=0.3, shuffle=False, workers=count) for count in (1, 3))
    np.testing.assert_allclose(linear.weights(three), linear.weights(alone), atol=1e-5)
    assert three.scores == pytest.approx(alone.scores, abs=1e-6)


def test_what_cannot_be_held_out_is_refused():
    for share in (0, 1, 20, True, float("nan")):
        with pytest.raises(ArgumentError, match="share between 0 and 1"):
            linear.fit(validation=share)
    with pytest.raises(ArgumentError, match="`data` is a function"):
        linear.fit(data=lambda context: None, validation=0.2)
    with pytest.raises(ArgumentError, match="to each fit"), tk.distribute(linear.rows(), validation=0.2):
        pass
    with pytest.raises(DataError, match="holds out none of the 40 rows"):
        linear.fit(validation=1e-9)
