"""Reads back what `fit` has put into an export: the trained state, and the transform."""

import contextlib
import json
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tensorkiln.model.inputs import Assemble
from tensorkiln.model.saved_model.manifest import KERAS_STATE, MANIFEST, TOKENS, Manifest, exported_tables
from tensorkiln.model.saved_model.table_files import stored_weights, with_empty_tables
from tensorkiln.model.snapshot import Snapshot, read_tables
from tensorkiln.storage import TemporaryFolder
from tensorkiln.storage.table_rows import StoredRows, TableRows


def exported_state(
    files: TemporaryFolder, opened: Callable[[StoredRows], TableRows] | None = None
) -> Snapshot:
    """`opened` gives access to a sharded table whose rows are not among the files.

    The model is not loaded, since that would fill its lookups' tables too.
    """
    _manifest(files)
    state, tables = json.loads(files[KERAS_STATE].read_bytes()), exported_tables(files)
    numbers = range(len(state["names"]))
    weights: dict[int, Any] = stored_weights(files, [number for number in numbers if number not in tables])
    weights |= {number: opened(rows) if opened else rows for number, rows in tables.items()}
    with np.load(files[TOKENS]) if TOKENS in files else contextlib.nullcontext({}) as tokens:
        return Snapshot(
            state["names"], [weights[number] for number in numbers], read_tables(state["tables"], tokens)
        )


def exported_transform(files: TemporaryFolder) -> Assemble | None:
    manifest, tables = _manifest(files), exported_tables(files)
    if not manifest.recipe.has_transform:
        return None
    loaded = with_empty_tables(files, tables) if tables else files
    root = tf.saved_model.load(str(loaded.path))
    vars(root)["files"] = loaded  # the transform may read the assets

    def assemble(columns: dict[str, Any]) -> list[Any]:
        return root.prepare({argument: columns[name] for name, argument in manifest.arguments.items()})

    return assemble


def _manifest(files: TemporaryFolder) -> Manifest:
    manifest = Manifest.from_bytes(files[MANIFEST].read_bytes(), "given")
    manifest.require_whole(files.path, "the export")
    return manifest
