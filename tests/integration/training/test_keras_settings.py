"""The driver's global Keras settings reach the workers, and a trained model keeps those that it had."""

import shutil
import sys

import drivers
import keras
import linear
import numpy as np
import pytest
import sessions
import tensorflow as tf
from frozen_run import frozen_run
from paths import FIXTURES

import tensorkiln as tk
from tensorkiln.train import keras_settings

config = keras.config


@pytest.fixture(autouse=True)
def settings_put_back():
    with keras_settings.using({}):
        yield


def test_every_setting_of_keras_is_carried_or_alters_no_result():
    switches = {name.partition("_")[2] for name in dir(config) if name.startswith(("set_", "enable_"))}
    limits = {"max_epochs", "max_steps_per_epoch"}
    fixed_on_tensorflow = {"backend", "x64_mode", "flash_attention"}
    inert = {"interactive_logging", "traceback_filtering", "unsafe_deserialization"}
    assert switches == {*keras_settings.OF_MODELS, *limits, *fixed_on_tensorflow, *inert}


def pooled():
    """Each setting changes what this model computes."""
    layers = [
        keras.layers.Reshape((1, 2)),
        keras.layers.GlobalAveragePooling1D(),
        keras.layers.Lambda(lambda x: x + config.epsilon()),
    ]
    model = linear.build(layers=lambda: layers)
    model.set_weights([np.ones(weight.shape) for weight in model.weights])
    return model


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {
            "floatx": "float64",
            "dtype_policy": "float64",
            "epsilon": 0.25,
            "image_data_format": "channels_first",
        },
        {"dtype_policy": "mixed_bfloat16"},
    ],
    ids=["several", "policy"],
)
def test_a_model_is_trained_evaluated_and_rebuilt_under_the_drivers_settings(tmp_path, settings):
    data, before = linear.rows(), keras_settings.current()
    x = np.stack([data["a"], data["b"]], 1)
    with keras_settings.using(settings):
        plain = pooled()
        plain.fit(x, data["y"], batch_size=10, shuffle=False, verbose=0)
        expected = np.float64(plain(x).numpy()).ravel()
        result = linear.fit(tmp_path / "run", pooled, validation=data, shuffle=False)

    assert [layer.dtype_policy.name for layer in result.model.layers] == [settings["dtype_policy"]] * 4
    assert linear.weights(result) == pytest.approx(
        np.concatenate([w.ravel() for w in plain.get_weights()]), 1e-5
    )
    export = result.export(tmp_path / "export")
    assert np.float64(tk.predict(export, data)["prediction"]) == pytest.approx(expected, abs=2e-2)
    for evaluated in (tk.evaluate(result, data), tk.evaluate(export, data, build=pooled)):
        assert evaluated["loss"] == pytest.approx(result.metrics["val_loss"], 1e-6)
    assert keras_settings.current() == before


def test_a_build_may_choose_its_own_settings_and_the_drivers_stay():
    def build():
        config.set_floatx("float64")
        return linear.build()

    result = linear.fit(build=build)
    config.set_dtype_policy("mixed_float16")

    assert linear.weights(result).dtype == "float64"
    assert result.model.layers[0].dtype_policy.name == "float64"
    assert (config.floatx(), config.dtype_policy().name) == ("float32", "mixed_float16")


def test_a_run_is_not_resumed_under_other_settings_unasked(tmp_path):
    linear.fit(tmp_path)
    config.set_epsilon(0.01)
    with pytest.raises(tk.TensorkilnError, match="differs from this call in Keras's global settings"):
        linear.fit(tmp_path, epochs=2)


def test_a_run_that_began_without_the_drivers_settings_goes_on_without_them(tmp_path, capsys):
    old = shutil.copytree(FIXTURES / "run-v1", tmp_path / "old")
    expected = frozen_run(tmp_path / "new", 8)
    config.set_dtype_policy("mixed_float16")
    frozen_run(old, 7)
    result = frozen_run(old, 8)

    assert capsys.readouterr().err.count("began without the driver's 'dtype_policy'") == 2
    assert linear.weights(result) == pytest.approx(linear.weights(expected), abs=1e-5)


