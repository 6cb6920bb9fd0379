"""Writes and reads the columns' types and the parts' sizes, which are stored beside the parts.

TensorFlow programs read `folder/*`, and fail on any other file that is not empty. So format 2 keeps its JSON,
compressed, in the names of empty files. Format 1 kept it in the file that now only marks the folder as ours.
"""

import base64
import json
import re
import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pyarrow as pa

from tensorkiln.data.columns.nesting import is_list, listed
from tensorkiln.data.formats.tfrecord.kinds import decimal_type
from tensorkiln.errors import StorageError
from tensorkiln.storage import SUCCESS, Folder, InputFile

NAME = "_tensorkiln.json"
_FORMAT = 2
_PIECE = re.compile(r"_tensorkiln\.(\d+)\.([a-z2-7]+)")
_PIECE_LENGTH = 120  # an encrypted disk allows a name 143 bytes


def describing_names(schema: pa.Schema, sizes: Mapping[str, int]) -> list[str]:
    columns = [{"name": field.name, "type": _to_json(field.type)} for field in schema]
    packed = zlib.compress(json.dumps({"format": _FORMAT, "columns": columns, "parts": sizes}).encode(), 9)
    text = base64.b32encode(packed).decode().rstrip("=").lower()
    starts = range(0, len(text), _PIECE_LENGTH)
    return [
        f"_tensorkiln.{number}.{text[start : start + _PIECE_LENGTH]}" for number, start in enumerate(starts)
    ]


def _from_names(names: Iterable[str]) -> bytes:
    pieces = sorted((int(found[1]), found[2]) for found in map(_PIECE.fullmatch, names) if found)
    text = "".join(piece for _, piece in pieces)
    return zlib.decompress(base64.b32decode(text + "=" * (-len(text) % 8), casefold=True))


def stored_schemas(files: Sequence[InputFile]) -> list[pa.Schema | None]:
    """Returns the schema that each file was written with. Raises if it is of a data set that is not whole."""
    places = [file.folder / file.name for file in files]
    found = {folder: _read(folder) for folder in dict.fromkeys(place.parent for place in places)}
    return [found[place.parent].get(place.name) for place in places]


def _read(folder: Folder) -> dict[str, pa.Schema]:
    if not folder.has(NAME):
        return {}
    remedy = f"Write the data again or, to read what is there with inferred types, remove {NAME}."
    sizes = folder.sizes()
    if SUCCESS not in sizes:
        raise StorageError(f"{folder.shown} has no {SUCCESS}: its writing has not finished. {remedy}")
    try:
        stored = json.loads(folder.read(NAME) if sizes.get(NAME) else _from_names(sizes))
        if stored["format"] > _FORMAT:
            raise StorageError(
                f"{(folder / NAME).shown} has format {stored['format']}, and this release reads up to format "
                f"{_FORMAT}. Upgrade tensorkiln."
            )
        schema = pa.schema([(column["name"], _from_json(column["type"])) for column in stored["columns"]])
        parts = dict(stored["parts"])
    except (ValueError, KeyError, TypeError, zlib.error) as error:
        raise StorageError(
            f"The schema in {folder.shown} is damaged ({error!r}). A copy needs every `_tensorkiln.*` file, "
            f"although they are empty. {remedy}"
        ) from None
    if missing := [name for name in parts if name not in sizes]:
        raise StorageError(f"{folder.shown} has lost {listed(missing, 3)} since it was written. {remedy}")
    for name, size in parts.items():
        if sizes[name] != size:
            raise StorageError(
                f"{(folder / name).shown} was truncated or changed: it ends at offset {sizes[name]}, and was "
                f"written with {size} bytes. {remedy}"
            )
    return dict.fromkeys(parts, schema)


def _to_json(kind: pa.DataType) -> Any:
    if is_list(kind):
        return {"list": _to_json(kind.value_type), "length": getattr(kind, "list_size", None)}
    if pa.types.is_timestamp(kind):
        return {"timestamp": kind.unit, "zone": kind.tz}
    if pa.types.is_decimal(kind):
        return {"decimal": kind.precision, "scale": kind.scale}
    return str(kind)


def _from_json(kind: Any) -> pa.DataType:
    if isinstance(kind, str):
        return pa.type_for_alias(kind)
    if "list" in kind:
        return pa.list_(_from_json(kind["list"]), -1 if kind["length"] is None else kind["length"])
    if "timestamp" in kind:
        return pa.timestamp(kind["timestamp"], kind["zone"])
    return decimal_type(kind["decimal"], kind["scale"])
