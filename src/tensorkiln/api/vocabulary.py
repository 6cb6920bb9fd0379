"""`tk.vocabulary`: the tokens of a column, or of a file."""

from collections.abc import Sequence
from typing import Any, Literal

from tensorkiln.arguments import require, require_count
from tensorkiln.data.sources.source import FunctionSource, source_of
from tensorkiln.data.vocabulary.counts import counted_tokens
from tensorkiln.data.vocabulary.files import stored_tokens
from tensorkiln.data.vocabulary.tokens import Vocabulary
from tensorkiln.errors import ArgumentError
from tensorkiln.storage import find_files, is_paths


def vocabulary(
    data: Any,
    column: str | Sequence[str] | None = None,
    *,
    min_count: int = 1,
    max_size: int | None = None,
    dtype: Literal["string", "int64"] | None = None,
) -> Vocabulary:
    """A list of tokens for a Keras lookup layer, without the layer's mask and out-of-vocabulary tokens.

    With `column`, or several, it counts their strings or integers: the most frequent come first, and equally
    frequent ones in ascending order. Without, `data` is the path of a text file or of a Spark output folder
    with one token a line, or of word2vec or GloVe text. Those tokens are strings unless `dtype` is "int64".
    """
    require_count("min_count", min_count)
    require_count("max_size", max_size, optional=True)
    require(dtype in (None, "string", "int64"), "dtype", dtype, '"string" or "int64"')
    limits = int(min_count), None if max_size is None else int(max_size)
    if column is None:
        if not is_paths(data):
            raise ArgumentError(
                f"`data` is a {type(data).__name__}, and no `column` is given. Name the column to count, or "
                "pass the path of a vocabulary file."
            )
        return Vocabulary(stored_tokens(find_files(data), *limits, as_integers=dtype == "int64"))

    names = [column] if isinstance(column, str) else column
    are_names = isinstance(names, list | tuple) and names and all(isinstance(name, str) for name in names)
    require(are_names, "column", column, "a column's name or a list of names")
    source = source_of(data)
    if isinstance(source, FunctionSource):
        raise ArgumentError("`data` is a function, which only workers can call. Pass a table or a path.")
    tokens = counted_tokens(source, list(dict.fromkeys(names)), *limits)
    found = "string" if isinstance(tokens[0], str) else "int64"
    if dtype not in (None, found):
        raise ArgumentError(f"dtype={dtype!r}, but the tokens of {column!r} are {found}. Cast the column.")
    return Vocabulary(tokens)
