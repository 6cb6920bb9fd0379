import bz2
import csv
import datetime
import gzip
import io
import warnings

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tensorkiln.data.delimited import blocks
from tensorkiln.data.files import file_source
from tensorkiln.errors import DataError
from tensorkiln.storage import find_files

CLEAN = 'id,price,city\n1,2.5,Zürich\n2,,"Lyon, FR"\n3,1234.25,NA\n'
ROWS = {"id": [1, 2, 3], "price": [2.5, None, 1234.25], "city": ["Zürich", "Lyon, FR", "NA"]}
SAME = {
    "clean": CLEAN.encode(),
    "bom": CLEAN.encode("utf-8-sig"),
    "crlf": CLEAN.replace("\n", "\r\n").encode(),
    "cr": CLEAN.replace("\n", "\r").encode(),
    "no last newline": CLEAN.strip().encode(),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 with no mark": CLEAN.encode("utf-16-be"),
    "utf-32": CLEAN.encode("utf-32"),
    "gzip": gzip.compress(CLEAN.encode()),
    "gzip of utf-16": gzip.compress(CLEAN.encode("utf-16")),
    "bzip2": bz2.compress(CLEAN.encode()),
    "semicolons": "id;price;city\n1;2,5;Zürich\n2;;Lyon, FR\n3;1.234,25;NA\n".encode(),
    "hint": "sep=|\nid|price|city\n1|2.5|Zürich\n2||Lyon, FR\n3|1234.25|NA\n".encode(),
    "tabs": "id\tprice\tcity\n1\t2.5\tZürich\n2\tN/A\tLyon, FR\n3\t1,234.25\tNA\n".encode(),
    "spaces": ' id , price , city \n1, 2.5, Zürich\n2, , "Lyon, FR" \n+3, 1234.25, NA\n'.encode(),
    "blank rows": CLEAN.replace("\n", "\n\n,,\n  \n").encode(),
    "title": f"Sales, by city\n\n{CLEAN}".encode(),
    "padded title": f"Sales,,\nExported,2024-01-31,\n,,\n{CLEAN}".encode(),
    "trailing delimiter": CLEAN.replace("\n", ",\n").encode(),
    "index": ',id,price,city\n0,1,2.5,Zürich\n1,2,,"Lyon, FR"\n2,3,1234.25,NA\n'.encode(),
    "joined with marks": CLEAN.replace("\n3", "\n\ufeffid,price,city\n3").encode(),
    "wide title": f"Sales, by city, 2024\nAuthor,A,B\n\n{CLEAN}".encode(),
    "comments": f"# made, by, me\n# on, a, Monday\n{CLEAN}".encode(),
    "double spacing": CLEAN.replace("\n", "\r\r\n").encode(),
    "repeated header": CLEAN.replace("\n3", "\nid,price,city\n3").encode(),
}


@pytest.fixture
def read(tmp_path):
    def read(content):
        (tmp_path / "t").write_bytes(content if isinstance(content, bytes) else content.encode())
        return table_of(file_source(tmp_path / "t"))

    return read


def table_of(source):
    return pa.Table.from_batches(source.read(source.columns), source.files.schema).to_pydict()


@pytest.mark.parametrize("name", SAME)
def test_each_way_of_saving_gives_the_clean_result(read, name):
    with warnings.catch_warnings(action="error"):
        assert read(SAME[name]) == ROWS


