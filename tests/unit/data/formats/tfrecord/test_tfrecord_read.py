"""What others wrote: inference, given schemas, damage, and the division of files."""

import gzip
import pickle
import random
import re
import zlib
from decimal import Decimal

import pyarrow as pa
import pytest
from records import example, feature, feature_lists, field, framed, header

import tensorkiln as tk
from tensorkiln.data.formats.tfrecord import is_tfrecord, ranges, tfrecord_set
from tensorkiln.errors import ArgumentError, DataError
from tensorkiln.storage import find_files

PACKINGS = {"plain": bytes, "gzip": gzip.compress, "zlib": zlib.compress}
packings = pytest.mark.parametrize("pack", PACKINGS.values(), ids=PACKINGS)


def saved(folder, *contents):
    for number, content in enumerate(contents):
        (folder / f"part-r-{number:05}").write_bytes(content)
    return folder


def numbered(count):
    return [example(n=[n], pad=[b"x" * (n % 50)]) for n in range(count)]


def test_the_schema_is_inferred_from_all_files(tmp_path):
    first = example(one=[1], grows=[1.5], raw=[b"text"], text=["é".encode()], never=None, gaps=None, few=[1])
    last = example(grows=[1.0, 2.0], raw=[b"\xff"], gaps=[3], few=feature([], bytes))
    saved(
        tmp_path,
        framed(first),
        b"",
        gzip.compress(b""),
        zlib.compress(framed(last + feature_lists(steps=[[1]]))),
    )
    for name in ("_SUCCESS", ".part-r-00000.crc"):
        (tmp_path / name).write_bytes(b"junk")
    expected = {
        "few": [[1], []],
        "gaps": [None, 3],
        "grows": pa.array([[1.5], [1, 2]], pa.list_(pa.float32())),
        "never": [None, None],
        "one": [1, None],
        "raw": [b"text", b"\xff"],
        "steps": [None, [[1]]],
        "text": ["é", None],
    }
    assert tk.read_tfrecords(tmp_path).equals(pa.table(expected))


def test_a_whole_schema_picks_columns_and_a_dict_corrects_some(tmp_path):
    saved(
        tmp_path, framed(example(a=[b"x"], b=[b"y", b"z"], c=[1], d=[5]), example(c=feature([], int), d=[6]))
    )
    whole = pa.schema({"d": pa.list_(pa.int8(), 1), "absent": pa.float32()})
    assert tk.read_tfrecords(tmp_path, schema=whole).equals(
        pa.table([[[5], [6]], [None, None]], schema=whole)
    )
    some = {"a": "binary", "b": pa.binary(), "c": "bool", "d": pa.list_(pa.int64())}
    expected = {"a": [b"x", None], "b": [[b"y", b"z"], None], "c": [True, None], "d": [[5], [6]]}
    assert tk.read_tfrecords(tmp_path, schema=some).equals(pa.table(expected))


@pytest.mark.parametrize(
    ("good", "bad", "kind", "found"),
    [
        ([1], [1, 2], pa.int64(), "2 values"),
        ([1], [300], pa.int8(), "the value 300"),
        ([1], [2], pa.bool_(), "the value 2"),
        ([b"a"], [b"\xff"], pa.string(), "the value b'\\xff'"),
        (None, [1.0], pa.int64(), "float_list"),
        ([1], [1.0], pa.int64(), "float_list"),
        ([1, 2], [1], pa.list_(pa.int64(), 2), "a list of 1"),
    ],
)
def test_a_record_that_does_not_fit_is_named(good, bad, kind, found, tmp_path):
    before = framed(*[example(x=good)] * 3)
    saved(tmp_path, before + framed(example(x=bad), example(x=good)))
    with pytest.raises(
        DataError, match=rf"offset {len(before)} of .*part-r-00000 has {re.escape(found)} for 'x'"
    ):
        tk.read_tfrecords(tmp_path, schema=pa.schema({"x": kind}))


