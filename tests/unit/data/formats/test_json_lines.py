import gzip
import json
import math
import pickle

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tensorkiln.data.formats.json_lines import lines
from tensorkiln.data.sources.files import file_source
from tensorkiln.errors import DataError

CLEAN = (
    '{"id": 1, "price": 2.5, "city": "Zürich"}\n'
    '{"id": 2, "city": "a\u2028b"}\n'
    '{"city": "007", "id": 3, "price": 4}\n'
)
ROWS = {"id": [1, 2, 3], "price": [2.5, None, 4.0], "city": ["Zürich", "a\u2028b", "007"]}
SAME = {
    "clean": CLEAN.encode(),
    "bom": CLEAN.encode("utf-8-sig"),
    "crlf": CLEAN.replace("\n", "\r\n").encode(),
    "cr": CLEAN.replace("\n", "\r").encode(),
    "no last newline": CLEAN.strip().encode(),
    "blank lines": ("\n \n" + CLEAN.replace("\n", " \n\n\t\n ")).encode(),
    "utf-16": CLEAN.encode("utf-16"),
    "gzip": gzip.compress(CLEAN.encode()),
    "gzip of utf-16": gzip.compress(CLEAN.encode("utf-16")),
    "joined with marks": CLEAN.replace("\n", "\n\ufeff").encode(),
    "ctrl-z": CLEAN.encode() + b"\x1a",
    "sequence": CLEAN.replace("{", "\x1e{").encode(),
    "escapes": CLEAN.replace("ü", "\\u00fc").encode(),
}


@pytest.fixture
def source(tmp_path):
    def source(content):
        (tmp_path / "t").write_bytes(content if isinstance(content, bytes) else content.encode())
        return file_source(tmp_path / "t")

    return source


def table_of(source):
    return pa.Table.from_batches(source.read(source.files.schema.names), source.files.schema)


@pytest.mark.parametrize("name", SAME)
def test_each_way_of_saving_gives_the_clean_result(source, name):
    found = source(SAME[name])
    assert table_of(found).to_pydict() == ROWS
    assert found.files.schema.types == [pa.int64(), pa.float64(), pa.large_string()]
    assert found.row_count == 3


@pytest.mark.parametrize(
    ("early", "late", "values"),
    [
        ("1", "0.5", [1.0, 0.5]),
        ("null", "[1, 2]", [None, [1, 2]]),
        ("[]", "[[0.5], null]", [[], [[0.5], None]]),
        ("[1]", "[0.5]", [[1.0], [0.5]]),
        ("1", '"-Infinity"', [1.0, -math.inf]),
        ("Infinity", "NaN", [math.inf, math.nan]),
        ('"NaN"', '"Infinity"', ["NaN", "Infinity"]),
        ('"2024-01-31"', '"2024-01-31T10:00:00"', ["2024-01-31", "2024-01-31T10:00:00"]),
        ("1", str(2**63 - 1), [1, 2**63 - 1]),
        ("1", str(2**64 - 1), [1, 2**64 - 1]),
        ("-1", str(2**63), ["-1", str(2**63)]),
        ("1", str(10**30), ["1", str(10**30)]),
        ("0.5", "123456789012345680000", [0.5, 1.2345678901234568e20]),
        ("0.50", str(2**53 + 1), ["0.50", str(2**53 + 1)]),
        ("1.50", '"n/a"', ["1.50", "n/a"]),
        ("true", "1", ["true", "1"]),
        ("[1.10]", '["a"]', [["1.10"], ["a"]]),
        ("1", '[1.0, {"é": null}]', ["1", '[1.0,{"é":null}]']),
        ('{"p": 1}', '{"q": "x", "p": 0.5}', [{"p": 1.0, "q": None}, {"p": 0.5, "q": "x"}]),
        ("{}", "{}", ["{}", "{}"]),
    ],
)
def test_the_last_line_has_a_say_in_the_type(source, monkeypatch, early, late, values):
    monkeypatch.setattr(lines, "_SMALLEST", 32)
    found = source(f'{{"a": {early}}}\n' * 20 + f'{{"b": true, "a": {late}}}\n')
    assert len(found.files.pieces(1)) > 2
    assert repr(table_of(found).to_pydict()) == repr(
        {"a": values[:1] * 20 + values[1:], "b": [None] * 20 + [True]}
    )


