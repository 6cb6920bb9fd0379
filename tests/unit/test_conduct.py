"""What the library may never do to the program that imports it, and what it may not rely on."""

import ast
import importlib.metadata
import re

from paths import ROOT

SOURCE = ROOT / "src" / "tensorkiln"
PRIVATE = re.compile(r"tensorflow\.python|tensorflow_io|(tf_)?keras\.src|(tensorflow|keras|pyspark)\b.*\._")
MEDDLING = re.compile(
    r"sys\.exit|exit|quit|logging\.(basicConfig|disable|config\..*)|.*\.(addHandler|setLevel)"
)


def nodes(kind):
    for file in sorted(SOURCE.rglob("*.py")):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, kind):
                yield file.relative_to(SOURCE).as_posix(), node


def test_only_public_modules_of_tensorflow_keras_and_spark_are_imported():
    imported = {
        (file, f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name)
        for file, node in nodes(ast.Import | ast.ImportFrom)
        for alias in node.names
    }
    assert ("compat/_graph/run.py", "tensorflow.compat.v1") in imported
    assert [each for each in imported if PRIVATE.match(each[1])] == []
    assert not [
        each for each in importlib.metadata.requires("tensorkiln") if each.startswith("tensorflow-io")
    ]
    assert list(SOURCE.rglob("*.jar")) == []


def test_only_the_command_exits_or_sets_up_logging():
    files = {file for file, call in nodes(ast.Call) if MEDDLING.fullmatch(ast.unparse(call.func))}
    assert {file for file in files if not file.startswith("cli/")} == {"__main__.py"}
