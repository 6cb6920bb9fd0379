"""Adds to an error what a file reader knows about the columns that it names."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from tensorkiln.data.sources.files import FileSource
from tensorkiln.errors import TensorkilnError


@contextmanager
def with_remarks(sources: Iterable[object]) -> Iterator[None]:
    try:
        yield
    except TensorkilnError as error:
        remarks = {
            name: f" Column {name!r} was read as text, because {remark}."
            for source in sources
            if isinstance(source, FileSource)
            for name, remark in source.remarks.items()
            if repr(name) in str(error)
        }
        if remarks:
            error.args = (str(error) + "".join(remarks.values()),)
        raise