def test_a_column_that_turns_to_text_says_where(source):
    found = source('{"a": 1, "b": [1]}\n\n{"a": "x"}\n{"b": [100000000000000000000]}\n')
    assert found.remarks["a"].startswith("line 3 of ")
    assert found.remarks["a"].endswith("a mix of numbers and text")
    assert found.remarks["b"].startswith("line 4 of ")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('[{"a": 1}, {"a": 2}]', r"Line 1 .* JSON array.*jq -c '\.\[\]'"),
        ('[\n  {"a": 1}\n]\n', "Line 1 .* JSON array"),
        ('{\n  "a": 1\n}\n', "Line 1 .* If it is indented"),
        (CLEAN + '{"id": 4, "pri', "Line 4 of .*t is not valid JSON"),
        (CLEAN.replace("\n", "\r\n") + "\r\n{'id': 4}", "Line 5 .* not valid JSON"),
        ("{'id': 4}\n", "Line 1 .* double quotes"),
        ('{"a": 1}{"a": 2}\n', "Line 1 .* at character 9"),
        (CLEAN + "null\n", "Line 4 .* not an object"),
        (CLEAN + '{"a": 1, "b": 2, "a": 3}\n', "Line 4 .* the key 'a' twice"),
        (CLEAN + '{"a": "\\ud83d"}\n', "Line 4 .* half of a character"),
        ('{"a": ' + "[" * 100_000 + "\n", "Line 1 .* nested too deeply"),
        ("".join(f'{{"k{n}": 1}}\n' for n in range(10_001)), "more than 10,000 different keys"),
        ("{}\n{}\n", "no line of .* has a key"),
        (gzip.compress(CLEAN.encode())[:-12], "cut-off gzip"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else None,
)
def test_what_is_broken_is_named(source, content, message):
    with pytest.raises(DataError, match=message):
        source(content)


def test_maps_and_deep_values_are_kept_as_text(source):
    rows = [{"map": {f"k{n}": n}} for n in range(1001)]
    found = source("\n".join(map(json.dumps, rows)))
    assert [json.loads(text) for text in table_of(found)["map"].to_pylist()] == [row["map"] for row in rows]
    deep = "[" * 40 + "1" + "]" * 40
    assert str(table_of(source(f'{{"a": {deep}}}'))["a"][0].as_py()).replace("'", "") == deep


def test_files_and_partition_folders_make_one_table(tmp_path):
    for name, content in {
        "day=1/a": '{"x": 1}\n',
        "day=1/b": "\n",
        "day=2/a": '{"y": "z", "x": 0.5}\n',
    }.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(content)
    found = pickle.loads(pickle.dumps(file_source(tmp_path)))
    assert table_of(found).to_pydict() == {"x": [1.0, 0.5], "y": [None, "z"], "day": [1, 2]}
    (tmp_path / "day=2/a").write_text('{"y": "z", "x": "a"}\n')
    with pytest.raises(DataError, match="changed while it was read"):
        table_of(found)
    (tmp_path / "day=2/b").write_text("x\n1\n")
    with pytest.raises(DataError, match=r"different formats: .* is JSON Lines and .* is CSV"):
        file_source(tmp_path)


@given(
    st.lists(
        st.fixed_dictionaries(
            {
                "n": st.none() | st.integers(-(2**63), 2**63 - 1),
                "x": st.none() | st.floats(),
                "text": st.none() | st.text(),
                "lists": st.none() | st.lists(st.lists(st.floats(), max_size=2), max_size=2),
            }
        ),
        min_size=1,
        max_size=8,
    ),
    st.booleans(),
)
def test_what_python_writes_comes_back(tmp_path_factory, rows, is_ascii):
    path = tmp_path_factory.mktemp("json") / "t"
    path.write_text("".join(json.dumps(row, ensure_ascii=is_ascii) + "\n" for row in rows), "utf-8")
    found = table_of(file_source(path)).to_pylist()
    assert json.dumps(found, sort_keys=True) == json.dumps(rows, sort_keys=True)


def test_objects_whose_keys_multiply_are_text(tmp_path):
    rows = [{"map": {f"user {n % 50}": {f"item {n // 50}": 1}}} for n in range(2000)]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    batches = file_source(tmp_path).read(["map"])
    assert [{"map": json.loads(text)} for batch in batches for text in batch["map"].to_pylist()] == rows
