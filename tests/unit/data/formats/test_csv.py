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

import tensorkiln as tk
from tensorkiln.data.formats.delimited import blocks
from tensorkiln.data.sources.files import file_source
from tensorkiln.data.sources.source import source_of
from tensorkiln.errors import ArgumentError, DataError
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
    def read(content, **options):
        (tmp_path / "t").write_bytes(content if isinstance(content, bytes) else content.encode())
        source = source_of(tk.csv(tmp_path / "t", **options) if options else tmp_path / "t")
        return table_of(source)

    return read


def table_of(source):
    return pa.Table.from_batches(source.read(source.columns), source.files.schema).to_pydict()


@pytest.mark.parametrize("name", SAME)
def test_each_way_of_saving_gives_the_clean_result(read, name):
    with warnings.catch_warnings(action="error"):
        assert read(SAME[name]) == ROWS


@pytest.mark.parametrize(
    ("word", "encoding"),
    [("Genève", "cp1252"), ("Łódź", "cp1250"), ("Muğla", "cp1254"), ("表示", "shift_jis"), ("Köln", "cp850")],
)
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_an_old_code_page_is_never_guessed(read, word, encoding, pack):
    content = pack(("id,city\n" + "1,Bern\n" * 50_000 + f"2,{word}\n").encode(encoding))
    with pytest.raises(DataError, match=r"not UTF-8 throughout: it has b.*2,.*tk\.csv\(path, encoding="):
        read(content)
    assert read(content, encoding=encoding)["city"][-2:] == ["Bern", word]


@pytest.mark.parametrize("name", ["t.jsonl", "tokens", "vectors"])
def test_other_text_in_an_old_code_page_must_be_converted(tmp_path, name):
    line = {"t.jsonl": '{"city": "Łódź"}', "tokens": "Łódź", "vectors": "Łódź 0.5 1.5"}[name]
    (tmp_path / name).write_bytes(line.encode("cp1250"))
    with pytest.raises(DataError, match=r"not UTF-8 throughout.* Save it as UTF-8, e\.g\. with `iconv"):
        tk.vocabulary(tmp_path / name, "city" if name == "t.jsonl" else None)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.encode() + "4,1,Genève\n".encode("cp1252"), "not UTF-8 throughout"),
        (gzip.compress(CLEAN.encode())[:-12], "cut-off gzip"),
        (CLEAN + "4,1\n", "Line 5 .*Expected 3 columns, got 2: 4,1"),
        (CLEAN + "4,1,Paris, FR\n", "Line 5 .*got 4"),
        (CLEAN + '4,1,"Paris\n5,2,Rome\n6,3,"Bern"\n', "Line 5 .* opens a quote"),
        ("1,2.5,a\n2,3.5,b\n3,1.5,c\n", "no header"),
        (CLEAN + "Total,1236.75,\n", "may be a total"),
        ("a,b,a\n1,2,3\n", "several columns named 'a'"),
        ("<?xml version='1.0'?>\n<rows/>\n", "XML"),
        (b"PK\x03\x04\x14\0\0\0\x08\0" + bytes(range(256)), "not text"),
        ("\n\n", "empty"),
        ("0\n1.5\n2.5\n", "no header"),
        ("NA,5\n1,2\n3,4\n", "no header"),
        ("0,1\n1,0\n1,1\n", "no header"),
        ("2024-01-01,a\n2024-01-02,b\n", "no header"),
        ("x,2019,2020\ny,2001,2005\n", "no header"),
        ("a,b\nm,kg\n1,2\n3,4\n", "lines 1 and 2 both look like a header"),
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
        ('a,ids\n1.234,"1,5"\n', {"a": [1.234], "ids": ["1,5"]}),
        ("word,n\nadd,1\ncarry,2\nsum,3\n", {"word": ["add", "carry", "sum"], "n": [1, 2, 3]}),
        ("brand,n\nBP,1\nEni,2\nTotal,7\n", {"brand": ["BP", "Eni", "Total"], "n": [1, 2, 7]}),
        ("genres\na|b\nc|d\ne\nf|g\n", {"genres": ["a|b", "c|d", "e", "f|g"]}),
        ('id,"a;b"\n1,"x;y"\n', {"id": [1], "a;b": ["x;y"]}),
        ("net, EUR;n\n1,5;2\n", {"net, EUR": [1.5], "n": [2]}),
        ("Towns\nname,land\nBern,CH\n", {"name": ["Bern"], "land": ["CH"]}),
        ("id,10,20\n1,5,6\n", {"id": [1], "10": [5], "20": [6]}),
        ("a,b,c\nx,?,?\ny,1,2\n", {"a": ["x", "y"], "b": ["?", "1"], "c": ["?", "2"]}),
        ("ip,n\n192.168.100.200,1\n", {"ip": ["192.168.100.200"], "n": [1]}),
        ('n,x\n"1,234,567","1,05"\n"2,000,000","2,5"\n', {"n": [1234567, 2000000], "x": [1.05, 2.5]}),
        ('x,n\n"1,234.5","3,400"\n', {"x": [1234.5], "n": [3400]}),
        ("a\tb\n2,5\t1\n", {"a": [2.5], "b": [1]}),
        ("id\n9007199254740993.0\n1.0\n", {"id": ["9007199254740993.0", "1.0"]}),
        ("id\n9007199254740992.0\n1.5\n", {"id": [2.0**53, 1.5]}),
    ],
)
def test_small_and_odd_tables(read, content, table):
    assert read(content) == table


