"""`tk.csv`: delimited files as data, with what a plain path leaves to be found out."""

from collections.abc import Iterable
from typing import Literal

from tensorkiln.arguments import require, require_count, require_flag
from tensorkiln.data.formats.delimited import CsvOptions
from tensorkiln.data.sources.source import DelimitedFiles
from tensorkiln.errors import ArgumentError
from tensorkiln.storage import Paths, is_paths


def csv(
    path: Paths,
    *,
    sep: str | None = None,
    decimal: Literal[".", ","] | None = None,
    header: bool = True,
    names: Iterable[str] | None = None,
    skip: int | None = None,
    encoding: str | None = None,
) -> DelimitedFiles:
    """Makes CSV or TSV files into data. What is not given is found out, as for a plain path.

    Args:
        path: A file, a folder, a glob or a list of those.
        sep: The character between fields.
        decimal: The decimal mark, "." or ",". The other may then group thousands.
        header: Whether a row of names stands above the data.
        names: The names of all the columns. They replace the header's, or `column_1` and so on.
        skip: The number of lines above the header or, with no header, above the first row.
        encoding: One of Python's, such as "cp1252". By default UTF-8, UTF-16 and UTF-32 are read.

    Returns:
        Data for `fit`, `evaluate`, `predict`, `run` and `vocabulary`. The files are read at each use.

    Raises:
        TensorkilnError: An argument is not valid.

    Example:
        >>> ratings = tk.csv("u.data", header=False, names=["user", "item", "rating", "time"])
        >>> result = tk.fit(build, ratings, label="rating")
    """
    if not is_paths(path):
        raise ArgumentError(
            f"`path` is a {type(path).__name__}. Pass a file, a folder, a glob or a list of those."
        )
    sep = "\t" if sep == r"\t" else sep
    is_sep = (
        isinstance(sep, str) and len(sep) == 1 and sep.isascii() and not (sep.isalnum() or sep in '"\\\r\n\0')
    )
    require(
        sep is None or is_sep,
        "sep",
        sep,
        'one ASCII character that is no letter, digit or quote, such as ";"',
    )
    require(decimal in (None, ".", ","), "decimal", decimal, '"." or ","')
    require_flag("header", header)
    require_count("skip", skip, least=0, optional=True)
    require(encoding is None or _is_encoding(encoding), "encoding", encoding, 'an encoding such as "cp1252"')
    listed = tuple(names) if isinstance(names, Iterable) and not isinstance(names, str | set) else ()
    are_names = (
        listed and all(isinstance(name, str) and name for name in listed) and len(set(listed)) == len(listed)
    )
    require(names is None or are_names, "names", names, "a list of different names")
    return DelimitedFiles(
        path, CsvOptions(sep, decimal, header, listed or None, skip and int(skip), encoding)
    )


def _is_encoding(name: str) -> bool:
    try:
        b"a".decode(name, "replace")
    except (LookupError, TypeError, ValueError):
        return False
    return True
