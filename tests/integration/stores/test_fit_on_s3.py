"""A run whose model_dir is on a real S3 server."""

import linear
import numpy as np
import pytest
from s3_server import BUCKET, KEY, READER_KEY, SECRET, s3_uri  # noqa: F401

import tensorkiln as tk
from tensorkiln.cluster.launchers.local import LocalLauncher
from tensorkiln.errors import StorageError
from tensorkiln.runs import RunFolder

pytestmark = pytest.mark.slow


def test_fit_resume_predict_and_warm_start(s3_uri, capsys):  # noqa: F811
    data, arguments = linear.rows(), {"workers": 2, "checkpoint_steps": 2, "export": "last"}
    linear.fit(s3_uri, max_steps=5, **arguments)
    result = linear.fit(s3_uri.replace("s3://", "s3a://"), epochs=3, **arguments)
    expected = linear.weights(linear.fit(epochs=3, workers=2))

    assert np.array_equal(linear.weights(result), expected)
    run = RunFolder(s3_uri).describe()
    assert ([each["step"] for each in run["checkpoints"]], len(run["exports"])) == ([8, 10, 12], 2)
    assert linear.fit(s3_uri, epochs=3, **arguments).export_dir.partition("?")[0].endswith("export/2")
    error = np.mean((tk.predict(s3_uri, data)["prediction"] - data["y"]) ** 2)
    assert error == pytest.approx(linear.loss_of(expected, data), 1e-4)
    assert np.array_equal(
        linear.weights(linear.fit(None, lambda: linear.build(0.0), warm_start=s3_uri)), expected
    )
    assert SECRET not in capsys.readouterr().err + repr(result)


# SeaweedFS lets an administrator write to any well-formed name, so the wrong bucket has an impossible one.
@pytest.mark.parametrize(
    "mistake", [(f"@{BUCKET}/", "@No_Such_Bucket/"), (f"//{KEY}:", f"//{READER_KEY}:"), (SECRET, "mistyped")]
)
def test_a_wrong_uri_or_permission_fails_before_training(s3_uri, monkeypatch, mistake):  # noqa: F811
    monkeypatch.setattr(LocalLauncher, "launch", lambda *_: pytest.fail("workers were started"))
    with pytest.raises(StorageError, match="s3://"):
        linear.fit(s3_uri.replace(*mistake))
