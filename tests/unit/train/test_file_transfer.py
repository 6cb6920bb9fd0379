"""The driver's side of an upload."""

import pytest

from tensorkiln.storage import Folder, scratch
from tensorkiln.train.file_transfer import FileService, WriteChunk, WritePart


def test_parts_outlast_a_callbacks_file_that_comes_between(tmp_path, monkeypatch):
    monkeypatch.setattr(scratch, "_root", lambda *_: tmp_path)  # the real one starts a sweeper
    service = FileService()
    service.serve(WritePart("part-00000.bin", b"rows"))
    service.serve(WriteChunk("log.csv", b"epoch"))
    assert list(service.take_upload()) == ["log.csv"]
    service.serve(WriteChunk("manifest.json", b"{}"))
    assert service.take_upload(with_parts=True).sizes() == {"manifest.json": 2, "part-00000.bin": 4}


@pytest.mark.parametrize(
    ("uri", "has_credentials"),
    [
        ("s3://bucket/a?region=eu-west-1", False),
        ("abfs://runs@account.dfs.core.windows.net/a", False),
        ("s3://KEY:SECRET@bucket/a", True),
        ("abfs://runs@account.dfs.core.windows.net/my%20runs?sig=SECRET", True),
    ],
)
def test_a_folder_knows_whether_its_uri_may_go_to_the_workers(uri, has_credentials):
    assert Folder(uri).has_credentials == has_credentials