@pytest.mark.parametrize(
    ("contents", "schema", "message"),
    [
        (
            [framed(example(x=[1])), framed(example(x=[1.0]))],
            None,
            "int64_list in .*00000, and float_list in .*00001",
        ),
        ([framed(example(x=[1]) + feature_lists(x=[[1]]))], None, "plain feature in .* feature list"),
        ([framed(feature_lists(x=[[1]]))], pa.schema({"x": pa.int64()}), "has a feature list"),
        ([framed(example(label=[1]))], {"lable": "int32"}, "Did you mean 'label'"),
        ([framed(b"just some text")], None, "offset 0 of .* neither an Example"),
        ([b"a,b\n1,2\n" * 5], None, "not a plain, GZIP or ZLIB TFRecord"),
        ([b"", gzip.compress(b"")], None, "the files are empty"),
        ([header(2**40)], None, "offset 0 .* the limit is 256 MiB"),
        ([gzip.compress(framed(b"") + header(2**28 + 1))], None, "offset 16 .* the limit is 256 MiB"),
    ],
)
def test_what_cannot_be_a_table_is_refused(contents, schema, message, tmp_path):
    with pytest.raises(DataError, match=message):
        tk.read_tfrecords(saved(tmp_path, *contents), schema=schema)


FOREIGN = {
    "statistics": field(1, b"\x10\x03" + field(3, b"\x10\x01")),
    "an event": b"\x09" + bytes(8) + field(3, b"brain.Event:2"),
    "a tensor": b"\x08\x01" + field(2, field(2, b"\x08\x02")) + field(4, bytes(8)),
    "a list of examples": field(1, example(n=[1])) + field(2, example(q=[2])),
    "named counts": field(1, field(1, field(1, b"name") + field(2, b"\x08\x05"))),
    "named texts": field(1, field(1, field(1, b"name") + field(2, field(1, b"text")))),
}


@pytest.mark.parametrize("foreign", FOREIGN.values(), ids=FOREIGN)
@pytest.mark.parametrize("schema", [None, pa.schema({"n": pa.int64()})], ids=["inferred", "given"])
@pytest.mark.parametrize("copies", [1, 100])
def test_another_message_never_becomes_a_row(foreign, schema, copies, tmp_path):
    before = framed(*[example(n=[1]), example(other=[1]), example(n=None), example(), b""] * copies)
    assert tk.read_tfrecords(saved(tmp_path, before), schema=schema)["n"].null_count == 4 * copies
    with pytest.raises(DataError, match=f"offset {len(before)} of .* neither an Example"):
        tk.read_tfrecords(saved(tmp_path, before + framed(foreign) * copies), schema=schema)


def test_partition_folders_are_columns(tmp_path):
    for name in ("shop=007/city=New%20York", "shop=8/city=__HIVE_DEFAULT_PARTITION__"):
        (tmp_path / name).mkdir(parents=True)
        saved(tmp_path / name, framed(example(n=[1])))
    tk.write_tfrecords({"n": [2, 3], "shop": [None, 5]}, tmp_path / "shop=9")
    assert tk.read_tfrecords(tmp_path).to_pydict() == {
        "n": [1, 1, 2, 3],
        "shop": [7, 8, None, 5],
        "city": ["New York", None, None, None],
    }
    for schema in ({"shop": "string"}, pa.schema({"shop": pa.string()})):
        assert tk.read_tfrecords(tmp_path / "shop=[08]*", schema=schema)["shop"].to_pylist() == ["007", "8"]
    with pytest.raises(DataError, match="gives 'New York' for 'city'"):
        tk.read_tfrecords(tmp_path, schema={"city": "int64"})


def test_decimals_and_feature_lists_are_read_as_sparks_connector_reads_them(tmp_path):
    first = example(price=[19.99], fine=[19.99, 2.0**30, 1e-45]) + feature_lists(seen=[[1], None, [3]])
    saved(tmp_path, framed(first, example(price=[1 / 3], seen=[4, 5]), example() + feature_lists(seen=[])))
    types = {
        "price": pa.decimal128(9, 2),
        "fine": pa.list_(pa.decimal128(38, 18)),
        "seen": pa.list_(pa.int64()),
    }
    assert tk.read_tfrecords(tmp_path, schema=pa.schema(types)).to_pydict() == {
        "price": [Decimal("19.99"), Decimal("0.33"), None],
        "fine": [[Decimal("19.99"), 2**30, 0], None, None],
        "seen": [[1, None, 3], [4, 5], []],
    }
    with pytest.raises(DataError, match="has 2 values for 'seen'"):
        tk.read_tfrecords(
            saved(tmp_path, framed(feature_lists(seen=[[1, 2]]))), schema={"seen": types["seen"]}
        )


