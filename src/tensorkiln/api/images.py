"""`tk.images`: image files, or a column of encoded images, as data."""

from collections.abc import Sequence
from typing import Any, Literal

from tensorkiln.arguments import require, require_count
from tensorkiln.data.columns.profile import require_column
from tensorkiln.data.formats.image_files import IMAGE, image_set
from tensorkiln.data.sources.files import FileSource
from tensorkiln.data.sources.reading import Images, Reading
from tensorkiln.data.sources.source import FunctionSource, source_of
from tensorkiln.errors import ArgumentError
from tensorkiln.storage import is_paths


def images(
    path: Any,
    size: int | Sequence[int] | None = None,
    *,
    channels: Literal[1, 3] | None = None,
    labels: Literal["auto", "folders", "prefix"] | None = "auto",
    corrupt: Literal["raise", "skip"] = "raise",
    column: str | None = None,
) -> Images:
    """Makes image files, or a column of encoded images, into data.

    Images reach the model as float32 from 0 to 255, in the shape (height, width, channels). They are as a
    viewer shows them: turned by their EXIF orientation, with transparency on white.

    Args:
        path: A folder, a glob or a list of those. With `column`, a DataFrame, a table or files of rows.
        size: The pixels of a side, or (height, width). By default that of the model's input.
        channels: 1 or 3. By default those of the model's input.
        labels: Where a file's class is named: "folders" for cat/12.jpg, "prefix" for cat.12.jpg, "auto" for
            either, or None for no labels.
        corrupt: Whether to "raise" at an image that cannot be used, or to "skip" it.
        column: The binary column that holds the encoded images.

    Returns:
        Data for `fit`, `evaluate`, `predict` and `run`. Its `classes` are the class names in the order of
        their numbers, and `skipped` lists the files that were left out.

    Raises:
        TensorkilnError: An argument is not valid, no image or no such column is found, or an image has a
            format that cannot be decoded.

    Example:
        >>> pets = tk.images("pets/train", size=128)
        >>> result = tk.fit(build, pets, epochs=5)
    """
    sides = [size, size] if not isinstance(size, Sequence) else list(size)
    require(len(sides) == 2, "size", size, "a number of pixels, or (height, width)")
    for side in () if size is None else sides:
        require_count("size", side)
    require(channels in (1, 3, None), "channels", channels, "1 or 3")
    require(labels in ("auto", "folders", "prefix", None), "labels", labels, '"folders", "prefix" or None')
    require(corrupt in ("raise", "skip"), "corrupt", corrupt, '"raise" or "skip"')
    shape = None if size is None else (int(sides[0] or 0), int(sides[1] or 0))
    reading = Reading(column or IMAGE, shape, channels, corrupt == "skip")
    if column is None:
        if not is_paths(path):
            raise ArgumentError(
                f"`path` is a {type(path).__name__}. Pass a folder, or say which column holds the encoded "
                'images: column="content" for Spark\'s binaryFile.'
            )
        return Images(FileSource.of(image_set(path, labels, reading.skips_corrupt)), reading)
    if labels != "auto":
        raise ArgumentError("`labels` is for image files. With `column`, pass the label's column to tk.fit.")
    source = source_of(path, "path")
    if isinstance(source, FunctionSource):
        raise ArgumentError("`path` is a function. Decode the images in its tf.data.Dataset.")
    require_column(column, source.columns, source.unusable)
    return Images(source if isinstance(source, FileSource) else path, reading)
