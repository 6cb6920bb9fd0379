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
