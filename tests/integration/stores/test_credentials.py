"""A credential in a URI is neither shown nor stored. No client here reaches anything."""

import pickle

import pytest
import tensorflow.compat.v1 as tf
from hypothesis import given
from hypothesis import strategies as st
from sessions_v1 import line, receiver, rows
from test_spark import only_classic, spark  # noqa: F401

import tensorkiln as tk
from tensorkiln.cli import main
from tensorkiln.compat import dist_base, estimator, model_exporter
from tensorkiln.compat.pipeline import Namespace
from tensorkiln.credentials import without_credentials
from tensorkiln.errors import StorageError, WorkerError
from tensorkiln.ml.arguments import NotSaved
from tensorkiln.storage import Folder

SECRET = "hunter22"
OPTIONS = "?endpoint_override=127.0.0.1:1&scheme=http&region=here"
URI, BARE = f"s3://KEY:{SECRET}@bucket/runs{OPTIONS}", f"s3://bucket/runs{OPTIONS}"


@pytest.mark.parametrize(
    ("text", "cleaned"),
    [
        (URI, BARE),
        ("S3A://KEY:12/hunter22+x@b/a@b", "S3A://b/a@b"),
        ("s3://KEY:hun@ter22@b", "s3://b"),
        ("s3://hunter22@b/a", "s3://b/a"),
        ("PosixPath('s3:/KEY:hunter22@b/a')", "PosixPath('s3:/b/a')"),
        ("cut short: 's3://KEY:hunt", "cut short: 's3://"),
        ("abfs://c:hunter22@a.example/x", "abfs://c@a.example/x"),
        ("abfs://:hunter22@a.example/x", "abfs://a.example/x"),
        ("abfss://c@a.example/x?sv=1&sig=hunter22&enable_tls=true", "abfss://c@a.example/x?enable_tls=true"),
        ("gs://b/a?access_token=hunter22", "gs://b/a"),
        ("s3://b/a?endpoint_override=http://me:hunter22@h:1", "s3://b/a?endpoint_override=http://h:1"),
        ("sc://h:1/;use_ssl=true;token=hunter22;x-api=hunter22", "sc://h:1/;use_ssl=true"),
        ("jdbc:postgresql://me:hunter22@h/db?ssl=1&password=hunter22", "jdbc:postgresql://h/db?ssl=1"),
        ("['s3://K:hunter22@b/1', 's3://K:hunter22@b/2']", "['s3://b/1', 's3://b/2']"),
        ("s3://K:hunter22@b/1,s3://K:hunter22@b/2", "s3://b/1,s3://b/2"),
    ],
)
def test_what_is_removed(text, cleaned):
    assert without_credentials(text) == cleaned


@pytest.mark.parametrize(
    "text",
    [
        BARE,
        "hdfs://names:8020/user/a@b?user=me",
        "abfs://[::1]:10000/c/a@b",
        "s3://b/day=1/part-?.csv",
        "s3://b/12:30/a@b",
        "https://example.org/model?format=compressed",
        "Write s3://BUCKET/PATH, or file:///a. Mail me@example.org.",
    ],
)
def test_what_is_kept(text):
    assert without_credentials(text) == text


@given(st.sampled_from(["s3", "gs", "abfs"]), st.text("aZ1/+=@%:?&;._-", max_size=6))
def test_no_password_is_shown_however_it_is_spelt(scheme, start):
    try:
        shown = repr(Folder(f"{scheme}://KEY:x{start}{SECRET}@bucket/a"))
    except StorageError as error:
        shown = str(error)
    assert SECRET not in shown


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
