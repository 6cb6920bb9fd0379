"""A model's files wait on disk, and move in chunks."""

import pickle

import numpy as np
import pytest

from tensorkiln.errors import StorageError
from tensorkiln.runs import Checkpoint, CheckpointCopy, RunFolder, checkpoint_files
from tensorkiln.storage import CHUNK_BYTES, Folder, TemporaryFolder
from tensorkiln.train.file_transfer import FileService, WriteChunk, chunks_of, download

LARGE = np.random.default_rng(0).bytes(2 * CHUNK_BYTES + 1)


def content(files):
    return Folder(files.path).read_all()


def copy_of(**arrays):
    return CheckpointCopy.open(TemporaryFolder(checkpoint_files(Checkpoint("a", 1, {}, arrays))))


def test_a_temporary_folder_goes_with_its_object_and_a_pickle_has_its_own():
    files = TemporaryFolder({"a/b": b"1", "empty": b""})
    path, other = files.path, pickle.loads(pickle.dumps(files))
    del files
    assert not path.exists()
    assert content(other) == {"a/b": b"1", "empty": b""}


def test_files_cross_in_bounded_chunks_both_ways(tmp_path):
    files = {"large": LARGE, "deep/parts": [b"ab"] * 1000, "empty": b"", "exact": LARGE[:CHUNK_BYTES]}
    service, chunks = FileService(), list(chunks_of(files))
    assert (len(chunks), max(len(chunk.data) for chunk in chunks)) == (6, CHUNK_BYTES)
    for chunk in chunks:
        service.serve(chunk)
    service.offers["weights"] = service.take_upload()
    assert content(download(service.serve, "weights", tmp_path)) == files | {"deep/parts": b"ab" * 1000}
    assert download(service.serve, "checkpoint", tmp_path) is None


def test_the_upload_of_a_lost_worker_is_dropped():
    service = FileService()
    service.serve(WriteChunk("a", b"half"))
    service.restarting("it was killed")
    service.serve(WriteChunk("a", b"whole"))
    assert content(service.take_upload()) == {"a": b"whole"}


def test_a_chunk_cannot_leave_its_folder():
    with pytest.raises(StorageError, match="not a name inside a folder"):
        FileService().serve(WriteChunk("../a", b""))


def test_a_copy_is_committed_and_read_back_as_its_arrays_were(tmp_path):
    arrays = {"flag": np.array(True), "large": np.frombuffer(LARGE, np.uint8), "none": np.zeros((0, 2))}
    arrays["odd offset"] = np.arange(6.0).reshape(2, 3).astype(">f4")
    run = RunFolder(tmp_path)
    run.save(copy_of(**arrays), keep=1)
    for found in (run.latest(), run.copy_latest()):
        assert list(found.arrays) == list(arrays)
        for name, array in arrays.items():
            np.testing.assert_array_equal(found.arrays[name], array, strict=True)


def test_arrays_are_compared_to_their_last_byte():
    large = np.frombuffer(LARGE, np.uint8)
    held = copy_of(other=np.zeros(3), w=large).arrays
    assert held.holds(copy_of(w=large).arrays)
    for unlike in ({"w": np.append(large[:-1], ~large[-1])}, {"w": large[:CHUNK_BYTES]}, {"v": large}):
        assert not held.holds(copy_of(**unlike).arrays)
