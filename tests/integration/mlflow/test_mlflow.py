"""`tk.mlflow`, against MLflow on SQLite. A logged model's oracle is `tk.predict`."""

import datetime
import functools
import importlib.metadata
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import drivers
import keras
import linear
import mlflow
import numpy as np
import pandas as pd
import pytest
import sessions
import tensorflow as tf
from paths import ROOT
from pyspark.ml.linalg import Vectors
from pyspark.sql import functions as F

import tensorkiln as tk
from tensorkiln.driver.observers import observing
from tensorkiln.driver.trained import saved_model_of
from tensorkiln.mlflow.parameters import parameters_of
from tensorkiln.mlflow.pyfunc import ExportPyfunc

BIG = 2**60 + 1
FEATURES = ["id", "visits", "rooms", "size", "city", "clicks", "user", "seen", "day"]


@pytest.fixture(scope="module", autouse=True)
def client(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mlflow")
    with pytest.MonkeyPatch.context() as patch:
        for name in ("MLFLOW_TRACKING_URI", "MLFLOW_EXPERIMENT_ID"):  # MLflow sets these for child processes.
            patch.setenv(name, "")
        mlflow.set_tracking_uri(f"sqlite:///{folder}/mlflow.db")
        mlflow.set_experiment(experiment_id=mlflow.create_experiment("tests", str(folder / "artifacts")))
        yield mlflow.MlflowClient()
        mlflow.set_tracking_uri(None)


@pytest.fixture(autouse=True)
def no_autolog_left():
    yield
    tk.mlflow.autolog(disable=True)
    assert mlflow.active_run() is None


def rows():
    numbers = range(8)
    return pd.DataFrame(
        {
            "id": [BIG + n for n in numbers],
            "visits": pd.array([None if n == 2 else BIG + n for n in numbers], "Int64"),
            "rooms": list(numbers),
            "size": [None if n == 3 else n / 3 for n in numbers],
            "city": ["Oslo", "Rome", None, "Bern"] * 2,
            "clicks": [list(range(1, 1 + n % 4)) for n in numbers],
            "user": [{"age": 20 + n, "unused": "text"} for n in numbers],
            "seen": pd.date_range("2024-01-01", periods=8, freq="5h", tz="UTC", unit="us"),
            "day": [datetime.date(2024, 1, 1 + n) for n in numbers],
            "kind": ["cat", "dog", "eel", "cat"] * 2,
            "price": [float(n) for n in numbers],
        }
    )


def as_numbers(columns):
    """An id that was rounded, or a time that was shifted, gives another number."""
    hours = columns["seen"] // 3_600_000_000
    parts = [columns["id"] % 7, columns["visits"] % 7, columns["rooms"], columns["size"], hours % 24]
    parts += [tf.strings.length(columns["city"]), tf.reduce_sum(columns["clicks"], 1), columns["day"] % 7]
    own = tf.stack([tf.cast(part, "float32") / 10 for part in parts], 1)
    return {"own": own, "age": tf.cast(columns["user.age"], "float32")[:, None] / 30}


def build():
    own, age = keras.Input((8,), name="own"), keras.Input((1,), name="age")
    joined = keras.layers.Concatenate()([own, keras.layers.Dense(2, name="user")(age)])
    kind, price = keras.layers.Dense(3, "softmax", name="class"), keras.layers.Dense(1, name="worth")
    model = keras.Model({"own": own, "age": age}, {"class": kind(joined), "worth": price(joined)})
    model.compile("sgd", {"class": "sparse_categorical_crossentropy", "worth": "mse"})
    return model


def user_tower(model):
    return keras.Model({"age": model.input["age"]}, model.get_layer("user").output)


@pytest.fixture(scope="module")
def fitted(client):
    """A result, and the run that recorded it."""
    tk.mlflow.autolog(registered_model_name="houses")
    result = tk.fit(
        build,
        rows(),
        features=[name.replace("user", "user.age") for name in FEATURES],
        label={"class": "kind", "worth": "price"},
        fill={"visits": 0, "size": 0.0, "city": ""},
        transform=as_numbers,
        validation=rows(),
        signatures={"user": user_tower},
        epochs=3,
        batch_size=4,
    )
    tk.mlflow.autolog(disable=True)
    return result, client.get_run(mlflow.last_active_run().info.run_id)


@pytest.fixture(scope="module")
def spark():
    with sessions.classic("local[1]") as session:
        yield session


def curve(client, run, name):
    return sorted((each.step, each.value) for each in client.get_metric_history(run.info.run_id, name))


def assert_same(found, expected):
    for name in found:
        if isinstance(expected[name].iloc[0], str):
            assert list(found[name]) == list(expected[name])
        else:
            np.testing.assert_allclose(np.stack(list(found[name])), np.stack(list(expected[name])), atol=1e-6)


def test_a_fit_makes_a_run_with_its_parameters_curves_and_model(client, fitted):
    result, run = fitted
    assert run.info.status == "FINISHED"
    expected = {"build": "build", "epochs": "3", "workers": "1", "signatures": "{'user': 'user_tower'}"}
    assert expected.items() <= run.data.params.items()
    assert not {"data", "validation"} & run.data.params.keys()
    for name, values in result.history.items():
        assert curve(client, run, name) == list(enumerate(values))
    model = mlflow.get_logged_model(run.outputs.model_outputs[0].model_id)
    losses = {each.key: each.value for each in model.metrics if each.key.endswith("val_loss")}
    assert losses == {"model/val_loss": result.scores["val_loss"]}
    assert client.get_model_version("houses", 1).run_id == run.info.run_id


def test_the_registered_model_answers_as_predict_does(fitted):
    model, frame = mlflow.pyfunc.load_model("models:/houses/1"), rows().set_axis(range(18, 10, -1))
    types = {each.name: repr(each.type) for each in model.metadata.get_input_schema()}
    typed = {"id": "long", "rooms": "long", "size": "double", "city": "string", "clicks": "Array(long)"}
    assert types == dict.fromkeys(FEATURES, "Any") | typed
    in_tokyo = frame.assign(seen=frame["seen"].dt.tz_convert("Asia/Tokyo"))
    for each in (frame, frame[2:4], in_tokyo, frame.assign(visits=[1.0, None] * 4)):
        answer = model.predict(each)
        assert list(answer) == ["class", "worth"] and answer.index.equals(each.index)
        assert_same(answer, tk.predict(fitted[0], each))


def test_ids_that_mlflow_has_rounded_are_refused(fitted):
    frame = rows().assign(visits=pd.Series([BIG, None] * 4, dtype=object))
    with pytest.raises(tk.TensorkilnError, match=r"'visits' reached the model as floats.*Int64"):
        mlflow.pyfunc.load_model("models:/houses/1").predict(frame)


@pytest.mark.parametrize(
    ("column", "cell"), [("clicks", np.array([float(BIG)])), ("user", {"age": float(BIG), "unused": ""})]
)
def test_rounded_ids_in_lists_and_structs_are_refused_too(fitted, column, cell):
    model = ExportPyfunc(saved_model_of(fitted[0].export_dir), None, None)
    with pytest.raises(tk.TensorkilnError, match=rf"'{column}.*reached the model as floats"):
        model.predict(rows().assign(**{column: [cell] * 8}))


def test_a_tower_is_logged_with_its_own_columns_and_the_options(fitted):
    result, frame = fitted[0], rows()[["user"]]
    options = {"metadata": {"a": 1}, "params": {"b": 2}, "tags": {"c": "3"}, "input_example": frame[:2]}
    info = tk.mlflow.log_model(
        result.export_dir, "users", signature="user", extra_pip_requirements=["tqdm"], **options
    )
    model, logged = mlflow.pyfunc.load_model(info.model_uri), mlflow.get_logged_model(info.model_id)
    assert (logged.name, logged.params["b"], logged.tags["c"], info.metadata) == ("users", "2", "3", {"a": 1})
    assert info.signature.inputs.input_names() == ["user"] and len(model.input_example) == 2
    expected = np.stack(list(tk.predict(result, frame, signature="user")["prediction"]))
    np.testing.assert_array_equal(model.predict(frame), expected, strict=True)
    assert model.predict(frame[:1]).shape == (1, 2)
    folder = Path(mlflow.artifacts.download_artifacts(info.model_uri))
    pins = {f"{name}=={importlib.metadata.version(name)}" for name in ("tensorkiln", "tensorflow")}
    assert pins | {"tqdm"} <= set((folder / "requirements.txt").read_text().split())
    assert not list(folder.rglob("*.p*kl*"))


def test_an_export_that_does_not_record_its_columns():
    path = ROOT / "tests/fixtures/export-v1"
    model = mlflow.pyfunc.load_model(tk.mlflow.log_model(path).model_uri)
    for sizes in ([4, 9], [4.5, None]):
        frame = pd.DataFrame({"city": ["Oslo", None], "size (m2)": sizes})
        np.testing.assert_array_equal(
            model.predict(frame), tk.predict(path, frame)["prediction"], strict=True
        )


def test_what_cannot_be_honoured_is_refused(fitted, tmp_path):
    result = fitted[0]
    tf.saved_model.save(tf.Module(), str(tmp_path))
    for call, message in [
        (lambda: tk.mlflow.log_model(result, signature="item"), "'serving_default'.*'user'"),
        (lambda: tk.mlflow.log_model(result, signature=mlflow.models.infer_signature([1.0])), "the name of"),
        (lambda: tk.mlflow.log_model(result, signature="user", class_column="name"), "class names"),
        (lambda: tk.mlflow.log_model(result, pip_requirements=[], extra_pip_requirements=[]), "whole list"),
        (lambda: tk.mlflow.log_model(tmp_path), "made otherwise"),
        (lambda: tk.mlflow.autolog(log_models=False, registered_model_name="a"), "Only a logged model"),
        (lambda: tk.mlflow.autolog(disable="yes"), "True or False"),
    ]:
        with pytest.raises(tk.TensorkilnError, match=message):
            call()


def on_spark(spark, frame):
    schema = (
        "id long, visits long, rooms int, size double, city string, clicks array<long>, "
        "user struct<age: long, unused: string>, seen timestamp, day date"
    )
    cells = frame[FEATURES].astype(object).where(frame[FEATURES].notna(), None).to_dict("records")
    return spark.createDataFrame([row | {"seen": row["seen"].to_pydatetime()} for row in cells], schema)


def scored(data, column):
    return pd.DataFrame([row[0].asDict() for row in data.select(column).collect()])


@pytest.mark.slow
def test_spark_udf_answers_as_predict_does(fitted, spark):
    result, frame = fitted[0], rows().assign(visits=pd.array([5, None] * 4, "Int64"))
    uri = tk.mlflow.log_model(result, class_column="name").model_uri
    udf, data = mlflow.pyfunc.spark_udf(spark, uri, env_manager="local"), on_spark(spark, frame)
    spark.conf.set("spark.sql.session.timeZone", "UTC")
    for column in (udf(*FEATURES), udf(F.struct(*FEATURES))):
        found = scored(data, column)
        assert list(found) == ["class", "worth", "name"]
        assert_same(found, tk.predict(result, frame, class_column="name"))


@pytest.mark.slow
def test_spark_udf_takes_no_value_that_spark_has_changed(fitted, spark):
    udf, frame = mlflow.pyfunc.spark_udf(spark, "models:/houses/1"), rows().assign(visits=5)
    spark.conf.set("spark.sql.session.timeZone", "Asia/Tokyo")
    counted = on_spark(spark, frame).withColumn("seen", F.unix_micros("seen"))
    assert_same(scored(counted, udf()), tk.predict(fitted[0], frame))
    with pytest.raises(Exception, match="shifted the timestamps of column 'seen'"):
        scored(on_spark(spark, frame), udf())
    with pytest.raises(Exception, match="'visits' reached the model as floats"):
        scored(on_spark(spark, rows()).withColumn("seen", F.unix_micros("seen")), udf())


@pytest.mark.slow
def test_spark_udf_gives_a_towers_vectors(fitted, spark):
    tower = mlflow.pyfunc.spark_udf(spark, tk.mlflow.log_model(fitted[0], signature="user").model_uri)
    found = on_spark(spark, rows()).select(tower(F.struct("user")).alias("prediction")).toPandas()
    assert_same(found, tk.predict(fitted[0], rows(), signature="user"))


@pytest.mark.slow
def test_spark_udf_takes_vectors_and_gives_lists_of_any_length(spark):
    def build():
        inputs = {"vector": keras.Input((3,)), "key": keras.Input(()), "items": keras.Input((None,))}
        row = keras.layers.Dense(1)(inputs["vector"]) + inputs["key"][:, None]
        model = keras.Model(inputs, inputs["items"] * row)
        model.compile("sgd", "mse")
        return model

    vectors = [Vectors.dense([1, 2, 3]), Vectors.sparse(3, {1: 4}), Vectors.dense([0, 0, 1])]
    cells = [(each, BIG + n, [0.5] * (n + 1), [1.0] * (n + 1)) for n, each in enumerate(vectors)]
    data = spark.createDataFrame(cells, ["vector", "key", "items", "y"])
    result = tk.fit(
        build,
        data,
        label="y",
        pad={"y": 0},
        transform=lambda c: c | {"key": tf.cast(c["key"] % 7, "float32")},
    )
    udf = mlflow.pyfunc.spark_udf(spark, tk.mlflow.log_model(result).model_uri)
    expected = [row.prediction for row in tk.predict(result, data).collect()]
    for column in (udf(), udf(F.struct("vector", "key", "items"))):
        found = [row[0].prediction for row in data.select(column).collect()]
        assert found == [pytest.approx(each) for each in expected]


def test_a_resumed_or_finished_run_gets_its_whole_history(client, tmp_path):
    tk.mlflow.autolog()
    with mlflow.start_run() as run:
        linear.fit(tmp_path, epochs=2, debug=True)
        with pytest.warns(UserWarning, match="other values for 'epochs'"):
            result = linear.fit(tmp_path, epochs=3, debug=True)
        assert mlflow.active_run().info.run_id == run.info.run_id
    linear.fit(tmp_path, epochs=3, debug=True)
    again = mlflow.last_active_run()
    assert again.info.run_id != run.info.run_id and not again.outputs.model_outputs  # export=False
    assert (
        curve(client, run, "loss") == curve(client, again, "loss") == list(enumerate(result.history["loss"]))
    )


def test_a_failed_fit_keeps_its_curves_and_shows_no_secret(client, tmp_path):
    def fail(epoch, logs):
        if epoch == 2:
            raise RuntimeError("enough")

    def build(rate, token, rows):
        return linear.build(rate)

    linear.fit(tmp_path, debug=True)
    tk.mlflow.autolog()
    with pytest.raises(Exception, match="enough"):
        linear.fit(
            tmp_path,
            resume=True,
            build=functools.partial(build, 0.05, token="hunter2", rows=[123456]),
            callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=fail)],
            epochs=4,
            debug=True,
        )
    run = mlflow.last_active_run()
    assert run.info.status == "FAILED" and [step for step, _ in curve(client, run, "loss")] == [1, 2]
    assert (run.data.params["build.rate"], run.data.params["callbacks"]) == ("0.05", "['LambdaCallback']")
    assert "hunter2" not in str(run.data.params) and "123456" not in str(run.data.params)


