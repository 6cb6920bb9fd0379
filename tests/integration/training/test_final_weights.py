"""A run's folder gives the weights of its Result, and those weights are finite."""

import keras
import linear
import numpy as np
import pytest
from stateful import At, assert_same_run, crash

import tensorkiln as tk
from tensorkiln.runs import RunFolder
from tensorkiln.serve.versions import Versions
from tensorkiln.storage import Folder

HELD_OUT = linear.rows(slope=-2)


def averaging():
    model = linear.build()
    model.compile(keras.optimizers.SGD(0.1, use_ema=True), "mse")
    return model


class Halve(keras.callbacks.Callback):
    def on_train_end(self, logs=None):
        self.model.set_weights([array / 2 for array in self.model.get_weights()])


ENDINGS = {
    "restore_best_weights": {
        "callbacks": [keras.callbacks.EarlyStopping(patience=9, restore_best_weights=True)]
    },
    "ema_decay": {"ema_decay": 0.9},
    "use_ema": {"build": averaging},
    "best": {"export": "best"},
    "on_train_end": {"callbacks": [Halve()]},
}


def warm_weights(folder):
    return linear.weights(
        linear.fit(build=lambda: linear.build(0.0), warm_start=folder, max_steps=1)
    ).tolist()


@pytest.mark.slow
@pytest.mark.parametrize("ending", ENDINGS)
def test_a_folder_gives_the_weights_of_its_result(tmp_path, ending):
    result = linear.fit(tmp_path, validation=HELD_OUT, epochs=2, **ENDINGS[ending])
    final = linear.weights(result)

    assert not np.allclose(RunFolder(tmp_path).latest().arrays["model/weights/0"].ravel(), final[:2])
    assert warm_weights(tmp_path) == final.tolist()
    assert tk.evaluate(tmp_path, HELD_OUT)["loss"] == pytest.approx(linear.loss_of(final, HELD_OUT), 1e-5)


@pytest.mark.slow
def test_training_further_starts_from_the_raw_weights_and_outdates_the_export(tmp_path):
    run = tmp_path / "run"
    first = linear.fit(run, ema_decay=0.9, export="last")
    linear.fit(run, ema_decay=0.9)
    assert not RunFolder(run).has_final()  # the export still holds these weights
    linear.fit(run, ema_decay=0.9, epochs=2)
    result = linear.fit(run, ema_decay=0.9, epochs=3)
    linear.fit(tmp_path / "whole", ema_decay=0.9, epochs=3)

    assert_same_run(run, tmp_path / "whole")
    assert warm_weights(run) == linear.weights(result).tolist()
    with pytest.raises(tk.TensorkilnError, match=f"export=False.*{first.export_dir}"):
        tk.predict(run, HELD_OUT)
    linear.fit(run, ema_decay=0.9, epochs=3, export="last")
    assert np.mean((tk.predict(run, HELD_OUT)["prediction"] - HELD_OUT["y"]) ** 2) == pytest.approx(
        linear.loss_of(linear.weights(result), HELD_OUT), 1e-5
    )


def test_final_weights_that_a_checkpoint_holds_take_no_room(tmp_path):
    linear.fit(tmp_path, export="last")
    final = linear.weights(linear.fit(tmp_path, epochs=2))

    assert [path.stat().st_size for path in tmp_path.glob(".tensorkiln/final/*/arrays.bin")] == [0]
    assert warm_weights(tmp_path) == final.tolist()
    assert tk.evaluate(tmp_path, HELD_OUT)["loss"] == pytest.approx(linear.loss_of(final, HELD_OUT), 1e-5)


def test_a_folder_without_its_transform_is_not_evaluated(tmp_path):
    linear.fit(tmp_path, transform=lambda columns: {name: 2 * values for name, values in columns.items()})
    with pytest.raises(tk.TensorkilnError, match="lacks the transform"):
        tk.evaluate(tmp_path, HELD_OUT)


class Tally(keras.layers.Layer):
    """Holds a mask of infinities, and a number that turns NaN in the step after `steps`."""

    def __init__(self, steps):
        super().__init__()
        self.mask = self.add_weight((2,), keras.initializers.Constant(-np.inf), trainable=False)
        self.left = self.add_weight((), keras.initializers.Constant(steps), trainable=False, name="left")

    def call(self, x, training=False):
        if training:
            self.left.assign(self.left - 1 + 0 * keras.ops.sqrt(self.left - 1))
        return keras.ops.maximum(x, self.mask)


@pytest.mark.slow
def test_a_weight_that_turns_nan_ends_the_run_with_that_epoch(tmp_path):
    def build():
        return linear.build(layers=lambda: [Tally(5)])

    assert linear.fit(tmp_path, build).step == 4
    with pytest.raises(tk.TensorkilnError, match=r"left' became NaN or infinite by step 8\."):
        linear.fit(tmp_path, build, epochs=9, workers=2)
    assert RunFolder(tmp_path).latest().step == 4


@pytest.mark.slow
@pytest.mark.parametrize("export", ["last", False])
def test_a_folder_never_scores_with_the_run_that_it_replaced(tmp_path, export):
    first = linear.fit(tmp_path, export=export)
    with pytest.raises(tk.TensorkilnError, match="a bug in a callback"):
        linear.fit(tmp_path, data=HELD_OUT, resume=False, checkpoint_steps=2, callbacks=[At(4, crash)])

    for score in (tk.predict, tk.evaluate, lambda path, _: Versions(Folder(path))):
        with pytest.raises(
            tk.TensorkilnError, match=f"replaced.*{first.export_dir}" if export else "no finished"
        ):
            score(tmp_path, HELD_OUT)
    assert warm_weights(tmp_path) == linear.weights(linear.fit(data=HELD_OUT, max_steps=2)).tolist()
    if export:
        assert Versions(Folder(tmp_path / "export")).newest.number == 1
        linear.fit(tmp_path, data=HELD_OUT, export=export)
        assert Versions(Folder(tmp_path)).newest.number == 2
        (tmp_path / "export/2/saved_model.pb").write_bytes(b"damaged")
        with pytest.raises(tk.TensorkilnError, match="No version"):
            Versions(Folder(tmp_path))
