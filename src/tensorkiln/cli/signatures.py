"""A SavedModel's signatures, read from its protocol buffer without loading the model."""

from collections.abc import Mapping
from typing import Any

from tensorkiln.errors import ModelError
from tensorkiln.noise import import_tensorflow_quietly
from tensorkiln.storage import Folder


def read_signatures(folder: Folder) -> list[dict[str, Any]]:
    import_tensorflow_quietly()
    from google.protobuf import message, text_format
    from tensorflow.core.protobuf import saved_model_pb2

    saved = saved_model_pb2.SavedModel()
    try:
        if folder.has("saved_model.pb"):
            saved.ParseFromString(folder.read("saved_model.pb"))
        else:
            text_format.Parse(folder.read("saved_model.pbtxt"), saved)
    except (message.DecodeError, text_format.ParseError, UnicodeDecodeError):
        saved.Clear()
    if not saved.meta_graphs:
        raise ModelError(f"The SavedModel {folder.shown} is damaged: it has no graph. Export it again.")
    return [
        {
            "name": name,
            "tags": sorted(graph.meta_info_def.tags),
            "inputs": _tensors(signature.inputs),
            "outputs": _tensors(signature.outputs),
        }
        for graph in saved.meta_graphs
        for name, signature in sorted(graph.signature_def.items())
        if not name.startswith("__saved_model_")  # The loader's own operations.
    ]


def _tensors(infos: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    import tensorflow as tf

    described = {}
    for name, info in sorted(infos.items()):
        encoding = info.WhichOneof("encoding")
        kind, dtype, shape = "sparse" if encoding == "coo_sparse" else "dense", info.dtype, info.tensor_shape
        dimensions = None if shape.unknown_rank else [None if d.size < 0 else d.size for d in shape.dim]
        if encoding == "composite_tensor":  # Such as a ragged tensor, whose values come first.
            parts = info.composite_tensor.components
            kind, dtype, dimensions = "composite", parts[0].dtype if parts else 0, None
        dtype_name = tf.as_dtype(dtype).base_dtype.name if dtype else None
        described[name] = {"dtype": dtype_name, "shape": dimensions, "kind": kind}
    return described
