import re
import socket

import drivers
import pytest

from tensorkiln.cli import main
from tensorkiln.driver.doctor.probes import java_version

WITHOUT_SPARK = """
    import sys
    from importlib import metadata

    def version(name, real=metadata.version):
        return real("no-such-package" if name == "pyspark" else name)

    metadata.version, sys.modules["pyspark"] = version, None
"""


@pytest.fixture
def quick_tensorflow(tmp_path, monkeypatch):
    """Stands in for the slow import, which the tests on Spark make for real."""
    drivers.write(tmp_path / "site" / "keras.py", "")
    fake = "import types; config = types.SimpleNamespace(list_physical_devices=lambda kind: [kind] * 3)"
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    return drivers.write(tmp_path / "site" / "tensorflow.py", fake)


def test_a_machine_without_spark_or_java_is_well_until_spark_is_asked_for(tmp_path, quick_tensorflow):
    calls = "from tensorkiln.cli import main; print(main(['doctor']), main(['doctor', '--spark', 'local']))"
    out, err = drivers.finished(drivers.write(tmp_path / "job.py", WITHOUT_SPARK, calls), JAVA_HOME=tmp_path)
    alone, with_spark = out.split("No problems found.")
    assert with_spark.endswith("2 problems found.\n0 1\n") and not err
    for level, text in (("note", alone), ("problem", with_spark)):
        assert re.search(rf"{level} +PySpark .*not installed\n.*tensorkiln\[spark\]", text)
        assert re.search(rf"{level} +Java +JAVA_HOME .* has no bin/java\n.*Java 17", text)
    assert re.search(r"ok +GPUs +3 on", alone)
    assert re.search(r"ok +Network +2 nodes reach each other, at 127.0.0.1\n", alone)


@pytest.mark.parametrize("scheme", ["spark", "sc"])
def test_a_crashing_tensorflow_and_a_dead_master_are_both_found(
    quick_tensorflow, capsys, monkeypatch, scheme
):
    for proxy in ("grpc_proxy", "https_proxy", "http_proxy"):
        monkeypatch.delenv(proxy, raising=False)
    quick_tensorflow.write_text("import os; os.kill(os.getpid(), 4)")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        url = f"{scheme}://127.0.0.1:{deaf.getsockname()[1]}"
        assert main(["doctor", "--spark", url + "/;token=hidden" * (scheme == "sc")]) == 1
    out = capsys.readouterr().out
    assert re.search(r"problem +TensorFlow .*killed by SIGILL", out)
    assert re.search(rf"problem +Spark +Nothing answers at {url} .*\n +Check the URL", out)
    assert "hidden" not in out


def test_a_bad_setting_is_a_finding(quick_tensorflow, capsys, monkeypatch):
    monkeypatch.setenv("TENSORKILN_PORTS", "many")
    assert main(["doctor"]) == 1
    assert re.search(r"problem .*TENSORKILN_PORTS is 'many'\n +Set it to a range", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("says", "major"), [('java version "1.8.0_392"', 8), ('openjdk version "21" 2023', 21), ("broken", None)]
)
def test_javas_version_is_read(tmp_path, monkeypatch, says, major):
    drivers.write(tmp_path / "bin" / "java", f"#!/bin/sh\necho '{says}' >&2").chmod(0o755)
    monkeypatch.setenv("JAVA_HOME", str(tmp_path))
    assert java_version()[0] == major
