"""Which tests get the marker `spark`, so that `make test-spark35` runs them on PySpark 3.5."""

from fnmatch import fnmatchcase
from importlib.metadata import version

import pytest

# Besides these, a test is marked if it names one of NAMES as a fixture or in its own code.
MARKED = [
    "test_*spark*.py::*",
    "test_ml*.py::*",
    "test_docs.py::*one_script?README.md?",
    "test_cli_programs.py::test_on_spark_*",
    "test_cli_programs.py::test_the_doctor_*",
]
NAMES = {"spark", "sc", "sessions", "SESSION"}
SKIPPED_ON_3 = {
    "its package has no Connect server": ["*::test_an_embedded_connect_server"],
    "the Connect server is Spark 4, and other tests make the same calls of the client": [
        "test_spark.py::test_shards_are_the_same_*connect*",
        "test_spark.py::test_fewer_rows_*connect*",
        "test_spark.py::test_repeated_rows_*connect*",
        "test_spark.py::test_nulls_*connect*",
        "test_spark.py::test_failures_leave_*connect*",
        "test_spark.py::test_unshuffled_rows_*connect*",
        "test_spark.py::test_executors_that_cannot_reach_the_client_re[cs]*",
    ],
    "it is long, and asks nothing of Spark that another test does not": [
        "test_spark.py::test_repeated_rows_*1000000*",
        "test_spark.py::test_a_long_job_*",
        "test_executors.py::test_a_script_with_its_own_layers_*",
        "test_executors.py::test_two_fits_at_once_*",
        "test_failures.py::*local*",
        "test_failures.py::*killed*",
        "test_files_on_spark.py::test_run_hands_over_*",
        "test_tfcluster.py::test_inference_serves_*",
        "test_tfcluster.py::test_a_nodes_failure_*kill*",
        "test_tfcluster.py::test_roles_*",
        "test_tfcluster.py::test_nothing_waits_*",
        "test_tfcluster.py::test_a_worker_that_returns_*",
        "test_tfcluster.py::test_tensorboard_*",
        "test_tfos_programs.py::test_keras_2_trains_*",
    ],
}


def matches(item, patterns):
    return any(fnmatchcase(f"{item.path.name}::{item.name}", pattern) for pattern in patterns)


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    skipped = SKIPPED_ON_3 if version("pyspark").startswith("3.") else {}
    for item in items:
        if matches(item, MARKED) or NAMES & {*item.fixturenames, *item.function.__code__.co_names}:
            item.add_marker(pytest.mark.spark)
        for reason, patterns in skipped.items():
            if matches(item, patterns):
                item.add_marker(pytest.mark.skip(f"not on PySpark 3.5: {reason}"))


def pytest_report_header():
    return f"pyspark: {version('pyspark')}"