def test_repeated_epochs_count_once_and_a_metric_may_have_several_values(client):
    tk.mlflow.autolog()
    with observing({"build": build, "export": False, "model_dir": None}, is_chief=True) as (observer,):
        for step in (4, 8, 4, 8, 12):
            observer.on_epoch(step // 4 - 1, {"recall@5": step, "f1": [0.5, step]})
    run = mlflow.last_active_run()
    assert curve(client, run, "recall_5") == curve(client, run, "f1/1") == [(0, 4), (1, 8), (2, 12)]


def test_uris_lose_their_credentials():
    uris = {"model_dir": "s3://KEY:hunter2@bucket/a", "warm_start": Path("abfs://c@host/b?sig=hunter2")}
    found = parameters_of({"build": build, "spark": "sc://host/;token=hunter2", **uris})
    assert "hunter2" not in str(found) and found["model_dir"] == "s3://bucket/a"


def test_a_failure_of_mlflow_costs_no_training(client):
    tk.mlflow.autolog()
    run = mlflow.start_run()
    client.delete_run(run.info.run_id)
    with pytest.warns(UserWarning, match="MLflow did not record") as warned:
        assert linear.fit(epochs=3, export="last", debug=True).step == 12
    assert sum("an epoch" in str(each.message) for each in warned) == 1
    client.restore_run(run.info.run_id)
    mlflow.end_run()


def test_models_and_all_recording_can_be_turned_off():
    tk.mlflow.autolog(log_models=False)
    linear.fit(export="last", debug=True)
    run = mlflow.last_active_run()
    assert "loss" in run.data.metrics and not run.outputs.model_outputs
    tk.mlflow.autolog(disable=True)
    linear.fit(debug=True)
    assert mlflow.last_active_run().info.run_id == run.info.run_id


@pytest.mark.slow
def test_the_fits_of_a_stage_in_threads_get_a_run_each(client, spark):
    data = spark.createDataFrame(pd.DataFrame(linear.rows())).select(F.array("a", "b").alias("features"), "y")
    before = {run.info.run_id for run in mlflow.search_runs(output_format="list")}
    tk.mlflow.autolog()
    stages = [
        tk.ml.KerasEstimator(build=linear.build, buildArgs={"rate": rate}, labelCol="y")
        for rate in (0.1, 0.2)
    ]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda stage: stage.fit(data), stages))
    runs = [run for run in mlflow.search_runs(output_format="list") if run.info.run_id not in before]
    assert sorted(run.data.params["build.rate"] for run in runs) == ["0.1", "0.2"]
    for run in runs:
        assert (
            run.info.status == "FINISHED" and len(client.get_run(run.info.run_id).outputs.model_outputs) == 1
        )


def test_without_mlflow_the_error_names_the_extra(tmp_path):
    script = """
        import sys
        sys.modules["mlflow"] = None
        import tensorkiln as tk
        try:
            tk.mlflow
        except ImportError as error:
            assert isinstance(error, tk.TensorkilnError) and "extra `mlflow`" in str(error)
        else:
            raise AssertionError
    """
    drivers.finished(drivers.write(tmp_path / "job.py", script))
