"""What the doctor makes of the versions and devices that it finds."""

import dataclasses
import re
import sys
import tomllib

import pytest
from paths import ROOT

from tensorkiln.driver.doctor import findings as judge
from tensorkiln.driver.doctor.probes import Devices, Installation, Visit
from tensorkiln.spark.jobs import summary_of

VERSIONS = {"tensorkiln": "0.1.0", "tensorflow": "2.22.0", "keras": "3.16.0", "numpy": "2.4.6"}
VERSIONS |= {"pyarrow": "27.0.0", "cloudpickle": "3.1.3", "pyspark": "4.3.0", "tf-keras": "2.22.0"}
DRIVER = Installation("driver", "/env/python", "3.11.7", VERSIONS)


def having(python="3.11.7", **changes):
    versions = {name: version for name, version in (VERSIONS | changes).items() if version}
    return dataclasses.replace(DRIVER, python=python, versions=versions)


def faults(findings):
    found = [each for each in findings if each.level != "ok"]
    assert all(each.remedy for each in found)
    return [f"{each.level} {each.topic}: {each.text}" for each in found]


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
