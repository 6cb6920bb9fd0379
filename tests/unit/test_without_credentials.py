"""What is taken out of a URI before it is shown."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from secret_uris import BARE, SECRET, URI

from tensorkiln.credentials import without_credentials
from tensorkiln.errors import StorageError
from tensorkiln.storage import Folder


@pytest.mark.parametrize(
    ("text", "cleaned"),
    [
        (URI, BARE),
        ("S3A://KEY:12/hunter22+x@b/a@b", "S3A://b/a@b"),
        ("s3://KEY:hun@ter22@b", "s3://b"),
        ("s3://hunter22@b/a", "s3://b/a"),
        ("PosixPath('s3:/KEY:hunter22@b/a')", "PosixPath('s3:/b/a')"),
        ("cut short: 's3://KEY:hunt", "cut short: 's3://"),
        ("abfs://c:hunter22@a.example/x", "abfs://c@a.example/x"),
        ("abfs://:hunter22@a.example/x", "abfs://a.example/x"),
        ("abfss://c@a.example/x?sv=1&sig=hunter22&enable_tls=true", "abfss://c@a.example/x?enable_tls=true"),
        ("gs://b/a?access_token=hunter22", "gs://b/a"),
        ("s3://b/a?endpoint_override=http://me:hunter22@h:1", "s3://b/a?endpoint_override=http://h:1"),
        ("sc://h:1/;use_ssl=true;token=hunter22;x-api=hunter22", "sc://h:1/;use_ssl=true"),
        ("jdbc:postgresql://me:hunter22@h/db?ssl=1&password=hunter22", "jdbc:postgresql://h/db?ssl=1"),
        ("['s3://K:hunter22@b/1', 's3://K:hunter22@b/2']", "['s3://b/1', 's3://b/2']"),
        ("s3://K:hunter22@b/1,s3://K:hunter22@b/2", "s3://b/1,s3://b/2"),
    ],
)
def test_what_is_removed(text, cleaned):
    assert without_credentials(text) == cleaned


@pytest.mark.parametrize(
    "text",
    [
        BARE,
        "hdfs://names:8020/user/a@b?user=me",
        "abfs://[::1]:10000/c/a@b",
        "s3://b/day=1/part-?.csv",
        "s3://b/12:30/a@b",
        "https://example.org/model?format=compressed",
        "Write s3://BUCKET/PATH, or file:///a. Mail me@example.org.",
    ],
)
def test_what_is_kept(text):
    assert without_credentials(text) == text


@given(st.sampled_from(["s3", "gs", "abfs"]), st.text("aZ1/+=@%:?&;._-", max_size=6))
def test_no_password_is_shown_however_it_is_spelt(scheme, start):
    try:
        shown = repr(Folder(f"{scheme}://KEY:x{start}{SECRET}@bucket/a"))
    except StorageError as error:
        shown = str(error)
    assert SECRET not in shown