def test_the_limits_of_keras_are_honoured_or_refused():
    try:
        config.set_max_epochs(2)
        with pytest.warns(UserWarning, match="limits this run to 2 epochs"):
            assert linear.fit(epochs=5).step == 8
        config.set_max_steps_per_epoch(2)
        with pytest.raises(tk.TensorkilnError, match=r"max_steps_per_epoch.*`max_steps`"):
            linear.fit()
    finally:
        config.set_max_epochs(None)
        config.set_max_steps_per_epoch(None)


@pytest.mark.slow
def test_custom_objects_reach_the_workers(tmp_path):
    registry, before = keras.saving.get_custom_objects(), dict(keras.saving.get_custom_objects())

    @keras.saving.register_keras_serializable("tests")
    class Double(keras.layers.Layer):
        def call(self, x):
            return 2 * x

    def tests_zero(x):
        return 0 * x

    def build():
        zero = keras.layers.Activation(keras.saving.get_registered_object("tests_zero"))
        return linear.build(layers=lambda: [Double(), zero])

    try:
        registry["cannot be pickled"] = sys.stdin
        with keras.saving.custom_object_scope({"tests_zero": tests_zero}):
            result = linear.fit(
                build=build, callbacks=[keras.callbacks.ModelCheckpoint(tmp_path / "m.keras")]
            )
            saved = keras.saving.load_model(tmp_path / "m.keras")
        assert (
            linear.weights(result)[:2].tolist()
            == linear.weights(linear.fit(build=lambda: linear.build(0.0)))[:2].tolist()
        )
        assert type(saved.layers[0]) is Double
    finally:
        registry.clear()
        registry.update(before)


def test_tensor_float_32_follows_the_driver():
    def build():
        assert not tf.config.experimental.tensor_float_32_execution_enabled()
        return linear.build()

    tf.config.experimental.enable_tensor_float_32_execution(False)
    try:
        assert linear.fit(build=build).step == 4
    finally:
        tf.config.experimental.enable_tensor_float_32_execution(True)


@pytest.mark.slow
def test_a_stage_that_a_validator_fits_in_another_thread_has_the_users_policy():
    from pyspark.ml import Pipeline
    from pyspark.ml.evaluation import RegressionEvaluator
    from pyspark.ml.tuning import TrainValidationSplit

    from tensorkiln.ml import KerasEstimator

    def build():
        import keras

        assert keras.config.dtype_policy().name == "mixed_bfloat16"
        model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, dtype="float32")])
        model.compile("sgd", "mse")
        return model

    config.set_dtype_policy("mixed_bfloat16")
    stage = KerasEstimator(build=build, featuresCol="x", labelCol="label")
    with sessions.classic("local[2]") as spark:
        frame = spark.range(40).selectExpr("id / 40 as x", "id / 20 as label")
        tuned = TrainValidationSplit(
            estimator=Pipeline(stages=[stage]),
            estimatorParamMaps=[{stage.epochs: 2}],
            evaluator=RegressionEvaluator(),
            seed=0,
        ).fit(frame)
    assert np.isfinite(tuned.validationMetrics).all()


@pytest.mark.slow
def test_op_determinism_reaches_the_workers_and_no_driver_imports_keras_unasked(tmp_path):
    script = """
        import sys
        import tensorkiln as tk

        def build():
            import keras
            import tensorflow as tf

            try:
                tf.random.Generator.from_non_deterministic_state()
                units = 1
            except RuntimeError:
                units = 2
            model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(units), keras.layers.Dense(1)])
            model.compile("sgd", lambda y, p: 0 * p + units)
            return model

        def units():
            return tk.fit(build, {"x": [1.0], "y": [1.0]}, label="y", export=False).metrics["loss"]

        assert units() == 1
        assert not {"keras", "tensorflow"} & set(sys.modules)
        import tensorflow

        tensorflow.config.experimental.enable_op_determinism()
        assert units() == 2
    """
    drivers.finished(drivers.write(tmp_path / "job.py", script))
