"""Makes a SavedModel from a stored graph and the names of its tensors."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tensorflow.compat.v1 as tf

from tensorkiln.compat._graph.export import saved_model_files, signature_of
from tensorkiln.compat._graph.mirror import latest_checkpoint, local_checkpoint
from tensorkiln.errors import ArgumentError
from tensorkiln.storage import Folder


def export_by_names(
    saved: Path | None,
    tags: Sequence[str],
    model_dir: Any,
    inputs: Sequence[str],
    outputs: Sequence[str],
) -> dict[str, bytes]:
    """Exports named tensors of a SavedModel's folder or, with none, of the newest checkpoint and its graph."""
    with tf.Graph().as_default() as graph, tf.Session() as session:
        if saved is not None:
            default = tf.saved_model.loader.load(session, list(tags), str(saved)).signature_def.get(
                "serving_default"
            )
        elif checkpoint := latest_checkpoint(model_dir):
            default, place = None, Folder(checkpoint)
            meta = tf.MetaGraphDef.FromString(place.parent.read(f"{place.name}.meta"))
            tf.train.import_meta_graph(meta, clear_devices=True).restore(
                session, local_checkpoint(checkpoint)
            )
        else:
            raise ArgumentError(f"There is no checkpoint in {Folder(model_dir).shown}. Train first.")

        def tensors(names: Sequence[str], side: str) -> dict[str, Any]:
            known = getattr(default, side, {})
            try:
                return {
                    n: graph.get_tensor_by_name(known[n].name if n in known else n if ":" in n else f"{n}:0")
                    for n in names
                }
            except KeyError as error:
                raise ArgumentError(
                    f"{error.args[0]} Map a tensor's name, or set signature_def_key."
                ) from None

        signature = signature_of(tensors(inputs, "inputs"), tensors(outputs, "outputs"))
        for key in ("saved_model_main_op", "legacy_init_op", "saved_model_assets"):
            graph.clear_collection(key)
        saver = tf.train.Saver(allow_empty=True)
        return saved_model_files(session, {"serving_default": signature}, saver, tf.tables_initializer())