def test_windows_1252_is_read_with_a_warning(read):
    with pytest.warns(UserWarning, match="Windows-1252"):
        assert read(CLEAN.encode("cp1252")) == ROWS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("id,sex\n1,男\n2,女\n".encode("gbk"), "encoding cannot be told: line 2"),
        ("id,city\n1,Москва\n".encode("cp1251"), "encoding cannot be told"),
        (CLEAN.encode() + "4,1,Genève\n".encode("cp1252"), "not UTF-8 throughout"),
        (gzip.compress(CLEAN.encode())[:-12], "cut-off gzip"),
        (CLEAN + "4,1\n", "Line 5 .* has 2 fields, but the table has 3"),
        (CLEAN + "4,1,Paris, FR\n", "Line 5 .* has 4 fields"),
        (CLEAN + '4,1,"Paris\n5,2,Rome\n6,3,"Bern"\n', "Line 5 .* opens a quote"),
        ("1,2.5,a\n2,3.5,b\n3,1.5,c\n", "no header"),
        (CLEAN + "Total,1236.75,\n", "a total: line 5"),
        ("a,b,a\n1,2,3\n", "several columns named 'a'"),
        ("<?xml version='1.0'?>\n<rows/>\n", "XML"),
        (b"PK\x03\x04\x14\0\0\0\x08\0" + bytes(range(256)), "not text"),
        ("\n\n", "empty"),
        ("0\n1.5\n2.5\n", "no header"),
        ("NA,5\n1,2\n3,4\n", "no header"),
        ("0,1\n1,0\n1,1\n", "no header"),
        ("2024-01-01,a\n2024-01-02,b\n", "no header"),
        ("x,2019,2020\ny,2001,2005\n", "no header"),
        ("a,b\nm,kg\n1,2\n3,4\n", "Lines 1 and 2 .* both look like a header"),
        ("sep=§\na§b\n1§2\n", "delimiter '§'"),
    ],
)
def test_what_is_ambiguous_or_broken_is_named(read, content, message):
    with pytest.raises(DataError, match=message):
        read(content)


@pytest.mark.parametrize(
    ("content", "table"),
    [
        ("Sales, by city\n\nname,y\na,2\nb,4\n", {"name": ["a", "b"], "y": [2, 4]}),
        ("Sales,May,\na,b,c\n1,2,\n3,4,\n", {"a": [1, 3], "b": [2, 4], "c": [None, None]}),
        ("Title\n\nx\n1\n2\n", {"x": [1, 2]}),
        ("a,b,c\n\nx,NA,null\ny,1,2\nz,3,4\n", {"a": ["x", "y", "z"], "b": [None, 1, 3], "c": [None, 2, 4]}),
        ("a,b\r\r\nx,y\r\r\nz,2\r\r\nw,4\r\r\n", {"a": ["x", "z", "w"], "b": ["y", "2", "4"]}),
        ("a,\nx,\ny,\nz,\n", {"a": ["x", "y", "z"]}),
        ("word\nthe\nword\n \n\x1a", {"word": ["the", "word"]}),
        ('x\n""\n1\n', {"x": [None, 1]}),
        ("x\nNaN\n1.5\n", {"x": [None, 1.5]}),
        ("price\n1,5\n2\n", {"price": [1.5, 2]}),
        ("land,2019,2020\nDE,1,2\n", {"land": ["DE"], "2019": [1], "2020": [2]}),
        ("land,2024-01-31\nDE,1\n", {"land": ["DE"], "2024-01-31": [1]}),
        (",0\n0,7\n1,8\n", {"0": [7, 8]}),
        ("0,1\n1.5,2.0\n", {"0": [1.5], "1": [2]}),
        ("y,1,2,3\n0,5,6,7\n", {"y": [0], "1": [5], "2": [6], "3": [7]}),
        ("<DATE>,<OPEN>\n1,2\n", {"<DATE>": [1], "<OPEN>": [2]}),
        ("PAR1\tPAR2\r\n1\t2\r\n", {"PAR1": [1], "PAR2": [2]}),
        ('a,ids\n1.234,"1,5"\n', {"a": ["1.234"], "ids": [1.5]}),
    ],
)
def test_small_and_odd_tables(read, content, table):
    assert read(content) == table


@pytest.mark.parametrize(
    "values", [["0x10", "1"], ["inf", "nan"], ["1" * 20, "1" * 19 + "2"], ["02134", "7"]]
)
def test_a_partition_keeps_its_text(tmp_path, values):
    for value in values:
        (tmp_path / f"k={value}").mkdir()
        (tmp_path / f"k={value}" / "t.csv").write_text("a\n1\n")
    source = file_source(tmp_path)
    assert table_of(source)["k"] == ([2134, 7] if "7" in values else values)
    assert table_of(source.with_text(["k"]))["k"] == values


