"""The Spark ML stages on Spark. NumPy is the oracle for what they learn and for the columns that they add."""

import json
import shutil
from pathlib import Path

import drivers
import numpy as np
import pytest
import sessions
from ml_models import linear
from paths import FIXTURES
from pyspark.ml import Pipeline, PipelineModel
from pyspark.ml.evaluation import (
    BinaryClassificationEvaluator,
    MulticlassClassificationEvaluator,
    RegressionEvaluator,
)
from pyspark.ml.feature import VectorAssembler
from pyspark.ml.linalg import DenseVector, SparseVector
from pyspark.ml.tuning import CrossValidator, ParamGridBuilder
from pyspark.sql import functions as f

import tensorkiln as tk
from tensorkiln.errors import ArgumentError, DataError, ModelError, StorageError
from tensorkiln.ml import KerasEstimator, KerasModel, persistence
from tensorkiln.ml.columns import spark_columns
from tensorkiln.storage import Folder

pytestmark = pytest.mark.slow
FROZEN = FIXTURES / "stages-v1"
RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(60, 3)) * (np.arange(60) % 3 > 0)[:, None]  # rows of zeros become sparse vectors
Y = X @ [1.0, -2.0, 0.5] + 1
CLASSES, WEIGHTS, FOLDS = X.argmax(1), RANDOM.uniform(0.5, 2, 60), np.arange(60) % 2


@pytest.fixture(scope="module", params=["classic", "connect"])
def spark(request, tmp_path_factory):
    is_classic = request.param == "classic"
    if sessions.IS_SPARK_3 and not is_classic:
        pytest.skip("PySpark 3.5 has no pyspark.ml on Spark Connect")
    folder = tmp_path_factory.mktemp("spark")
    with sessions.classic("local[2]") if is_classic else sessions.connect("local[2]", folder) as session:
        yield session


only_classic = pytest.mark.parametrize("spark", ["classic"], indirect=True)


@pytest.fixture
def table(spark):
    rows = zip(range(60), *(each.tolist() for each in (*X.T, Y, CLASSES * 1.0, WEIGHTS, FOLDS)), strict=True)
    # In SQL and in one partition, so that a single Python worker has to import TensorFlow.
    values = ", ".join("({}, {}D, {}D, {}D, {}D, {}D, {}D, {})".format(*row) for row in rows)
    return spark.sql(f"SELECT * FROM VALUES {values} AS t(id, a, b, c, y, label, w, fold)").coalesce(1)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """A SavedModel of plain TensorFlow, whose outputs are parts of its input."""
    import tensorflow as tf

    @tf.function(input_signature=[tf.TensorSpec((None, 3), name="x")])
    def parts(x):
        return {"one": x[:, :1], "two": x[:, :2], "three": x, "text": tf.strings.as_string(x[:, 0])}

    @tf.function(input_signature=[tf.TensorSpec((None, 3), name="x")])
    def total(x):
        return {"sum": tf.reduce_sum(x, 1)}

    folder = tmp_path_factory.mktemp("plain")
    tf.saved_model.save(tf.Module(), str(folder), {"serving_default": parts, "total": total})
    return folder


def assembler():
    return VectorAssembler(inputCols=["a", "b", "c"], outputCol="features")


def column(frame, name):
    values = [row[name] for row in sorted(frame.collect())]
    return np.array([value.toArray() if hasattr(value, "toArray") else value for value in values])


def softmax(logits):
    powers = np.exp(logits - logits.max(1, keepdims=True))
    return powers / powers.sum(1, keepdims=True)


def descended(rows, slope_of, width, rate, steps):
    """The outputs for all of X, after gradient descent from zeros on `rows`."""
    inputs, kernel = np.c_[X, np.ones(60)], np.zeros((4, width))
    for _ in range(steps):
        kernel -= rate * inputs[rows].T @ slope_of(inputs @ kernel)[rows] / rows.sum()
    return inputs @ kernel


def line(rows, rate, steps):
    return descended(rows, lambda outputs: 2 * (outputs - Y[:, None]), 1, rate, steps)[:, 0]