@pytest.mark.parametrize("schema", ["x int", {"x": "wide"}, {"x": int}, pa.schema([])])
def test_a_malformed_schema_is_refused(schema, tmp_path):
    with pytest.raises(ArgumentError, match="`schema`"):
        tk.read_tfrecords(saved(tmp_path, framed(example(x=[1]))), schema=schema)


def test_every_flipped_byte_and_every_cut_is_found_at_its_record(tmp_path):
    records = [framed(message) for message in numbered(3)]
    whole, start = b"".join(records), 0
    for record in records:
        for place in range(start, start + len(record)):
            flipped = whole[:place] + bytes([whole[place] ^ 1 << place % 8]) + whole[place + 1 :]
            for content in [flipped] + [whole[:place]] * (place > start):
                with pytest.raises(DataError, match=rf"offset {start}\b") as caught:
                    tk.read_tfrecords(saved(tmp_path, content))
                assert "part-r-00000" in str(caught.value)
        start += len(record)


@pytest.mark.parametrize("pack", [gzip.compress, zlib.compress])
def test_a_damaged_compressed_file_is_never_read_in_part(pack, tmp_path):
    whole = pack(framed(*numbered(20)))
    for content in [
        *(whole[:cut] for cut in range(1, len(whole), 3)),
        whole[:-1],
        whole[:-5] + b"\1\2\3\4\5",
    ]:
        with pytest.raises(DataError, match=r"offset \d+") as caught:
            tk.read_tfrecords(saved(tmp_path, content))
        assert "part-r-00000" in str(caught.value)


def test_joined_gzip_files_are_read_to_the_end(tmp_path):
    members = [gzip.compress(framed(*part)) for part in ([], numbered(2), [], numbered(3))]
    assert tk.read_tfrecords(saved(tmp_path, b"".join(members)))["n"].to_pylist() == [0, 1, 0, 1, 2]


@packings
def test_the_format_is_told_by_content(pack, tmp_path):
    # As lengths, these begin like GZIP and like ZLIB.
    lookalikes = [framed(bytes(0x8B1F)), framed(bytes(0x9C78))]
    saved(tmp_path, *map(pack, [b"", *lookalikes, b"x,y\n" * 9, b"x", bytes(100)]))
    assert list(map(is_tfrecord, find_files(tmp_path))) == [True] * 3 + [False] * 3


def read_pieces(folder, count):
    pieces = pickle.loads(pickle.dumps(tfrecord_set(find_files(folder)).pieces(count)))
    return [[n for batch in piece.read(["n"]) for n in batch["n"].to_pylist()] for piece in pieces]


@packings
@pytest.mark.parametrize("count", [1, 2, 7, 500])
def test_pieces_give_every_row_once_and_in_order(pack, count, tmp_path):
    messages = numbered(300)
    parts = read_pieces(
        saved(tmp_path, pack(framed(*messages[:290])), b"", pack(framed(*messages[290:]))), count
    )
    assert [n for part in parts for n in part] == list(range(300))
    assert max(map(len, parts)) <= 400 / min(count, 15)


@packings
def test_records_that_span_blocks_are_whole(pack, tmp_path):
    blobs = [random.Random(size).randbytes(size) for size in (10, 5 << 20, 0, 70_000)]
    saved(tmp_path, pack(framed(*(example(n=[n], blob=[blob]) for n, blob in enumerate(blobs)))))
    assert tk.read_tfrecords(tmp_path)["blob"].to_pylist() == blobs
    assert [n for part in read_pieces(tmp_path, 3) for n in part] == [0, 1, 2, 3]


def test_a_piece_of_a_plain_file_reads_only_its_share(tmp_path):
    whole = framed(*numbered(300))
    records = tfrecord_set(find_files(saved(tmp_path, whole)))
    middle = records.pieces(3)[1]
    saved(tmp_path, bytes(50).join([whole[:100], whole[150:-50], b""]))
    assert 80 < sum(len(batch) for batch in middle.read([])) < 120


def test_records_inside_a_value_are_never_taken_for_rows(tmp_path, monkeypatch):
    inner = framed(*[example(n=[-1])] * 40)
    saved(tmp_path, framed(*(example(n=[n], file=[inner]) for n in range(10))))
    assert [n for part in read_pieces(tmp_path, 7) for n in part] == list(range(10))
    monkeypatch.setattr(ranges, "_PROOF_BYTES", 64)
    with pytest.raises(DataError, match="themselves large TFRecord files"):
        read_pieces(tmp_path, 7)
