"""The contract of `Folder`, on every kind of store."""

# ruff: noqa: F811

import pickle

import numpy as np
import pytest
from s3_server import s3_uri  # noqa: F401
from stores import Killed, folder, kill_at  # noqa: F401

from tensorkiln.errors import StorageError
from tensorkiln.storage import Folder, MissingError, disk, find_saved_model, remote


def test_an_absent_folder_is_empty(folder):
    assert (folder.exists(), folder.has("a"), folder.names(), folder.read_all()) == (False, False, [], {})
    folder.delete()
    folder.remove("a")
    with pytest.raises(MissingError):
        folder.read("a")


def test_write_replaces_and_append_adds(folder):
    folder.write("a/b.gz", b"old")
    folder.write("a/b.gz", [b"n", bytearray(b"e"), memoryview(b"w")])
    folder.append("log.gz", b"1")
    folder.append("log.gz", [b"2", b"3"])
    folder.write("empty", b"")
    assert folder.read_all() == {"a/b.gz": b"new", "log.gz": b"123", "empty": b""}
    assert folder.names() == ["a", "empty", "log.gz"]


def test_any_buffer_is_content(folder):
    array = np.arange(6, dtype=np.float32).reshape(2, 3)
    folder.write("a", [array.data, array.T.data, np.zeros((0, 3)).data])
    assert folder.read("a") == array.tobytes() + array.T.tobytes()


def test_a_child_reopens_from_its_str_and_its_pickle(folder):
    child = folder / "odd name?%41#é"
    child.write("a", b"1")
    assert Folder(str(child)).read("a") == pickle.loads(pickle.dumps(child)).read("a") == b"1"


def test_publish_then_delete(folder):
    files = {"done": b"1", "variables/data": b"2"}
    (folder / "p").publish(files, last="done")
    assert (folder / "p").read_all() == files
    (folder / "p").delete()
    assert folder.read_all() == {}


def test_publish_overwrites_nothing(folder):
    folder.write("taken/mine", b"1")
    folder.write("file", b"2")
    for name in ("taken", "file"):
        with pytest.raises(StorageError, match="exists and is not empty"):
            (folder / name).publish({"mine": b"3"}, last="mine")
    assert folder.read_all() == {"taken/mine": b"1", "file": b"2"}


def test_publish_accepts_an_empty_folder(folder):
    folder.check_writable()
    folder.publish({"a": b"1"}, last="a")
    assert folder.read_all() == {"a": b"1"}


def test_the_last_file_never_shows_without_the_rest(folder):
    files = {"done": b"1", "x": b"2", "y/z": b"3"}
    for moment in range(10):
        target = folder / str(moment)
        try:
            with pytest.MonkeyPatch.context() as patch:
                kill_at(patch, moment)
                target.publish(files, last="done")
            break
        except Killed:
            assert not (target.exists() if folder.renames else target.has("done"))
    assert moment >= len(files)
    assert target.read_all() == files


def test_a_failed_publish_leaves_no_file(folder, tmp_path, monkeypatch):
    for backend in (disk.Disk, remote.Remote):

        def put(self, path, pieces, real=backend.put):
            real(self, path, pieces)
            if path.endswith("done"):
                raise OSError("the link was cut")

        monkeypatch.setattr(backend, "put", put)
    with pytest.raises(StorageError, match="the link was cut"):
        folder.publish({"x": b"1", "done": b"2"}, last="done")
    assert folder.read_all() == {}
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


@pytest.mark.parametrize("name", ["/etc/a", "../a", "a/../../b", "", ".", "a//b", "a\0"])
def test_names_stay_inside_the_folder(tmp_path, name):
    folder = Folder(tmp_path / "a")
    with pytest.raises(StorageError, match="not a name inside"):
        folder.publish({name: b"", "done": b""}, last="done")
    with pytest.raises(StorageError, match="not a name inside"):
        folder.write(name, b"")
    assert not list(tmp_path.iterdir())


def test_the_last_file_must_be_among_the_files(tmp_path):
    with pytest.raises(StorageError, match="'done' is not among"):
        Folder(tmp_path).publish({"a": b""}, last="done")


def test_publish_follows_a_link_to_an_empty_folder(tmp_path):
    (tmp_path / "real").mkdir()
    (tmp_path / "link").symlink_to("real")
    Folder(tmp_path / "link").publish({"a": b"1"}, last="a")
    assert (tmp_path / "real/a").read_bytes() == b"1"


def test_find_saved_model_takes_a_model_its_versions_or_its_run(folder):
    with pytest.raises(StorageError, match="does not exist"):
        find_saved_model(str(folder))
    folder.write("export/11/variables/data", b"")
    with pytest.raises(StorageError, match="no finished SavedModel"):
        find_saved_model(str(folder))
    for version in ("9", "10", "best"):
        folder.write(f"export/{version}/saved_model.pb", b"")
    for path in (folder, folder / "export", folder / "export/10"):
        assert find_saved_model(str(path)) == folder / "export/10"
