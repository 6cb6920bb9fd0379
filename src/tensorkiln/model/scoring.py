"""Scores Arrow columns with a SavedModel, in the driver or in a Spark task."""

import functools
import hashlib
import math
import threading
from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa

from tensorkiln.data.convert import ColumnSpec, to_numpy
from tensorkiln.data.nesting import STRING, variable_lists
from tensorkiln.data.profile import ColumnProfile, with_fill_and_pad
from tensorkiln.data.tables import nested
from tensorkiln.errors import DataError, ModelError
from tensorkiln.model.loader import Choice, LoadedModel
from tensorkiln.model.manifest import MANIFEST, SIGNATURE, Manifest, Output
from tensorkiln.model.padding import Arrays, ListScoring, Part
from tensorkiln.model.recipe import Picture
from tensorkiln.storage import Folder, scratch_folder

_VALUES_PER_CALL = 1 << 21
_MOST_ROWS_PER_CALL = 10_000
_MODELS_KEPT = 3
_DEFAULT = Choice()
_loaded: OrderedDict[str, LoadedModel] = OrderedDict()
_loading = threading.Lock()


@dataclass(frozen=True)
class Scorer:
    digest: str
    where: str
    unpack: Callable[[Path], None]
    inputs: Mapping[str, ColumnSpec]
    outputs: Mapping[str, Output]
    batch_size: int | None
    pictures: Mapping[str, Picture]
    """The columns of encoded images."""
    choice: Choice

    @classmethod
    def of(
        cls, files: Mapping[str, bytes], where: str, batch_size: int | None, choice: Choice = _DEFAULT
    ) -> "Scorer":
        digest = hashlib.sha256(repr(choice).encode())
        for name in sorted(files):
            digest.update(name.encode())
            digest.update(files[name])
        unpack = functools.partial(_write, files)
        if MANIFEST in files and choice in (_DEFAULT, Choice(SIGNATURE)):
            manifest = Manifest.from_bytes(files[MANIFEST], where)
            inputs = {manifest.arguments[name]: spec for name, spec in manifest.recipe.given.items()}
            outputs, pictures = manifest.outputs, manifest.recipe.pictures
        else:
            model = _load(digest.hexdigest(), where, unpack, choice)
            specs = (
                ColumnSpec(name, each.dtype, each.shape, allow_nan=True)
                for name, each in model.inputs.items()
            )
            inputs, outputs = {spec.column: with_fill_and_pad(spec, {}, {}) for spec in specs}, model.outputs
            pictures = {}
        return cls(digest.hexdigest(), where, unpack, inputs, outputs, batch_size, pictures, choice)

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(spec.column for spec in self.inputs.values()))

    @property
    def schema(self) -> pa.Schema:
        """The columns that scoring adds."""
        fields = []
        for name, output in self.outputs.items():
            kind = _value_type(output.dtype)
            for _ in () if output.shape == (1,) else output.shape:
                kind = pa.list_(kind)
            fields.append(pa.field("prediction" if len(self.outputs) == 1 else name, kind))
        return pa.schema(fields)

    def score(self, rows: pa.RecordBatch) -> list[pa.Array]:
        """The added columns for these rows."""
        if not rows.num_rows:
            return [pa.array([], field.type) for field in self.schema]
        model = functools.partial(_checked_call, _load(self.digest, self.where, self.unpack, self.choice))
        step = self.batch_size or self._rows_per_call(rows)
        if any(spec.varies for spec in self.inputs.values()):
            used = rows.select(self.columns)
            return self._in_order(list(ListScoring(model, self.inputs, self.outputs, used, step).parts()))
        pieces: dict[str, list[pa.Array]] = {name: [] for name in self.outputs}
        for first in range(0, rows.num_rows, step):
            batch = rows.slice(first, step)
            results = model({name: to_numpy(batch[spec.column], spec) for name, spec in self.inputs.items()})
            for name, output in self.outputs.items():
                pieces[name].append(_to_column(results[name], output, name))
        return [pa.concat_arrays(arrays) for arrays in pieces.values()]

    def _in_order(self, parts: list[Part]) -> list[pa.Array]:
        places = np.argsort(np.concatenate([numbers for numbers, _ in parts]))
        columns = []
        for name, output in self.outputs.items():
            values, levels = zip(*(trimmed[name] for _, trimmed in parts), strict=True)
            column = _flat(np.concatenate(values), output, name)
            for lengths in [] if output.shape == (1,) else reversed(list(zip(*levels, strict=True))):
                offsets = np.concatenate([[0], *lengths]).cumsum()
                column = pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), column)
            columns.append(column.take(places))
        return columns

    def _rows_per_call(self, rows: pa.RecordBatch) -> int:
        values = sum(math.prod(size or 1 for size in output.shape) for output in self.outputs.values())
        values += sum(map(math.prod, self.pictures.values()))
        for spec in self.inputs.values():
            if spec.varies or spec.dtype == STRING:
                profile = ColumnProfile.of(rows[spec.column])
                # What a model makes of each token or byte is far larger than the token.
                values += 64 * max(profile.padded_size, profile.size // (8 * rows.num_rows))
            else:
                values += math.prod(size or 1 for size in spec.shape)
        return max(1, min(_MOST_ROWS_PER_CALL, _VALUES_PER_CALL // values))


def _load(digest: str, where: str, unpack: Callable[[Path], None], choice: Choice) -> LoadedModel:
    """A process loads each model once."""
    with _loading:
        if digest not in _loaded:
            folder = scratch_folder()
            unpack(folder)
            _loaded[digest] = LoadedModel(folder, where, choice)
            if len(_loaded) > _MODELS_KEPT:
                _loaded.popitem(last=False)
        _loaded.move_to_end(digest)
        return _loaded[digest]


def _checked_call(model: LoadedModel, inputs: Arrays) -> Arrays:
    results, count = model(inputs), len(next(iter(inputs.values())))
    for name, values in results.items():
        if len(values) != count:
            raise ModelError(f"Output {name!r} has {len(values)} rows for {count} inputs.")
    return results


def _write(files: Mapping[str, bytes], folder: Path) -> None:
    for name, content in files.items():
        Folder(folder).write(name, content)


def _value_type(dtype: str) -> pa.DataType:
    if dtype == STRING:
        return pa.string()
    widened = {"uint8": "int16", "float16": "float32", "bfloat16": "float32"}
    return pa.from_numpy_dtype(np.dtype(widened.get(dtype, "int64" if dtype.startswith("uint") else dtype)))


def _flat(values: np.ndarray, output: Output, name: str) -> pa.Array:
    kind = _value_type(output.dtype)
    try:
        return pa.array(values.reshape(-1).astype(kind.to_pandas_dtype(), copy=False)).cast(kind)
    except pa.ArrowInvalid:
        raise DataError(
            f"Output {name!r} holds bytes that are not UTF-8. Encode them, e.g. as base64."
        ) from None


def _to_column(values: np.ndarray, output: Output, name: str) -> pa.Array:
    flat = _flat(values, output, name)
    column = flat if output.shape == (1,) else nested(flat, values.shape)
    return column.cast(variable_lists(column.type))
