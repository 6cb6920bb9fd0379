"""Writes a session's graph as a SavedModel, and publishes it whole."""

import itertools
import tempfile
import time
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow.compat.v1 as tf

from tensorkiln.compat._graph.mirror import is_within, text_of
from tensorkiln.compat._graph.stored_graphs import RedactingSaver
from tensorkiln.errors import ArgumentError, StorageError
from tensorkiln.noise import quietly
from tensorkiln.storage import Folder, is_saved_model, versions

_PARTS = {
    "saved_model.pb",
    "saved_model.pbtxt",
    "fingerprint.pb",
    "keras_metadata.pb",
    "variables",
    "assets",
    "assets.extra",
}


@quietly()
def signature_of(inputs: Mapping[str, Any], outputs: Mapping[str, Any], method: str = "predict") -> Any:
    def described(tensors: Mapping[str, Any]) -> dict[str, Any]:
        return {
            name: tf.saved_model.build_tensor_info(tf.convert_to_tensor_or_sparse_tensor(tensor))
            for name, tensor in tensors.items()
        }

    name = f"tensorflow/serving/{method}"
    return tf.saved_model.build_signature_def(described(inputs), described(outputs), name)


def saved_model_files(
    session: Any,
    signatures: Mapping[str, Any],
    saver: Any,
    main_op: Any,
    assets: Sequence[Any] | None = None,
    *,
    tags: Sequence[str] = ("serve",),
    as_text: bool = False,
    strip_default_attrs: bool = True,
) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory() as folder:
        builder = tf.saved_model.Builder(folder)
        builder.add_meta_graph_and_variables(
            session,
            list(tags),
            dict(signatures),
            assets_collection=tf.get_collection(tf.GraphKeys.ASSET_FILEPATHS) if assets is None else assets,
            clear_devices=True,
            main_op=main_op,
            strip_default_attrs=strip_default_attrs,
            saver=saver,
        )
        with quietly():  # it would name the temporary folder
            builder.save(as_text)
        return Folder(folder).read_all()


def files_from_a_copy(session: Any, signatures: Mapping[str, Any], tags: Sequence[str]) -> dict[str, bytes]:
    """Exports a copy of the session, whose graph may be finalised and whose variables may be on other nodes."""
    variables = session.graph.get_collection(tf.GraphKeys.GLOBAL_VARIABLES)
    values = dict(zip((each.name for each in variables), session.run(variables), strict=True))
    stored = tf.train.export_meta_graph(graph=session.graph)
    with tf.Graph().as_default(), tf.Session() as copy:
        tf.train.import_meta_graph(stored, clear_devices=True)
        tables = tf.tables_initializer()
        for variable in tf.global_variables():
            copy.run(variable.initializer, {variable.initializer.inputs[1]: values[variable.name]})
        saver = RedactingSaver(tf.global_variables(), allow_empty=True)
        return saved_model_files(copy, signatures, saver, tables, tags=tags)


def publish_version(files: Mapping[str, bytes], base: Folder) -> Folder:
    """Publishes an export named for the time, or for a higher number if the newest version has that already."""
    target = base / str(max([int(time.time()), *(int(name) + 1 for name in versions(base))]))
    _publish(files, target)
    return target


def require_apart(export_dir: Any, model_dir: Any) -> None:
    """Raises unless the export has a folder of its own. Call it before training, so that a bad one costs none."""
    target = Folder(text_of(export_dir))
    if is_within(Folder(text_of(model_dir)), target):
        raise ArgumentError(
            f"`export_dir` and the log folder are both in {target.shown}. Give the export its own."
        )
    require_room(target)


def require_room(target: Folder) -> None:
    names = set(target.names())
    if target.size() is not None or names - _PARTS:
        raise StorageError(
            f"Cannot export to {target.shown}: it holds things that are no SavedModel. Use a folder of its own."
        )
    target.parent.check_writable()


def publish_in_place(files: Mapping[str, bytes], target: Folder) -> None:
    """Publishes an export at `target`. One that is there already is kept beside the new one."""
    require_room(target)
    if old := target.read_all():
        kept = next(
            folder
            for number in itertools.count(1)
            if not (folder := target.parent / f"{target.name}.previous-{number}").exists()
        )
        _publish(old, kept)
        tf.logging.warning(
            "The %s in %s is now in %s.",
            "export" if is_saved_model(kept) else "content",
            target.shown,
            kept.shown,
        )
        for name in sorted(target.names(), key=lambda name: not name.startswith("saved_model")):
            target.remove(name)
    _publish(files, target)


def _publish(files: Mapping[str, bytes], target: Folder) -> None:
    target.publish(files, last=max(files, key=lambda name: name.startswith("saved_model.")))
    tf.logging.info("SavedModel written to: %s", target.shown)