@only_classic
@pytest.mark.timeout(600)
def test_cross_validation_trains_every_fold_afresh_and_loads_in_another_process(table, tmp_path):
    network = KerasEstimator(build=linear, labelCol="y", batchSize=2, modelDir=tmp_path / "runs")
    grid = ParamGridBuilder().baseOn({network.batchSize: 64}).build() * 2
    grid = [
        grid[0] | {network.epochs: n, network.buildArg("rate"): rate} for n, rate in ((2, 0.05), (4, 0.3))
    ]
    search = CrossValidator(
        estimator=Pipeline(stages=[assembler(), network]),
        estimatorParamMaps=grid,
        evaluator=RegressionEvaluator(labelCol="y"),
        numFolds=2,
        foldCol="fold",
        parallelism=2,
    ).fit(table)

    def error(fold, rate, steps):
        return np.sqrt(np.mean((line(fold != FOLDS, rate, steps) - Y)[fold == FOLDS] ** 2))

    expected = [np.mean([error(fold, *point) for fold in (0, 1)]) for point in ((0.05, 2), (0.3, 4))]
    assert search.avgMetrics == pytest.approx(expected, rel=1e-4)
    runs, best = list((tmp_path / "runs").iterdir()), search.bestModel.stages[1]
    assert (len(runs), Path(best.runDir) in runs, best.uid) == (5, True, network.uid)

    search.save(str(tmp_path / "saved"))
    shutil.rmtree(tmp_path / "runs")
    (tmp_path / "saved").rename(tmp_path / "moved")
    script = """
    import json
    from pyspark.ml.tuning import CrossValidatorModel

    spark = builder.master("local[1]").getOrCreate()
    search = CrossValidatorModel.load("moved")
    network = search.getEstimator().copy(search.getEstimatorParamMaps()[1]).getStages()[1]
    scored = search.transform(spark.sql("SELECT 0D a, 0D b, 0D c"))
    history = search.bestModel.stages[1].history
    print(json.dumps([scored.dtypes[-1], scored.first()[-1], history, network.getBuild(), network.getBuildArgs()]))
    """
    out, _ = drivers.finished(drivers.write(tmp_path / "load.py", drivers.SESSION, script))
    intercept = pytest.approx(line(FOLDS >= 0, 0.3, 4)[0], rel=1e-4)
    assert json.loads(out) == [
        ["prediction", "double"],
        intercept,
        best.history,
        "ml_models:linear",
        {"rate": 0.3},
    ]


def test_a_classifier_trains_in_a_pipeline_and_scores_a_stream(spark, table, tmp_path):
    network = KerasEstimator(build="ml_models:linear", epochs=3, batchSize=64, workers=2, weightCol="w")
    network.setBuildArgs({"width": 3, "loss": ("SparseCategoricalCrossentropy",), "rate": 1.0})
    network.setValidationIndicatorCol("held").setProbabilityCol("odds")
    table = table.selectExpr("*", "CASE WHEN id < 10 THEN true WHEN id < 30 THEN false END held")
    fitted = Pipeline(stages=[assembler(), network]).fit(table)
    fitted.save(str(tmp_path / "pipeline"))
    loaded = PipelineModel.load(str(tmp_path / "pipeline"))
    scored = loaded.transform(table).cache()

    def slope(logits):
        return (softmax(logits) - np.eye(3)[CLASSES]) * WEIGHTS[:, None]

    logits = descended(np.arange(60) >= 10, slope, 3, 1.0, 3)
    assert scored.columns == [*table.columns, "features", "rawPrediction", "odds", "prediction"]
    assert {type(row.features) for row in scored.collect()} == {DenseVector, SparseVector}
    np.testing.assert_allclose(column(scored, "rawPrediction"), logits, atol=1e-5)
    losses = -np.log(softmax(logits)[np.arange(60), CLASSES])
    assert loaded.stages[1].history["val_loss"][-1] == pytest.approx((losses * WEIGHTS)[:10].mean(), rel=1e-4)
    for metric, expected in (("accuracy", np.mean(logits.argmax(1) == CLASSES)), ("logLoss", losses.mean())):
        evaluator = MulticlassClassificationEvaluator(metricName=metric, probabilityCol="odds")
        assert evaluator.evaluate(scored) == pytest.approx(expected, rel=1e-4)

    table.write.parquet(str(tmp_path / "rows"))
    stream = loaded.transform(spark.readStream.schema(table.schema).parquet(str(tmp_path / "rows")))
    writer = stream.writeStream.option("checkpointLocation", str(tmp_path / "progress"))
    assert writer.trigger(availableNow=True).start(str(tmp_path / "out")).awaitTermination(200)
    assert sorted(spark.read.parquet(str(tmp_path / "out")).collect()) == sorted(scored.collect())


