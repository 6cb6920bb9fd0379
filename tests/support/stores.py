"""A folder on each kind of store, a kill at any of its operations, and a disk that fills up."""

import os
import resource
import subprocess
from contextlib import ExitStack, contextmanager

import pytest
from pyarrow import fs

from tensorkiln.storage import Folder, disk, remote


class ObjectsOnDisk(fs.SubTreeFileSystem):
    """Stands in for an object store: it needs no parent folders, and cannot rename."""

    def open_output_stream(self, path, **options):
        self.create_dir(os.path.dirname(path))
        return super().open_output_stream(path, **options)

    def move(self, source, target):
        raise AssertionError("an object store cannot rename")


@pytest.fixture(params=["disk", "mock-hdfs", "mock-objects", pytest.param("s3", marks=pytest.mark.slow)])
def folder(request, tmp_path, monkeypatch):
    if request.param == "disk":
        return Folder(tmp_path / "a")
    if request.param == "s3":
        return Folder(request.getfixturevalue("s3_uri"))
    if request.param == "mock-hdfs":
        monkeypatch.setattr(remote, "connect", lambda _: (fs.LocalFileSystem(), ""))
        return Folder(f"hdfs://127.0.0.1{tmp_path}/a")
    objects = ObjectsOnDisk(str(tmp_path), fs.LocalFileSystem())
    monkeypatch.setattr(remote, "connect", lambda _: (objects, "bucket"))
    return Folder("s3://bucket/a")


class Killed(BaseException):
    pass


def kill_at(patch, moment):
    """From its `moment`-th change on, the store does nothing more: not even our clean-up runs."""
    changes = iter(range(moment))

    def mortal(operation):
        def call(*arguments):
            if next(changes, None) is None:
                raise Killed
            return operation(*arguments)

        return call

    for backend in (disk.Disk, remote.Remote):
        for name in ("put", "rename", "remove"):
            patch.setattr(backend, name, mortal(getattr(backend, name)))


@contextmanager
def one_megabyte(path):
    """A small file system where we may mount one, and otherwise a limit on the size of a file."""
    mount = ["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", path]
    with ExitStack() as undo:
        if os.geteuid() == 0 and subprocess.run(mount, capture_output=True, timeout=30).returncode == 0:
            undo.callback(subprocess.run, ["umount", path], check=True, timeout=30)
        else:
            limits = resource.getrlimit(resource.RLIMIT_FSIZE)
            undo.callback(resource.setrlimit, resource.RLIMIT_FSIZE, limits)
            resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
        yield
