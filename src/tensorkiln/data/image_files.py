"""Image files as rows of a path, the encoded image and a class name. Nothing is decoded here."""

import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import pyarrow as pa

from tensorkiln.data.nesting import listed
from tensorkiln.errors import DataError
from tensorkiln.storage import InputFile

PATH, IMAGE, LABEL = "path", "image", "label"
MOST_BYTES = 64 << 20
_MAGIC = re.compile(
    rb"\xff\xd8\xff|\x89PNG\r\n\x1a\n|GIF8[79]a|BM.{12}[\x0c\x28\x34\x38\x40\x6c\x7c]\0\0\0", re.S
)
_EXTENSION = re.compile(r".*\.(jpe?g|jfif|png|bmp|gif)", re.I | re.S)
_DOTTED_PREFIX = re.compile(r"([^\W\d_][^.]*)\.\d+(\.|$)")
_ANY_PREFIX = re.compile(r"([^\W\d_].*?)[._ -]\d+(\.|$)")
_BATCH_BYTES = 4 << 20


def is_image(head: bytes) -> bool:
    return _MAGIC.match(head) is not None


def in_class_order(names: Iterable[str]) -> tuple[str, ...]:
    distinct = sorted(set(names))
    return tuple(sorted(distinct, key=int) if all(map(str.isdecimal, distinct)) else distinct)


@dataclass(frozen=True)
class ImageSet:
    files: Sequence[InputFile]
    labels: Sequence[str] | None
    why_unlabelled: str | None = None
    """Set if labels were looked for in vain."""
    skipped: Sequence[str] = ()

    @property
    def schema(self) -> pa.Schema:
        labels = [(LABEL, pa.large_string())] if self.labels else []
        return pa.schema([(PATH, pa.large_string()), (IMAGE, pa.large_binary()), *labels])

    @property
    def size(self) -> int:
        return len(self.files)  # Decoded, they all have one size.

    def pieces(self, count: int) -> list["ImageSet"]:
        step = min(64, -(-len(self.files) // count))
        return [
            ImageSet(self.files[first : first + step], self.labels and self.labels[first : first + step])
            for first in range(0, len(self.files), step)
        ]

    def read(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        rows, size = [], 0
        for number, file in enumerate(self.files):
            content = file.head(file.size) if IMAGE in columns else b""
            path = file.shown.encode(errors="backslashreplace").decode()
            rows.append({PATH: path, IMAGE: content, LABEL: self.labels and self.labels[number]})
            size += len(content)
            if size > _BATCH_BYTES or number + 1 == len(self.files):
                yield pa.RecordBatch.from_pylist(rows, self.schema).select(columns)
                rows, size = [], 0


def image_set(
    found: Sequence[InputFile], labels: str | None = "auto", skips_corrupt: bool = False
) -> ImageSet:
    """A file named as an image counts as one, so that a broken one is not taken for a stray."""
    files, skipped = [], []
    for file in found:
        if not (_EXTENSION.fullmatch(file.name) or is_image(file.head(32))):
            skipped.append(file.shown)
        elif file.size <= MOST_BYTES:
            files.append(file)
        elif skips_corrupt:
            skipped.append(file.shown)
        else:
            raise DataError(
                f"The image {file.shown} has {file.size >> 20:,} MB, and the limit is {MOST_BYTES >> 20}. "
                'Shrink it, or pass corrupt="skip" to tk.images.'
            )
    if not files:
        raise DataError(
            f"There is no JPEG, PNG, BMP or GIF image among {listed(skipped, 3)}. Check the path."
        )
    if skipped:
        warnings.warn(
            f"Skipped {len(skipped):,} of {len(found):,} files: {listed(skipped, 3)}.", stacklevel=3
        )
    try:
        names = None if labels is None else _LABELLERS[labels](files)
    except DataError as error:
        if labels != "auto":
            raise
        return ImageSet(files, None, str(error), skipped)
    return ImageSet(files, names, None, skipped)


def _by_folder(files: Sequence[InputFile]) -> list[str]:
    """The first folder below the path that was given or, if there is none, the file's own."""
    loose = [file for file in files if "/" not in file.name]
    if loose and (roots := {f.folder for f in files if "/" in f.name}):
        for file in loose:
            if file.folder in roots:
                raise DataError(f"{file.shown} is in no class folder, as the other images are. Move it.")
    return [file.name.split("/")[0] if "/" in file.name else file.folder.name for file in files]


def _by_prefix(files: Sequence[InputFile], pattern: re.Pattern[str] = _ANY_PREFIX) -> list[str]:
    names = []
    for file in files:
        if not (found := pattern.match(file.name.rpartition("/")[2])):
            raise DataError(
                f"{file.shown} is not named for a class, as cat.12.jpg is. Rename it, or sort the images into "
                "a folder for each class."
            )
        names.append(found[1].lower())
    return names


def _by_either(files: Sequence[InputFile]) -> list[str]:
    has_folders = any("/" in file.name for file in files) or len({file.folder for file in files}) > 1
    try:
        prefixes = _by_prefix(files, _DOTTED_PREFIX)
    except DataError:
        if not has_folders:
            raise
        prefixes = []
    if not has_folders or (len(set(prefixes)) > 1 and len({(f.folder / f.name).parent for f in files}) == 1):
        return prefixes
    folders = _by_folder(files)
    choice = 'Pass labels="folders" or labels="prefix" to tk.images, or name one part, such as train/.'
    if len(set(prefixes)) > 1 and not len(set(zip(folders, prefixes, strict=True))) == len(
        set(folders)
    ) == len(set(prefixes)):
        raise DataError(
            f"The classes could be the folders {listed(in_class_order(folders), 4)} or the prefixes "
            f"{listed(in_class_order(prefixes), 4)}. {choice}"
        )
    for file in files:
        if file.name.count("/") > 1:
            raise DataError(f"The class of {file.shown} could be any of its folders. {choice}")
    return folders


_LABELLERS = {"auto": _by_either, "folders": _by_folder, "prefix": _by_prefix}
