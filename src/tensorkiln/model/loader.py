"""Loads any SavedModel, and calls its signature."""

import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tensorkiln.data.nesting import listed
from tensorkiln.errors import DataError, ModelError
from tensorkiln.model.manifest import SIGNATURE, Output
from tensorkiln.noise import import_tensorflow_quietly

Arrays = Mapping[str, np.ndarray]


class Choice(NamedTuple):
    signature: str | None = None
    """None: the default one, or the only one."""
    tags: tuple[str, ...] = ("serve",)


class _Signature(NamedTuple):
    inputs: Mapping[str, Any]
    outputs: Mapping[str, Any]
    call: Callable[[Arrays], dict[str, np.ndarray]]


class LoadedModel:
    def __init__(self, folder: Path, where: str, choice: Choice) -> None:
        """Takes over `folder`, a private copy of the model at `where`."""
        import_tensorflow_quietly()
        import tensorflow as tf

        try:
            # Only a session loads every TensorFlow 1 model, and only one works once eager execution is off.
            is_modern = tf.executing_eagerly() and _has_objects(folder)
            self._signature = (_in_functions if is_modern else _in_a_session)(folder, where, choice)
        except ModelError:
            raise
        except Exception as error:
            raise ModelError(f"TensorFlow cannot load the SavedModel {where}: {error}") from error
        finally:
            shutil.rmtree(folder / "variables", ignore_errors=True)
        self._refusal = tf.errors.InvalidArgumentError
        self.inputs, self.outputs = (
            {name: _rows_of(tensor, name, where) for name, tensor in sorted(group.items())}
            for group in self._signature[:2]
        )

    def __call__(self, inputs: Arrays) -> dict[str, np.ndarray]:
        try:
            results = self._signature.call(inputs)
        except self._refusal as error:
            shapes = {name: values.shape[1:] for name, values in inputs.items()}
            raise DataError(
                f"The model cannot score rows with the shapes {shapes}. Check their values and lengths. "
                f"TensorFlow says: {error.message.strip()[-600:]}"
            ) from error
        for name, values in results.items():
            if np.ndim(values) != 1 + len(self.outputs[name].shape):
                raise ModelError(
                    f"Output {name!r} has shape {np.shape(values)}, which its signature does not state. "
                    "Export it with a known shape."
                )
        return results


def _rows_of(tensor: Any, name: str, where: str) -> Output:
    """A tensor of unknown rank, as old programs declare them, is taken for one value a row."""
    if tensor.shape.rank is None:
        return Output(tensor.dtype.base_dtype.name, ())
    shape = tensor.shape.as_list()
    if shape[:1] != [None]:
        raise ModelError(
            f"{name!r} of the SavedModel {where} has shape {tensor.shape}, so it cannot take any number "
            "of rows. Export it with None as the first axis."
        )
    return Output(tensor.dtype.base_dtype.name, tuple(shape[1:]))


def _chosen(signatures: Mapping[str, Any], where: str, wanted: str | None) -> Any:
    names = [name for name in signatures if not name.startswith("__saved_model")]
    name = wanted or (names[0] if len(names) == 1 else SIGNATURE)
    if name not in names:
        raise ModelError(
            f"The SavedModel {where} has no signature {name!r}; it has {listed(names)}. Export it with one."
        )
    return signatures[name]


def _has_objects(folder: Path) -> bool:
    """Whether TensorFlow 2's `tf.saved_model.save` wrote it."""
    import tensorflow as tf

    prefix = folder / "variables" / "variables"
    return prefix.with_suffix(".index").exists() and tf.train.load_checkpoint(str(prefix)).has_tensor(
        "_CHECKPOINTABLE_OBJECT_GRAPH"
    )


def _in_functions(folder: Path, where: str, choice: Choice) -> _Signature:
    import tensorflow as tf

    root = tf.saved_model.load(str(folder), tags=list(choice.tags))
    function = _chosen(root.signatures, where, choice.signature)
    inputs = function.structured_input_signature[1]

    def call(
        arrays: Arrays, owner: Any = root
    ) -> dict[str, np.ndarray]:  # the owner keeps the variables alive
        tensors = {name: tf.convert_to_tensor(values, inputs[name].dtype) for name, values in arrays.items()}
        return {name: tensor.numpy() for name, tensor in function(**tensors).items()}

    return _Signature(inputs, function.structured_outputs, call)


def _in_a_session(folder: Path, where: str, choice: Choice) -> _Signature:
    import tensorflow.compat.v1 as tf

    session = tf.Session(graph=tf.Graph())
    with session.graph.as_default():
        signature = _chosen(
            tf.saved_model.loader.load(session, list(choice.tags), str(folder)).signature_def,
            where,
            choice.signature,
        )
    inputs, outputs = (
        {name: session.graph.get_tensor_by_name(described.name) for name, described in group.items()}
        for group in (signature.inputs, signature.outputs)
    )
    return _Signature(
        inputs,
        outputs,
        lambda arrays: session.run(outputs, {inputs[name]: each for name, each in arrays.items()}),
    )
