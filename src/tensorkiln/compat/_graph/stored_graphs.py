"""Keeps credentials out of the graphs that are stored. An input's URI is a constant of its graph."""

import itertools
import os
import re
from typing import Any

import tensorflow.compat.v1 as tf

from tensorkiln.credentials import STORES, without_credentials

# Any other URI may be a token of a vocabulary, which must stay as it is.
_STORE_URI = re.compile(rf"(?:{STORES})://".encode(), re.IGNORECASE)


def remove_credentials(graph_def: Any) -> Any:
    """Changes the GraphDef in place, and returns it."""
    for node in itertools.chain(graph_def.node, *(each.node_def for each in graph_def.library.function)):
        if node.op == "Const":
            texts = node.attr["value"].tensor.string_val
            for number, text in enumerate(texts):
                if b"://" in text and _STORE_URI.match(text):
                    texts[number] = os.fsencode(without_credentials(os.fsdecode(text)))
    return graph_def


class RedactingSaver(tf.train.Saver):
    """A Saver that leaves credentials out of checkpoints' `.meta` files and of SavedModels."""

    def export_meta_graph(
        self,
        filename: Any = None,
        collection_list: Any = None,
        as_text: bool = False,
        *rest: Any,
        **options: Any,
    ) -> Any:
        stored = super().export_meta_graph(None, collection_list, as_text, *rest, **options)
        remove_credentials(stored.graph_def)
        if filename and options.get("save_debug_info"):  # only TensorFlow writes that file, beside the graph
            super().export_meta_graph(filename, collection_list, as_text, *rest, **options)
        if filename:
            tf.train.write_graph(stored, *os.path.split(os.fspath(filename)), as_text=as_text)
        return stored
