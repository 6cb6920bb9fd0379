"""The names under which an export gives a model's outputs."""

from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf

from tensorkiln.errors import ModelError

WITHOUT_EXPORT = "To train it all the same, pass export=False."


def output_names(model: Any) -> list[str]:
    """A name of its own for each output of a functional model."""
    return _distinct(list(model.output_names))


def named_outputs(model: Any, outputs: Any) -> dict[str, Any]:
    flat = keras.tree.flatten(outputs)
    if len(flat) == 1 and not isinstance(outputs, Mapping):
        names = ["prediction"]
    elif isinstance(model, keras.Function) and not isinstance(outputs, Mapping):
        names = list(model.output_names)
    else:
        paths = [path for path, _ in keras.tree.flatten_with_path(outputs)]
        names = ["_".join(map(str, ("output", *p) if isinstance(p[0], int) else p)) for p in paths]
    named = {}
    for name, tensor in zip(_distinct(names), flat, strict=True):
        if isinstance(tensor, tf.RaggedTensor):
            tensor = tensor.to_tensor()
        if not isinstance(tensor, tf.Tensor) or not tensor.shape.rank:
            raise ModelError(f"Output {name!r} is not a dense tensor with a row axis. {WITHOUT_EXPORT}")
        # Spark and pandas have no half-precision numbers.
        named[name] = tf.cast(tensor, tf.float32) if tensor.dtype in (tf.float16, tf.bfloat16) else tensor
    return named


def _distinct(names: list[str]) -> list[str]:
    """Numbers all of them if one layer or nested model gave several."""
    return names if len(set(names)) == len(names) else [f"{name}_{n}" for n, name in enumerate(names)]
