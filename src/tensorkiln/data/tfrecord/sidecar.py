"""The file beside the data that holds the types of the columns that we wrote, and the size of every part."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa

from tensorkiln.data.nesting import is_list, listed
from tensorkiln.data.tfrecord.kinds import decimal_type
from tensorkiln.errors import StorageError
from tensorkiln.storage import SUCCESS, Folder, InputFile

NAME = "_tensorkiln.json"
_FORMAT = 1


def describe(schema: pa.Schema, sizes: Mapping[str, int]) -> bytes:
    columns = [{"name": field.name, "type": _to_json(field.type)} for field in schema]
    return json.dumps({"format": _FORMAT, "columns": columns, "parts": sizes}, indent=1).encode()


def stored_schemas(files: Sequence[InputFile]) -> list[pa.Schema | None]:
    """For each file, the schema that it was written with. Raises if it is of a data set that is not whole."""
    places = [file.folder / file.name for file in files]
    found = {folder: _read(folder) for folder in dict.fromkeys(place.parent for place in places)}
    return [found[place.parent].get(place.name) for place in places]


def _read(folder: Folder) -> dict[str, pa.Schema]:
    if not folder.has(NAME):
        return {}
    remedy = f"Write the data again or, to read what is there with inferred types, remove {NAME}."
    try:
        stored = json.loads(folder.read(NAME))
        if stored["format"] != _FORMAT:
            raise StorageError(
                f"{(folder / NAME).shown} has format {stored['format']}, and this release reads format "
                f"{_FORMAT}. Upgrade tensorkiln."
            )
        schema = pa.schema([(column["name"], _from_json(column["type"])) for column in stored["columns"]])
        parts = dict(stored["parts"])
    except (ValueError, KeyError, TypeError) as error:
        raise StorageError(f"{(folder / NAME).shown} is damaged ({error!r}). {remedy}") from None
    sizes = folder.sizes()
    if SUCCESS not in sizes:
        raise StorageError(f"{folder.shown} has no {SUCCESS}: its writing has not finished. {remedy}")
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
