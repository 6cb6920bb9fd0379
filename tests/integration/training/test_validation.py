"""Validation sets, averaged weights, and the choice of what to export."""

import keras
import linear
import numpy as np
import pytest

import tensorkiln as tk
from tensorkiln.runs import RunFolder


def exported_loss(export, data):
    return np.mean((tk.predict(export, data)["prediction"] - data["y"]) ** 2)


@pytest.mark.slow
def test_named_sets_are_evaluated_at_epoch_ends_and_checkpoints():
    sets = {"near": linear.rows(7, 1), "far": linear.rows(23, 2, slope=5)}
    result = linear.fit(validation=sets, epochs=2, checkpoint_steps=3, evaluate_checkpoints=True, workers=2)

    assert [each["step"] for each in result.evaluations] == [3, 4, 6, 8]
    assert list(result.history) == ["loss", "near_loss", "far_loss"]
    for name, data in sets.items():
        assert result.history[f"{name}_loss"] == [each[f"{name}_loss"] for each in result.evaluations[1::2]]
        assert result.metrics[f"{name}_loss"] == pytest.approx(
            linear.loss_of(linear.weights(result), data), 1e-5
        )
    unwatched = linear.fit(epochs=2, workers=2)
    assert unwatched.history["loss"] == result.history["loss"]
    assert np.array_equal(linear.weights(unwatched), linear.weights(result))


def test_ema_follows_the_formula_and_training_uses_the_raw_weights(tmp_path):
    class Raw(keras.callbacks.Callback):
        def on_train_batch_begin(self, batch, logs=None):
            with (tmp_path / "raw").open("a") as file:
                print(
                    *np.concatenate([each.ravel() for each in self.model.get_weights()]).tolist(), file=file
                )

    data = linear.rows()
    last = linear.weights(linear.fit(epochs=2, callbacks=[Raw()]))
    average, *later = [*np.loadtxt(tmp_path / "raw"), last]
    for raw in later:
        average = 0.8 * average + 0.2 * raw
    result = linear.fit(tmp_path / "run", epochs=2, ema_decay=0.8, validation=data, export="last")

    assert np.concatenate([each.ravel() for each in result.model.get_weights()]) == pytest.approx(
        average, abs=1e-6
    )
    assert result.metrics["val_loss"] == pytest.approx(linear.loss_of(average, data), 1e-5)
    assert exported_loss(result, data) == pytest.approx(linear.loss_of(average, data), 1e-5)
    assert np.array_equal(RunFolder(tmp_path / "run").latest().arrays["model/weights/0"].ravel(), last[:2])


def test_export_best_takes_the_best_evaluation_across_a_stop(tmp_path):
    halfway = linear.rows(slope=1)
    arguments = {"validation": halfway, "export": "best", "checkpoint_steps": 1, "evaluate_checkpoints": True}
    linear.fit(tmp_path, max_steps=10, **arguments)
    result = linear.fit(tmp_path, epochs=4, **arguments)

    best = min(result.evaluations, key=lambda each: each["val_loss"])
    assert best["step"] < 10
    assert exported_loss(result, halfway) == pytest.approx(best["val_loss"], 1e-5)
    assert linear.loss_of(linear.weights(result), halfway) == pytest.approx(best["val_loss"], 1e-5)


def test_a_misspelt_monitor_fails_before_the_first_step(tmp_path):
    with pytest.raises(tk.TensorkilnError, match=r"names no metric.*val_loss"):
        linear.fit(tmp_path, validation=linear.rows(), export="best", monitor=("val_los", "min"))
    assert RunFolder(tmp_path).latest() is None


def test_export_false_leaves_the_export_to_the_user(tmp_path):
    data = linear.rows()
    result = linear.fit(tmp_path / "run", validation=data, export=False)

    assert result.export_dir is None
    assert not (tmp_path / "run" / "export").exists()
    assert exported_loss(result.export(tmp_path / "m"), data) == pytest.approx(
        result.metrics["val_loss"], 1e-5
    )
    with pytest.raises(tk.TensorkilnError, match=str(tmp_path / "m")):
        result.export(tmp_path / "m")
