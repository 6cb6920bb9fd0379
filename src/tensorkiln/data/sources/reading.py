"""Tells a worker how to read a data set's images and zero-padded integers."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from tensorkiln.data.formats.delimited import DelimitedSet
from tensorkiln.data.formats.image_files import IMAGE, PATH, in_class_order
from tensorkiln.data.sources.files import FileSource, image_set_of
from tensorkiln.errors import ArgumentError


@dataclass(frozen=True)
class Reading:
    image: str | None = None
    """The column of encoded images."""
    size: tuple[int, int] | None = None
    channels: int | None = None
    """With `size`: None leaves it to the model's input."""
    skips_corrupt: bool = False
    digits: Mapping[str, int] = field(default_factory=dict)
    """A text file's integer columns, and the width to which zeros pad them: a model may want them as text."""

    def require_like(self, pictures: Mapping[str, tuple[int, int, int]]) -> None:
        """Raises if this asks for other images than the model was trained on."""
        if self.image and (picture := pictures.get(self.image)):
            if (self.size or picture[:2], self.channels or picture[2]) != (picture[:2], picture[2]):
                raise ArgumentError(
                    f"The model takes images of size={picture[:2]} and channels={picture[2]}, but tk.images was "
                    f"given size={self.size} and channels={self.channels}. Leave those out."
                )
        elif self.size or self.channels:
            raise ArgumentError(
                f"The model was not trained on images in a column {self.image!r}, so tk.images cannot shape them. "
                "Leave out `size` and `channels` if it decodes them itself."
            )

    def with_path(self, wanted: list[str], columns: list[str]) -> list[str]:
        """Adds the path column to those wanted, so that a corrupt image can be named."""
        return list(dict.fromkeys([*wanted, PATH])) if self.image and PATH in columns else wanted


class Images:
    """Images as data, which `tk.images` returns."""

    classes: list[str]
    """The class names of files, in the order of their numbers. Empty without labels."""
    skipped: list[str]
    """The files that were left out on listing."""

    def __init__(self, rows: Any, reading: Reading) -> None:
        self._rows, self._reading = rows, reading
        files = image_set_of(rows)
        self.classes = list(in_class_order(files.labels or ())) if files else []
        self.skipped = list(files.skipped) if files else []

    def __repr__(self) -> str:
        files = image_set_of(self._rows)
        what = (
            f"{len(files.files):,} files, classes={self.classes}"
            if files
            else f"column={self._reading.image!r}"
        )
        return f"Images({what}, size={self._reading.size})"


def rows_of(data: Any) -> Any:
    return data._rows if isinstance(data, Images) else data


def reading_of(data: Any, source: object) -> Reading:
    if isinstance(data, Images):
        return data._reading
    if isinstance(source, FileSource) and isinstance(source.files, DelimitedSet):
        return Reading(digits=source.files.digits)
    return Reading(IMAGE if image_set_of(source) else None)
