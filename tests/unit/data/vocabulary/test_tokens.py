"""Counting tokens, and reading and saving them."""

import gzip
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st
from keras import layers

import tensorkiln as tk
from tensorkiln.data.sources import tables
from tensorkiln.data.vocabulary import counts as vocabulary_counts


@given(
    st.lists(st.lists(st.lists(st.text("ab é", max_size=2), max_size=3), max_size=3), max_size=20),
    st.integers(1, 3),
    st.none() | st.integers(1, 5),
)
def test_any_batching_gives_a_counters_result(rows, min_count, max_size):
    rows = [*rows, [["a"] * 3]]
    counts = Counter(word for row in rows for title in row for word in title if word)
    expected = sorted((word for word in counts if counts[word] >= min_count), key=lambda w: (-counts[w], w))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tables, "batch_bytes", lambda columns: 64)
        patch.setattr(vocabulary_counts, "_LEAST_TO_MERGE", 2)
        assert tk.vocabulary({"t": rows}, "t", min_count=min_count, max_size=max_size) == expected[:max_size]


WORDS = "the\ncafé\n1995\nnew york\n"


@pytest.mark.parametrize(
    "content",
    [
        WORDS.encode(),
        WORDS.strip().encode("utf-8-sig"),
        WORDS.replace("\n", "\r\n").encode("utf-16"),
        WORDS.replace("\n", "\r").encode(),
        WORDS.replace("\n", "\n\n").encode(),
        WORDS.replace("\n", "\n  \t\n").encode(),
        gzip.compress(WORDS.encode()),
        f"\n[UNK]\n{WORDS}".encode(),
        WORDS.replace("\n", "\t12\n").encode(),
        WORDS.replace("\n", " 0.5 -1e-3\n").encode(),
        ("4 2\n" + WORDS.replace("\n", " 0.5 1 \n")).encode(),
    ],
)
def test_reads_a_file_however_it_was_saved(tmp_path, content):
    (tmp_path / "words").write_bytes(content)
    assert tk.vocabulary(tmp_path / "words") == ["the", "café", "1995", "new york"]
    assert tk.vocabulary(tmp_path, max_size=2) == ["the", "café"]


def test_a_files_order_and_spaces_are_kept(tmp_path):
    (tmp_path / "a.txt").write_text("z\t1\nb\t5\n[UNK]\t9\n")
    assert tk.vocabulary(tmp_path / "a.txt", min_count=2) == ["b", "[UNK]"]
    (tmp_path / "a.txt").write_text("a\nb \n")
    with pytest.warns(UserWarning, match="Line 2 of .*'b '"):
        assert tk.vocabulary(tmp_path / "a.txt") == ["a", "b "]
    for gap in ",; ":
        (tmp_path / "a.txt").write_text(f"a{gap}5\nb{gap}2\n")
        with pytest.warns(UserWarning, match="If the numbers are counts"):
            assert tk.vocabulary(tmp_path / "a.txt") == [f"a{gap}5", f"b{gap}2"]


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("v.txt", b"a\nb\n\na\n", {}, "Line 4 of .* repeats the token 'a' of Line 1"),
        ("v.txt", b"word\tcount\na\t1\n", {}, "Line 1 of .* Remove any title, header"),
        ("v.txt", b"My words\na\t1\n", {}, "Line 2 of .* after 'My words' in line 1"),
        ("v.txt", b"a\t1\nb\n", {}, "Line 2 of .* a tab and a whole count"),
        ("v.txt", b"\n\n", {}, "holds no token"),
        ("v.txt", b"a\n", {"min_count": 2}, "`min_count` needs counts"),
        ("v.txt", b"1\n1.5\n", {"dtype": "int64"}, "Line 2 of .*'1.5', which is no int64"),
        ("v.txt", b"a" * 2**21, {}, "Line 1 of .* long"),
        ("v.csv", b"word\na\n", {}, "is a table.*`column`"),
        ("part-r-00000", b"\x05\0\0\0\0\0\0\0" + bytes(range(200)), {}, "not text"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_refuses_a_file(tmp_path, name, content, options, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(tk.TensorkilnError, match=message):
        tk.vocabulary(tmp_path / name, **options)


@pytest.mark.parametrize("column", [["b", "b", "a\u2028z", "007", "é"], [5, 5, -3, 0]])
def test_what_is_saved_is_read_back_and_read_by_keras(tmp_path, column):
    tokens, path = tk.vocabulary({"c": column}, "c"), tmp_path / "new" / "tokens.txt"
    are_words = isinstance(column[0], str)
    tokens.save(path)
    tokens.save(path)
    assert tk.vocabulary(path, dtype=None if are_words else "int64") == tokens
    lookup = (layers.StringLookup if are_words else layers.IntegerLookup)(vocabulary=str(path))
    assert lookup.get_vocabulary(include_special_tokens=False) == tokens
    with pytest.raises(tk.TensorkilnError, match="exists, and is not this vocabulary"):
        tk.vocabulary({"c": column}, "c", max_size=1).save(path)


@pytest.mark.parametrize("token", ["a\nb", "a\r", "a\t1", "  "])
def test_what_would_not_be_read_back_is_not_saved(tmp_path, token):
    with pytest.raises(tk.TensorkilnError, match="would not be read back"):
        tk.vocabulary({"c": [token]}, "c").save(tmp_path / "other.txt")
