"""The user's code reaches processes that cannot see the user's folder."""

import shutil
import subprocess
import sys

import drivers
import pytest

MODULES = {
    "plain.py": "from deep import VALUE\ndef value(): return VALUE",
    "deep.py": "VALUE = 1",
    "lazy.py": "VALUE = 2\ndef fail(): raise KeyError('in lazy')",
    "pack/__init__.py": "from . import first",
    "pack/first.py": "def value():\n    from .inner.second import VALUE\n    return VALUE",
    "pack/inner/__init__.py": "",
    "pack/inner/second.py": "from ..third import VALUE",
    "pack/third.py": "VALUE = 3",
    "pack/fourth.py": "VALUE = 4",
    "loose/below/fifth.py": "VALUE = 5",
    "unrelated.py": "raise AssertionError",
}
PACK = """
    import pickle, sys
    import pack, plain
    from tensorkiln.spark.code import PackagedFunction

    class Mine:
        def values(self):
            import lazy
            import loose.below.fifth
            from pack import fourth

            return plain.value(), lazy.VALUE, pack.first.value(), fourth.VALUE, loose.below.fifth.VALUE

    def work():
        import inspect, lazy, traceback

        print(Mine().values(), inspect.getsource(work))
        try:
            lazy.fail()
        except KeyError:
            print(traceback.format_exc())

    packaged = PackagedFunction.of(work, {})
    print(*sorted(packaged.modules))
    with open(sys.path[0] + "/../packaged", "wb") as file:
        pickle.dump(packaged, file)
"""


@pytest.fixture(scope="module")
def shipped(tmp_path_factory):
    """The names of the modules that were packed, and what the function printed once the folder had gone."""
    root = tmp_path_factory.mktemp("code")
    for name, source in MODULES.items():
        drivers.write(root / "project" / name, source)
    names, _ = drivers.finished(drivers.write(root / "project" / "job.py", PACK))
    shutil.rmtree(root / "project")
    unpack = "import pickle; pickle.load(open('packaged', 'rb')).open()()"
    return names.split(), subprocess.check_output([sys.executable, "-c", unpack], cwd=root, text=True)


def test_modules_and_packages_travel_however_they_are_imported(shipped):
    assert shipped[1].startswith("(1, 2, 3, 4, 5)")


def test_installed_and_unused_modules_stay_behind(shipped):
    assert {name.partition(".")[0] for name in shipped[0]} == {"plain", "deep", "lazy", "pack", "loose"}


def test_source_lines_travel_for_tracebacks_and_autograph(shipped):
    source, trace = shipped[1].split("Traceback")
    assert "def work():" in source
    assert "lazy.fail()" in trace and "raise KeyError('in lazy')" in trace