@only_classic
@pytest.mark.parametrize(("output", "logits"), [("one", np.c_[X[:, 0] * 0, X[:, 0]]), ("two", X[:, :2])])
def test_two_logits_are_ranked_by_their_difference(table, plain, output, logits):
    model = KerasModel(model=plain, outputs=output, outputType="logits", features=["a", "b", "c"])
    margin = logits[:, 1] - logits[:, 0]
    scored = model.transform(table).cache()
    np.testing.assert_allclose(column(scored, "probability"), softmax(logits), atol=1e-6)
    np.testing.assert_allclose(column(scored, "rawPrediction"), np.c_[-margin, margin], atol=1e-6)
    assert column(scored, "prediction").tolist() == (margin > 0).tolist()
    assert BinaryClassificationEvaluator(labelCol="prediction").evaluate(scored) == pytest.approx(1)


@only_classic
def test_extreme_and_unfit_outputs(spark):
    def scored(output_type, *values):
        output = f.array(*map(f.lit, values)) if len(values) > 1 else f.lit(values[0])
        made = spark_columns(output, output_type, len(values))
        ((probability, prediction),) = (
            spark.range(1).select(made["probabilityCol"], made["predictionCol"]).collect()
        )
        return [*probability, prediction]

    assert scored("logits", -1e30, 1e30, 0.0) == [0, 1, 0, 1]
    assert scored("probabilities", 0.75) == [0.25, 0.75, 1]
    assert scored("probabilities", 0.25, 0.25, 0.5) == [0.25, 0.25, 0.5, 2]
    for output_type in ("logits", "probabilities"):
        assert np.isnan(scored(output_type, 0.5, np.nan)[-1])
    for values in ([1.5], [0.25, 0.25, 0.25]):
        with pytest.raises(Exception, match=rf"should be probabilities, but it makes \[.*{values[0]}"):
            scored("probabilities", *values)


@only_classic
def test_any_export_is_a_stage(table, plain):
    rows = assembler().transform(table)
    total = KerasModel(model=plain, signature="total", predictionCol="a.sum").transform(rows)
    np.testing.assert_allclose(column(total, "a.sum"), X.sum(1), atol=1e-6)
    assert KerasModel(model=plain).transform(rows).columns == [*rows.columns, "one", "text", "three", "two"]
    named = KerasModel(model=plain, outputs={"two": "pair"}).transform(rows)
    np.testing.assert_allclose(column(named, "pair"), X[:, :2], atol=1e-6)

    # A second model beside the first one's columns, of which it makes only one itself.
    model = KerasModel(model=plain, outputs="one", outputType="logits", predictionCol="", rawPredictionCol="")
    both = model.transform(total.withColumnRenamed("a.sum", "prediction"))
    assert both.columns == [*rows.columns, "prediction", "probability"]
    assert both.schema["probability"].metadata == {"ml_attr": {"num_attrs": 2}}


@only_classic
@pytest.mark.parametrize(
    ("params", "kind", "message"),
    [
        ({"outputType": "logits"}, ModelError, "Output 'text' is of type string"),
        ({"outputType": "logits", "outputs": ["one", "two"]}, ModelError, "choose one with"),
        ({"outputType": "auto", "outputs": "one"}, ModelError, "no description of its loss"),
        ({"outputType": "regression", "outputs": "two"}, ModelError, "gives 2 a row"),
        ({"outputType": "logits", "outputs": {"one": "z"}}, ArgumentError, "only the name of an output"),
        (
            {"outputType": "regression", "outputs": "one", "probabilityCol": "p"},
            ArgumentError,
            "a regression",
        ),
        ({"predictionCol": "p"}, ArgumentError, "outputs are several"),
        ({"outputs": "one", "predictionCol": ""}, ArgumentError, "add no column"),
        ({"outputs": "one", "predictionCol": "LABEL"}, DataError, "already a column"),
        ({"features": "a", "featuresCol": "b"}, ArgumentError, "both set"),
        ({"featuresCol": "feature"}, DataError, "Did you mean 'features'"),
    ],
)
def test_transform_refuses_what_it_cannot_honour(table, plain, params, kind, message):
    with pytest.raises(kind, match=message):
        KerasModel(model=plain, **params).transform(assembler().transform(table))


