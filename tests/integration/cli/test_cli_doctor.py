import dataclasses
import re
import socket
import sys
import tomllib

import drivers
import pytest
from paths import ROOT

from tensorkiln.cli import main
from tensorkiln.driver.doctor import findings as judge
from tensorkiln.driver.doctor.probes import Devices, Installation, Visit, java_version
from tensorkiln.spark.jobs import summary_of

VERSIONS = {"tensorkiln": "0.1.0", "tensorflow": "2.22.0", "keras": "3.16.0", "numpy": "2.4.6"}
VERSIONS |= {"pyarrow": "27.0.0", "cloudpickle": "3.1.3", "pyspark": "4.3.0", "tf-keras": "2.22.0"}
DRIVER = Installation("driver", "/env/python", "3.11.7", VERSIONS)
WITHOUT_SPARK = """
    import sys
    from importlib import metadata

    def version(name, real=metadata.version):
        return real("no-such-package" if name == "pyspark" else name)

    metadata.version, sys.modules["pyspark"] = version, None
"""


def having(python="3.11.7", **changes):
    versions = {name: version for name, version in (VERSIONS | changes).items() if version}
    return dataclasses.replace(DRIVER, python=python, versions=versions)


def faults(findings):
    found = [each for each in findings if each.level != "ok"]
    assert all(each.remedy for each in found)
    return [f"{each.level} {each.topic}: {each.text}" for each in found]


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


@pytest.mark.parametrize(
    ("pyspark", "master", "expected"),
    [
        ("4.3.0", "yarn", ["problem Java: 11 (java)"]),
        ("4.3.0", "sc://server", ["note Java: 11 (java)"]),
        ("3.5.1", "yarn", []),
        ("3.4.0", "yarn", ["problem PySpark: pyspark 3.4.0"]),
    ],
)
def test_the_java_that_is_needed_depends_on_spark(pyspark, master, expected):
    assert faults(judge.judge_spark_tools(having(pyspark=pyspark), (11, "java"), master)) == expected


def test_java_21_is_too_new_for_spark_3():
    old, new = (judge.judge_spark_tools(having(pyspark=v), (21, "java"), "local") for v in ("3.5.1", "4.3.0"))
    assert (faults(old), faults(new)) == (["problem Java: 21 (java)"], [])
    failure = (
        "Job aborted due to stage failure\njava.lang.UnsupportedOperationException: "
        "sun.misc.Unsafe or java.nio.DirectByteBuffer.<init>(long, int) not available\n\tat org.apache.arrow"
    )
    assert "Point JAVA_HOME at Java 17" in summary_of(RuntimeError(failure))


def test_the_least_versions_are_the_projects():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    least = dict(each.split(">=") for each in project["dependencies"] if ">=" in each)
    assert judge._LEAST.items() <= least.items()
    assert faults(judge.judge_versions(DRIVER)) == []
    assert faults(judge.judge_versions(having(keras="3.9.2", numpy=None))) == [
        "problem Packages: keras 3.9.2, numpy is not installed"
    ]
    assert Installation.here().executable == sys.executable


@pytest.mark.parametrize(
    ("there", "expected"),
    [
        (having(pyspark=None), None),
        (having("3.11.9"), "note .* Python 3.11.9 .driver: 3.11.7"),
        (having("3.12.7"), "problem .* Python 3.12.7"),
        (having(tensorflow="2.23.0"), "problem .* tensorflow 2.23.0 .driver: 2.22.0"),
        (having(tensorkiln="0.1.1"), "problem .* tensorkiln 0.1.1"),
        (having(keras=None), "problem .* keras missing"),
    ],
)
def test_an_executor_is_compared_with_the_driver_once(there, expected):
    found = faults(judge.judge_executors(DRIVER, [Visit(there, None, "a:1", [])] * 2))
    assert len(found) == bool(expected) and all(re.match(expected, each) for each in found)


def test_a_gpu_that_tensorflow_cannot_use_is_noted():
    assert faults(judge.judge_devices(Devices(None, 0, 2), "a")) == [
        "note GPUs: a offers 2, but TensorFlow can use 0"
    ]
