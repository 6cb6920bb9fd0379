"""A credential in a URI is neither shown nor stored. No client here reaches anything."""

import pickle

import pytest
import tensorflow.compat.v1 as tf
from both_sparks import only_classic, spark  # noqa: F401
from secret_uris import BARE, SECRET, URI
from sessions_v1 import line, receiver, rows

import tensorkiln as tk
from tensorkiln.cli import main
from tensorkiln.compat import dist_base, estimator, model_exporter
from tensorkiln.compat.pipeline import Namespace
from tensorkiln.errors import WorkerError
from tensorkiln.ml.arguments import NotSaved
from tensorkiln.storage import Folder


def test_no_error_or_repr_shows_one(capsys):
    calls = [
        lambda: tk.fit(lambda: None, {"x": [1]}, model_dir=[URI]),
        lambda: tk.fit(lambda: None, {"x": [1]}, model_dir=URI.encode()),
        lambda: tk.ml.KerasEstimator(fitArgs=URI),
        lambda: estimator.Estimator(lambda features: None, URI, estimator.RunConfig(f"{URI}&anonymous=1")),
        *(lambda text=text: Folder(text) for text in (f" {URI}", f"{URI}\0", f"s3://KEY:1/{SECRET}@b/a")),
    ]
    for call in calls:
        with pytest.raises(tk.TensorkilnError) as caught:
            call()
        assert SECRET not in repr(caught.value)
    with pytest.raises(SystemExit):
        main(["inspect", "here", URI])
    shown = [
        capsys.readouterr().err,
        tk.ml.KerasEstimator(modelDir=URI).explainParams(),
        pickle.loads(pickle.dumps(WorkerError(f"Traceback: OSError: {URI}"))),
        *(estimator.RunConfig(URI), estimator.WarmStartSettings(URI), Namespace({"model_dir": URI})),
        model_exporter.ModelExportSpec(URI, features=[]),
    ]
    for each in shown:
        assert BARE in repr(each)
        assert SECRET not in repr(each)


def holders(folder, text=SECRET):
    return [file.name for file in folder.rglob("*") if file.is_file() and text.encode() in file.read_bytes()]


@pytest.mark.slow
@only_classic
def test_a_saved_stage_holds_none(spark, tmp_path):  # noqa: F811
    arguments = {"buildArgs": {"units": 3, "words": [URI]}, "fitArgs": {"warm_start": URI}}
    stage = tk.ml.KerasEstimator(build="linear:build", modelDir=URI, **arguments)
    stage.save(str(tmp_path / "stage"))
    assert not holders(tmp_path)
    assert stage.getModelDir() == URI
    loaded = tk.ml.KerasEstimator.load(str(tmp_path / "stage"))
    assert (loaded.getModelDir(), loaded.getBuildArgs()) == (BARE, {"units": 3, "words": NotSaved()})
    with pytest.raises(tk.TensorkilnError, match=r"without 'words' .* credentials"):
        loaded.fit(spark.range(1))


def test_the_graphs_that_a_session_program_stores_hold_none(tmp_path, monkeypatch):
    def input_fn():
        lengths = tf.data.Dataset.from_tensors(URI).map(lambda uri: tf.strings.length([uri, URI]))
        return tf.data.Dataset.zip((rows()(), lengths.repeat())).map(lambda batch, _: batch)

    model = line(tmp_path / "estimator")
    model.train(input_fn, max_steps=1)
    model.export_saved_model(tmp_path / "estimator/export", receiver)

    def model_fn(sync, replicas):
        x, names = tf.placeholder(tf.float32), tf.constant([URI])
        seen.append(names)
        spec = model_exporter.ModelExportSpec(str(tmp_path / "export"), {"x": x}, {"y": x * tf.Variable(2.0)})
        return dist_base.ModelFnHandler(model_export_spec=spec)

    seen = []
    monkeypatch.setitem(vars(dist_base.cfg), "logdir", str(tmp_path / "log"))
    dist_base.DistTensorflowRunner(model_fn).run(lambda session, _: not seen.append(session.run(seen[0])[0]))
    assert seen[1] == URI.encode()
    assert not holders(tmp_path)
    kinds = {name.split(".")[0] for name in holders(tmp_path, "s3://bucket/runs")}
    assert kinds == {"graph", "model", "events", "saved_model"}