def test_an_underscore_hides_neither_a_photo_nor_what_a_pattern_asks_for(tmp_path):
    for name in ("_DSC1.JPG", "._DSC1.JPG", "_old.csv"):
        (tmp_path / name).write_text("x")
    assert [file.name for file in find_files(tmp_path)] == ["_DSC1.JPG"]
    assert [file.name for file in find_files(tmp_path / "_*.csv")] == ["_old.csv"]


def test_types(read):
    utc = datetime.UTC
    assert read(
        "yes,day,time,big,none,bad_day\n"
        "TRUE,2024-01-31,2024-01-31 10:00:00+02:00,12345678901234567890,,2024-02-31\n"
        "false,,2024-01-31T10:00:00.5,1,,2024-02-01\n"
    ) == {
        "yes": [True, False],
        "day": [datetime.date(2024, 1, 31), None],
        "time": [
            datetime.datetime(2024, 1, 31, 8, tzinfo=utc),
            datetime.datetime(2024, 1, 31, 10, 0, 0, 500000, utc),
        ],
        "big": ["12345678901234567890", "1"],
        "none": [None, None],
        "bad_day": ["2024-02-31", "2024-02-01"],
    }


def test_spark_escapes_quotes_with_backslashes(read):
    assert read('n,text\n1,"say \\"hi\\", \\\\ ok"\n2,C:\\tmp\n')["text"] == ['say "hi", \\ ok', "C:\\tmp"]


def test_three_digits_after_a_mark_need_another_column_to_tell(read, tmp_path):
    assert read("a;b\n1.234;0,5\n")["a"] == [1234]
    assert read("a;b\n1.234;0.5\n")["a"] == [1.234]
    assert read("a,b\n1.234,1\n")["a"] == [1.234]
    assert read("a;b\n1.234;1\n")["a"] == ["1.234"]
    assert "line 2" in file_source(tmp_path / "t").remarks["a"]


def test_a_type_that_shows_late_holds_for_the_whole_column(read, tmp_path):
    table = read("f,s,t\n" + "1,,007\n" * 60_000 + "0.5,x,?\n")
    assert [(column[0], column[-1]) for column in table.values()] == [(1.0, 0.5), (None, "x"), ("007", "?")]
    assert "line 60,002" in file_source(tmp_path / "t").remarks["t"]


def test_files_may_differ_in_dialect_order_and_narrowness(tmp_path):
    (tmp_path / "1.csv").write_text("a,b\n1,2\n")
    (tmp_path / "0.csv.gz").write_bytes(gzip.compress(b""))
    (tmp_path / "2.csv").write_text("b;a\nx;0,5\n")
    assert table_of(file_source(tmp_path)) == {"a": [1.0, 0.5], "b": ["2", "x"]}
    (tmp_path / "3.csv").write_text("a,c\n1,2\n")
    with pytest.raises(DataError, match="different columns: only one has 'b', 'c'"):
        file_source(tmp_path)


def test_the_text_of_integers_can_be_had_back_only_where_it_is_exact(read, tmp_path):
    read("plain,zip,mixed,gap\n1,02134,01,NA\n200,90210,002,3\n")
    source = file_source(tmp_path / "t")
    assert source.files.digits == {"plain": 0, "zip": 5}
    assert table_of(source.with_text(["mixed"]))["mixed"] == ["01", "002"]


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.text('ab ,;"\n\\\t', max_size=8), min_size=1, max_size=30), st.sampled_from(",;\t"))
def test_blocks_never_cut_a_row(tmp_path_factory, texts, delimiter):
    rows = [[number, f"x{text}x", number / 4] for number, text in enumerate(texts)]
    stream = io.StringIO()
    csv.writer(stream, delimiter=delimiter, quoting=csv.QUOTE_NONNUMERIC).writerows(
        [["n", "text", "y"], *rows]
    )
    path = tmp_path_factory.getbasetemp() / "rows.csv"
    path.write_bytes(stream.getvalue().encode())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(blocks, "_LARGEST", 7)
        assert [list(row) for row in zip(*table_of(file_source(path)).values(), strict=True)] == rows