UNITS = {"skip": 2, "header": False, "names": ["id", "size"]}


@pytest.mark.parametrize(
    ("content", "options", "table"),
    [
        ("a\tb\n1.234\t3,12\n2.500\t7\n", {"decimal": "."}, {"a": [1.234, 2.5], "b": ["3,12", "7"]}),
        ("a\tb\n1.234\t3,12\n2.500\t7\n", {"decimal": ","}, {"a": [1234, 2500], "b": [3.12, 7]}),
        ("a;b\n1.234;1\n", {"decimal": ","}, {"a": [1234], "b": [1]}),
        ('a,b\n1,"101,205"\n2,"412,118,900"\n', {"decimal": "."}, {"a": [1, 2], "b": [101205, 412118900]}),
        ('a,b\n0.5,"101,205"\n', {"decimal": "."}, {"a": [0.5], "b": [101205]}),
        ('a,b\n1,"3,12"\n', {"decimal": ","}, {"a": [1], "b": [3.12]}),
        ("id,size\n,m2\n1,54\n2,70\n", UNITS, {"id": [1, 2], "size": [54, 70]}),
        ("id,size\n-,-\n1,54\n2,70\n", UNITS, {"id": [1, 2], "size": [54, 70]}),
        ("a,b\nx,y\n1,2\n3,4\n", {"skip": 0}, {"a": ["x", "1", "3"], "b": ["y", "2", "4"]}),
        ("Towns, by land\n\nname,land\nBern,CH\n", {"skip": 2}, {"name": ["Bern"], "land": ["CH"]}),
        ("a,b,\nx,y,z\nq,r,s\n", {"skip": 0}, {"a": ["x", "q"], "b": ["y", "r"], "column_3": ["z", "s"]}),
        ("tags\na|b\nc|d\n", {"sep": ","}, {"tags": ["a|b", "c|d"]}),
        ("id,a|b\n1,x|y\n", {"sep": ","}, {"id": [1], "a|b": ["x|y"]}),
        ("5,7\n1,2\n", {"header": False}, {"column_1": [5, 1], "column_2": [7, 2]}),
        ("5,7\n1,2\n", {"skip": 0}, {"5": [1], "7": [2]}),
        ("k,n\na,1\nb,2\nTotal,3\n", {"skip": 0}, {"k": ["a", "b", "Total"], "n": [1, 2, 3]}),
    ],
)
def test_an_ambiguity_names_the_argument_that_settles_it(read, tmp_path, content, options, table):
    assert read(content, **options) == table
    with pytest.raises(DataError, match=rf"tk\.csv\(path, [^)]*{min(options)}="):
        tk.run(print, data=tmp_path / "t")


