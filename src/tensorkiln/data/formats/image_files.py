"""Reads image files as rows of a path, the encoded image and a class name. Nothing is decoded here."""

import re
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import pyarrow as pa

from tensorkiln.data.columns.nesting import listed
from tensorkiln.errors import DataError
from tensorkiln.storage import InputFile, Paths, find_files, is_hidden

PATH, IMAGE, LABEL = "path", "image", "label"
MOST_BYTES = 64 << 20
FORMATS = "JPEG, PNG, WebP, BMP or GIF"
_MAGIC = re.compile(
    rb"\xff\xd8\xff|\x89PNG\r\n\x1a\n|RIFF.{4}WEBP|GIF8[79]a|BM.{12}[\x0c\x28\x34\x38\x40\x6c\x7c]\0\0\0",
    re.S,
)
_EXTENSION = re.compile(r".*\.(jpe?g|jfif|png|webp|bmp|gif)", re.I | re.S)
# Images for which an export has no decoder.
_OTHER_MAGIC = re.compile(
    rb"(II[*+]\0|MM\0[*+])(?!\0{4})|.{4}ftyp(hei[cx]|m[is]f1|avi[fs])|\0\0\0\x0c(jP  |JXL )|8BPS\0", re.S
)
_OTHER_EXTENSION = re.compile(
    r".*\.(tiff?|hei[cf]|hif|avif|jxl|jp[2xf]|j2[kc]|p[bgpnaf]m|tga|pcx|ico|psd|svgz?|eps|exr|hdr|dds|qoi|dcm"
    r"|dng|cr[23]|nef|arw|orf|raf|rw2)",
    re.I | re.S,
)
# Where tools keep copies and thumbnails.
_TOOLS_FOLDER = re.compile(
    r"__MACOSX|_temporary|\.(git|svn|hg|dvc|cache|ipynb_checkpoints|thumbnails|AppleDouble|Trash.*)", re.S
)
_DOTTED_PREFIX = re.compile(r"([^\W\d_][^.]*)\.\d+(\.|$)")
_ANY_PREFIX = re.compile(r"([^\W\d_].*?)[._ -]\d+(\.|$)")
_BATCH_BYTES = 4 << 20


def is_image(head: bytes) -> bool:
    return bool(_MAGIC.match(head) or _OTHER_MAGIC.match(head))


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


def image_set(paths: Paths, labels: str | None = "auto", skips_corrupt: bool = False) -> ImageSet:
    """Lists the images. One that cannot be used is an error, and even `skips_corrupt` drops no whole class."""
    found, hidden = _listed(paths)
    pictures, strays, problems = [], [], {}
    for file in found:
        # A file named as an image counts as one, so that a broken one is not taken for a stray.
        if _EXTENSION.fullmatch(file.name) or _MAGIC.match(head := file.head(32)):
            if file.size > MOST_BYTES:
                problems[file] = f"has {file.size >> 20:,} MB, and the limit is {MOST_BYTES >> 20}. Shrink it"
        elif _OTHER_EXTENSION.fullmatch(file.name) or _OTHER_MAGIC.match(head):
            problems[file] = f"is not a {FORMATS} file. Convert it"
        else:
            strays += [] if is_hidden(file.name.rpartition("/")[2]) else [file]
            continue
        pictures.append(file)
    for file, problem in () if skips_corrupt else problems.items():
        raise DataError(f'The image {file.shown} {problem}, or pass corrupt="skip" to tk.images.')
    files = [file for file in pictures if file not in problems]
    skipped = sorted(file.shown for file in (*strays, *problems))
    if not files:
        raise DataError(
            f"There is no {FORMATS} image among {listed(skipped or [found[0].shown], 3)}. Check the path."
        )
    names, why_unlabelled = None, None
    try:
        names = None if labels is None else _LABELLERS[labels](files)
    except DataError as error:
        if labels != "auto":
            raise
        why_unlabelled = str(error)
    if names:
        _require_every_class(files, set(names), problems, strays, hidden)
    if skipped:
        total = len(pictures) + len(strays)
        warnings.warn(f"Skipped {len(skipped):,} of {total:,} files: {listed(skipped, 3)}.", stacklevel=3)
    return ImageSet(files, names, why_unlabelled, skipped)


def _listed(paths: Paths) -> tuple[list[InputFile], list[InputFile]]:
    """Lists the files, and apart from them those in hidden folders. A leading `_` hides no folder here."""

    def is_of_a_tool(name: str) -> bool:
        return any(map(_TOOLS_FOLDER.fullmatch, name.split("/")))

    found = find_files(paths, is_of_a_tool)
    if not any("/." in f"/{file.name}" for file in found):
        return found, []
    # A pattern may have asked for such names.
    visible = find_files(paths, lambda name: is_of_a_tool(name) or "/." in f"/{name}")
    return visible, sorted(set(found) - set(visible), key=lambda file: file.name)


def _require_every_class(
    files: Sequence[InputFile],
    classes: set[str],
    problems: Mapping[InputFile, str],
    strays: Sequence[InputFile],
    hidden: Sequence[InputFile],
) -> None:
    """Raises if a file that is left out would have made a class that no other file has."""
    by_folder = classes == set(map(_folder_of, files))
    for file, problem in problems.items():
        prefix = _ANY_PREFIX.match(file.name.rpartition("/")[2])
        is_loose = "/" not in file.name and "/" in files[0].name
        name = (not is_loose and _folder_of(file)) if by_folder else prefix and prefix[1].lower()
        if name and name not in classes:
            raise DataError(f"No image of the class {name!r} can be used: {file.shown} {problem}.")
    for file in strays if by_folder else ():
        if "/" in file.name and _folder_of(file) not in classes and b"\0" in file.head(1024):
            raise DataError(
                f"The folder {_folder_of(file)!r} has no {FORMATS} image, only files such as {file.shown}. "
                "Convert them or, if it is no class, move it away."
            )
    for file in hidden if by_folder else ():
        if file.name.startswith(".") and "/" in file.name and _EXTENSION.fullmatch(file.name):
            raise DataError(
                f"The hidden folder {_folder_of(file)!r} has images, such as {file.shown}. Rename it without "
                "the dot or, if it is no class, move it away."
            )


def _folder_of(file: InputFile) -> str:
    """Returns the first folder below the path that was given or, if there is none, the file's own."""
    return file.name.split("/")[0] if "/" in file.name else file.folder.name


def _by_folder(files: Sequence[InputFile]) -> list[str]:
    loose = [file for file in files if "/" not in file.name]
    if loose and (roots := {f.folder for f in files if "/" in f.name}):
        for file in loose:
            if file.folder in roots:
                raise DataError(f"{file.shown} is in no class folder, as the other images are. Move it.")
    return list(map(_folder_of, files))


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
