"""Environments into which pip has installed tensorkiln as it does for a user.

TensorFlow and PySpark are large, so they are installed once, into `.venv-shipping`, and shared.
"""

import json
import os
import shutil
import subprocess
import sys
import tomllib
import venv
from dataclasses import dataclass
from pathlib import Path

import drivers
from paths import ROOT

KEPT = ROOT / ".venv-shipping"
CONSTRAINTS = ROOT / "constraints.txt"
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
_LEAKS = dict.fromkeys(["PYTHONPATH", "VIRTUAL_ENV", "PYSPARK_PYTHON", "PYSPARK_DRIVER_PYTHON", "SPARK_HOME"])
_WITNESS = """
    import json, os, sys

    class Witness:
        @staticmethod
        def find_spec(name, path, target=None):
            if name.startswith("tensorkiln."):
                with open(os.path.join(sys.prefix, "imports.jsonl"), "a") as log:
                    log.write(json.dumps([os.getpid(), sys.orig_argv, name, path[0]]) + "\\n")

    sys.meta_path.insert(0, Witness)
"""


@dataclass(frozen=True)
class Environment:
    folder: Path

    @property
    def packages(self):
        return next(self.folder.glob("lib/python*/site-packages"))

    def create(self, *below):
        """It also sees the packages of those `below`."""
        venv.create(self.folder, clear=True, symlinks=True, with_pip=not below)
        (self.packages / "below.pth").write_text("".join(f"{each.packages}\n" for each in below))
        return self

    def pip(self, *words):
        _call(self.folder / "bin" / "python", "-m", "pip", *words, env=drivers.environment(**_LEAKS))

    def install(self, requirement):
        """From then on, every process of this environment notes where it imports tensorkiln's modules from."""
        self.pip("install", "--constraint", CONSTRAINTS, requirement)
        drivers.write(self.packages / "witness.py", _WITNESS)
        (self.packages / "witness.pth").write_text("import witness\n")
        return self

    def imports(self):
        """Each as its process's id and command line, the module's name, and its folder."""
        return [json.loads(line) for line in (self.folder / "imports.jsonl").read_text().splitlines()]

    def run(self, program, *words, cwd, java, code=0):
        """Without `java`, nothing but this environment is on PATH."""
        path = os.pathsep.join([str(self.folder / "bin"), *(os.get_exec_path() if java else [])])
        env = drivers.environment(**_LEAKS, PATH=path, **({} if java else {"JAVA_HOME": None}))
        command = [self.folder / "bin" / program, *words]
        done = subprocess.run(
            command, cwd=cwd, env=env, capture_output=True, text=True, timeout=drivers.SECONDS
        )
        assert done.returncode == code, done.stdout + done.stderr
        return done


def dependencies(*extras):
    """Environments that together hold what pyproject.toml declares for these extras, and nothing else."""
    lists = {"bare": PROJECT["dependencies"]} | {
        name: PROJECT["optional-dependencies"][name] for name in extras
    }
    layers, requirements = [], []
    for name, more in lists.items():
        layer, requirements = Environment(KEPT / name), requirements + more
        stamp, made_from = (
            layer.folder / "made-from",
            repr([sys.version, requirements, CONSTRAINTS.read_text()]),
        )
        if not stamp.exists() or stamp.read_text() != made_from:
            layer.create(*layers).pip("install", "--constraint", CONSTRAINTS, *requirements)
            stamp.write_text(made_from)
        layers.append(layer)
    return layers


def repository(folder):
    """The checkout as it would be committed now. Building in the checkout itself would leave files there."""
    listed = _call("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in filter(lambda name: (ROOT / name).is_file(), listed.split("\0")):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    author = ["-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
    for words in (["init"], ["add", "--all"], [*author, "commit", "--message", "Snapshot"]):
        _call("git", *words, cwd=folder)
    return folder


def _call(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=900, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