@pytest.mark.parametrize(
    ("content", "options", "table"),
    [
        ('a b\n1 "x y"\n2 ""\n', {"sep": " "}, {"a": [1, 2], "b": ["x y", None]}),
        ("a\x01b\n1\x01x,y\n", {"sep": "\x01"}, {"a": [1], "b": ["x,y"]}),
        ("a\tb\n1\t2\n", {"sep": r"\t"}, {"a": [1], "b": [2]}),
        ("a,b\n1,2\na,b\n3,4\n", {"names": ["x", "y"]}, {"x": [1, 3], "y": [2, 4]}),
        ("a,b\nc,d\n", {"names": ["x", "y"], "skip": 0}, {"x": ["c"], "y": ["d"]}),
        ("x,y,\nx,y,\n", {"names": ["x", "y"], "header": False}, {"x": ["x", "x"], "y": ["y", "y"]}),
        ("1,\n2,3\n", {"header": False}, {"column_1": [1, 2], "column_2": [None, 3]}),
        ("1,5\n2,5\n", {"header": False, "decimal": ","}, {"column_1": [1.5, 2.5]}),
        ('\ufeffAn "é\r\n\r\n1;2\r\n', {"header": False, "skip": 1}, {"column_1": [1], "column_2": [2]}),
        ("a\né\n".encode("utf-8-sig"), {"encoding": "UTF8"}, {"a": ["é"]}),
        ("\ufeffa\né\n".encode("utf-16-le"), {"encoding": "utf-16-le"}, {"a": ["é"]}),
        ("名\n東\n".encode("utf-16-le"), {"encoding": "utf-16-le"}, {"名": ["東"]}),
    ],
)
def test_each_argument_is_honoured(read, content, options, table):
    assert read(content, **options) == table


def test_a_first_field_too_long_to_sample_loses_no_row(read):
    content = f"{'x' * 200_000},1\ny,2\n"
    assert read(content, header=False, names=["a", "b"])["b"] == [1, 2]
    with pytest.raises(DataError, match="Expected 1 columns, got 2"):
        read(content, header=False)


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("a,b\nc,d\n", {"names": ["x", "y"]}, "may have no header.*header=False"),
        ("a,b\n1,2\n", {"names": ["x"]}, "`names` has 1 names, but ',' cuts .* into 2"),
        ("1,2\n", {"names": ["x", "y", "z"], "header": False}, "`names` has 3 names"),
        ("Title\n1,2\n3,4\n", {"header": False}, "Line 1 .*skip="),
        ("a\n1\n", {"skip": 5}, "no header and no rows"),
        ('{"a": 1}\n', {"encoding": "cp1252"}, "is JSON Lines"),
        (b"PAR1\x15\0", {"skip": 1}, "is Parquet"),
    ],
)
def test_an_argument_that_does_not_fit_the_file_is_refused(read, content, options, message):
    with pytest.raises(DataError, match=message):
        read(content, **options)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("sep", "::"), ("sep", '"'), ("decimal", "'"), ("header", 0), ("header", None), ("skip", -1)],
        *[("names", "ab"), ("names", ["a", "a"]), ("names", []), ("encoding", "ansi1"), ("encoding", "hex")],
    ],
)
def test_a_bad_argument_is_named(name, value):
    with pytest.raises(ArgumentError, match=f"`{name}` must be"):
        tk.csv("a.csv", **{name: value})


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


def test_fractions_in_one_file_round_no_id_in_another(tmp_path):
    (tmp_path / "1.csv").write_text("a\n9007199254740993\n")
    assert not file_source(tmp_path).remarks
    (tmp_path / "2.csv").write_text("a\n0.5\n")
    assert table_of(file_source(tmp_path)) == {"a": ["9007199254740993", "0.5"]}
    assert "which a float would round" in file_source(tmp_path).remarks["a"]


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
