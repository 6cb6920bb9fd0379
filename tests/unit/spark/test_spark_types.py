"""Arrow's types as Spark's."""

import pyarrow as pa
import pytest

from tensorkiln.errors import DataError
from tensorkiln.spark.session import spark_type

pytestmark = pytest.mark.spark


def test_a_timestamp_stays_without_a_zone_only_on_request():
    kind = pa.struct({"local": pa.list_(pa.timestamp("us")), "zoned": pa.timestamp("us", "UTC")})
    assert spark_type(kind).simpleString() == "struct<local:array<timestamp>,zoned:timestamp>"
    assert spark_type(kind, True).simpleString() == "struct<local:array<timestamp_ntz>,zoned:timestamp>"


@pytest.mark.parametrize("leaf", [pa.time64("us"), pa.uint8()], ids=str)
def test_a_type_that_spark_lacks_is_named(leaf):
    with pytest.raises(DataError) as raised:
        spark_type(pa.struct({"cell": pa.list_(leaf)}))
    assert str(raised.value).startswith(f"Spark has no type for {leaf}.")