@only_classic
@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"build": None}, "needs `build`"),
        ({"build": "ml_models:absent"}, "cannot be imported"),
        ({"buildArgs": {"units": 2}}, "unexpected keyword argument 'units'"),
        ({"epochs": 2, "fitArgs": {"epochs": 3}}, "`epochs` is set, and `fitArgs` holds 'epochs'"),
        ({"validationIndicatorCol": "fold"}, "Cast it to boolean"),
        ({"labelCol": "lable"}, "Did you mean 'label'"),
        ({"workers": 3}, "needs 3 task slots"),
        ({"buildArgs": {"loss": "hinge"}}, "Cannot tell what the model's output means"),
    ],
)
def test_fit_refuses_before_it_trains(table, params, message):
    with pytest.raises(tk.TensorkilnError, match=message):
        KerasEstimator(**{"build": linear, **params}).fit(assembler().transform(table))


def test_a_loaded_estimator_names_what_it_lacks(table, tmp_path):
    options = {"class_weight": {0: 2.0}, "transform": lambda columns: columns}
    estimator = KerasEstimator(build=lambda: linear(), fitArgs=options, epochs=4, weightCol="w")
    estimator.save(tmp_path / "saved")
    loaded = KerasEstimator.load(tmp_path / "saved")
    assert (loaded.uid, loaded.getEpochs(), loaded.getWeightCol()) == (estimator.uid, 4, "w")
    assert (loaded.getFitArgs()["class_weight"], loaded.isSet("batchSize")) == ({0: 2.0}, False)
    with pytest.raises(ArgumentError, match=r"saved without `build`.* Call setBuild"):
        loaded.fit(table)
    with pytest.raises(ArgumentError, match="saved without 'transform' of `fitArgs`"):
        loaded.setBuild(linear).fit(table)
    with pytest.raises(StorageError, match=r"holds a tensorkiln\.ml\.KerasEstimator"):
        KerasModel.load(tmp_path / "saved")


def test_a_model_is_saved_in_pieces_and_overwrites_only_when_told(spark, plain, tmp_path, monkeypatch):
    size = sum(path.stat().st_size for path in plain.rglob("*") if path.is_file())
    monkeypatch.setattr(persistence, "_PIECE_BYTES", size // 40)
    saved, model = tmp_path / "saved", KerasModel(model=plain, outputs={"two": "pair"})
    KerasEstimator().save(saved.as_uri())
    with pytest.raises(Exception, match="already exists"):
        model.save(saved.as_uri())
    assert not (saved / "data").exists()
    model.write().overwrite().save(saved.as_uri())
    loaded = KerasModel.load(saved.as_uri())
    assert loaded.extractParamMap() == model.extractParamMap()
    assert Folder(loaded.export(tmp_path / "loaded")).read_all() == Folder(plain).read_all()

    first, _ = (saved / "data").glob("*.parquet")
    for remove in (first.unlink, lambda: shutil.rmtree(saved / "data")):
        remove()
        with pytest.raises(StorageError, match="incomplete or damaged"):
            KerasModel.load(saved)


@only_classic
def test_the_frozen_stages_load(spark, tmp_path):
    estimator, model = KerasEstimator.load(FROZEN / "estimator"), KerasModel.load(FROZEN / "model")
    assert (estimator.getBuild(), estimator.getFitArgs()) == (
        "ml_models:linear",
        {"class_weight": {0: 1, 1: 2}},
    )
    assert estimator.getBuildArgs() == {"loss": ("BinaryCrossentropy",), "rate": 1.0}
    # One step from zeros on the row (1, 2, 3) of class 1, with weight 2, gives that kernel and a bias of 1.
    row = model.transform(spark.sql("SELECT array(1D, 0D, -1D) features")).first()
    assert (list(row.rawPrediction), row.verdict) == (pytest.approx([1, -1]), 0)
    assert model.history["loss"] == pytest.approx([2 * np.log(2)])

    (metadata,) = (Path(shutil.copytree(FROZEN / "model", tmp_path / "newer")) / "metadata").glob("part-*")
    metadata.write_text(metadata.read_text().replace('"version":1', '"version":2'))
    with pytest.raises(StorageError, match=r"format version 2.*Upgrade"):
        KerasModel.load(tmp_path / "newer")
