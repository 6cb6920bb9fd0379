"""Holds the tokens that `tk.vocabulary` returns, saves them, and finds their word vectors."""

import os
import re
from typing import Any

import numpy as np

from tensorkiln.data.vocabulary.embeddings import matrix_for
from tensorkiln.data.vocabulary.lines import is_blank
from tensorkiln.data.vocabulary.tables import lookup_in, special_tokens, token_array, tokens_of
from tensorkiln.errors import ArgumentError, DataError, StorageError
from tensorkiln.storage import Folder, Paths, find_files

_SEPARATOR = re.compile(r"[\n\r\t\0]")


class Vocabulary(list[Any]):
    """A list of strings or of integers. Keras copies a list into its layer, so an export needs no file."""

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        """Converts the list for Keras, to an array in which strings keep their own lengths."""
        return np.asarray(token_array(self), dtype)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes UTF-8 text with one token a line. It never replaces a file that holds something else."""
        lines = [str(token) for token in self]
        for line in lines:
            if is_blank(line) or _SEPARATOR.search(line):
                raise DataError(
                    f"The token {line[:60]!r} is blank, or has a line break, a tab or a NUL, so it would not be "
                    "read back. Replace those in the column."
                )
        file, content = Folder(path), "".join(f"{line}\n" for line in lines).encode()
        if not file.exists():
            file.parent.write(file.name, content)
        elif file.size() != len(content) or file.parent.read(file.name) != content:
            raise StorageError(
                f"{file.shown} exists, and is not this vocabulary. Remove it or use another path."
            )

    def embeddings(self, path: Paths, lookup: Any) -> np.ndarray:
        """Reads the vectors in word2vec or GloVe text, as a float32 matrix with a row for each index of `lookup`.

        `lookup` is a StringLookup, IntegerLookup or TextVectorization that was made with this vocabulary. The
        rows of its mask and out-of-vocabulary indices, and of tokens that the file lacks, are zero.
        """
        if lookup_in(lookup) is None:
            raise ArgumentError(
                f"`lookup` is a {type(lookup).__name__}. Pass the layer that turns these tokens into indices, "
                "e.g. keras.layers.StringLookup(vocabulary=...): it decides which row a token has."
            )
        if tokens_of(lookup, include_special_tokens=False) != self:
            raise ArgumentError(
                f"Layer {lookup.name!r} has other tokens than this vocabulary. Make it with vocabulary= this one."
            )
        vectors = matrix_for([str(token) for token in self], find_files(path))
        return np.pad(vectors, [(len(special_tokens(lookup)), 0), (0, 0)])
