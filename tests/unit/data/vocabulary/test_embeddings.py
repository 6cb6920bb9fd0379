"""Pretrained vectors, lined up with a lookup layer."""

import gzip

import numpy as np
import pytest
from keras import layers

import tensorkiln as tk

GLOVE = "the 0.5 -1 2e-1\n1995 1 2 3\n. . . 7 8 9\ncafé 4.25 5 6\nno\xa0break 1 1 1\nthe 0 0 1\n"
VECTORS = {"café": [4.25, 5, 6], "the": [0.5, -1, 0.2], "1995": [1, 2, 3], ". . .": [7, 8, 9]}
VECTORS |= {"no\xa0break": [1, 1, 1], "absent": [0, 0, 0]}
WORDS = tk.vocabulary({"word": list(VECTORS)}, "word")


def loaded(tmp_path, content, lookup=None, words=WORDS):
    (tmp_path / "vectors").write_bytes(content.encode() if isinstance(content, str) else content)
    return words.embeddings(tmp_path / "vectors", lookup or layers.StringLookup(vocabulary=words))


@pytest.mark.parametrize(
    "content",
    [
        GLOVE,
        "6 3\n" + GLOVE.replace("\n", " \n"),
        GLOVE.replace(" ", "\t").replace("\n", "\r\n"),
        GLOVE.replace(" ", "  ").replace("\n", "\n \n"),
        ("6 3\n" + GLOVE).encode("utf-16"),
        gzip.compress(GLOVE.strip().encode("utf-8-sig")),
    ],
    ids=["glove", "word2vec", "tabs", "spaces", "utf-16", "gzip"],
)
def test_every_form_gives_the_same_matrix(tmp_path, content):
    matrix = loaded(tmp_path, content)
    assert matrix.dtype == np.float32
    np.testing.assert_allclose(matrix, [[0, 0, 0], *(VECTORS[word] for word in WORDS)], 1e-7)


@pytest.mark.parametrize("options", [{}, {"mask_token": ""}, {"mask_token": "", "num_oov_indices": 3}, None])
def test_rows_line_up_with_the_layers_indices(tmp_path, options):
    if options is None:
        lookup = layers.TextVectorization(vocabulary=WORDS)
    else:
        lookup = layers.StringLookup(vocabulary=WORDS, **options)
    matrix = loaded(tmp_path, GLOVE, lookup)
    assert len(matrix) == lookup.vocabulary_size()
    found = layers.Embedding(*matrix.shape, weights=matrix)(lookup(["1995", "café", "other"]))
    assert np.reshape(found, (3, 3)).tolist() == [[1, 2, 3], [4.25, 5, 6], [0, 0, 0]]


def test_integer_tokens_and_a_first_line_that_only_looks_like_a_header(tmp_path):
    ids = tk.vocabulary({"id": [7, 2, 7]}, "id")
    lookup = layers.IntegerLookup(vocabulary=ids)
    assert loaded(tmp_path, "2 3\n7 4\n", lookup, ids).tolist() == [[0], [4], [3]]


def test_warns_if_most_tokens_have_no_vector(tmp_path):
    with pytest.warns(UserWarning, match="no vector for 5 of the 6 tokens"):
        loaded(tmp_path, "the 1 2\n")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (GLOVE + "cut 1 2", "Line 7 of .* ends in 2 numbers, but the vectors have 3"),
        (GLOVE + "long 1 2 3 4", "Line 7 of .* ends in 4 numbers"),
        ("9 3\n" + GLOVE, "announces 9 vectors, but it has 6"),
        ("6 4\n" + GLOVE, "Line 2 of .* ends in 3 numbers, but the vectors have 4"),
        (GLOVE.replace("4.25", "4,25"), "Line 4 of .*'4,25' in place of a number"),
        (GLOVE.replace("4.25", "nan"), "Line 4 of .* not finite"),
        (GLOVE.replace("4.25", "1e60"), "Line 4 of .* not finite"),
        ("the,1,2\n", "Line 1 of .* is no word vector"),
        ("THE 1 2\n", "none of the tokens.*'THE'"),
        ("", "none of the tokens"),
        (b"1 2\nthe " + np.float32([1, 2]).tobytes(), "not text|binary"),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_refuses_a_file(tmp_path, content, message):
    with pytest.raises(tk.TensorkilnError, match=message):
        loaded(tmp_path, content)


def test_refuses_a_layer_whose_rows_would_differ(tmp_path):
    with pytest.raises(tk.TensorkilnError, match="has other tokens"):
        loaded(tmp_path, GLOVE, layers.StringLookup(vocabulary=WORDS[::-1]))
    with pytest.raises(tk.TensorkilnError, match="`lookup` is a Embedding"):
        loaded(tmp_path, GLOVE, layers.Embedding(3, 3))
