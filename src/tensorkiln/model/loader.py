"""Loads any SavedModel, and calls its signature."""

import shutil
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from tensorkiln.data.nesting import listed
from tensorkiln.errors import DataError, ModelError
from tensorkiln.model.manifest import SIGNATURE, Output
from tensorkiln.noise import import_tensorflow_quietly


class LoadedModel:
    def __init__(self, folder: Path, where: str) -> None:
        """Takes over `folder`, a private copy of the model at `where`."""
        import_tensorflow_quietly()
        import tensorflow as tf

        try:
            self._root = tf.saved_model.load(str(folder), tags=["serve"])
        except Exception as error:
            raise ModelError(f"TensorFlow cannot load the SavedModel {where}: {error}") from error
        finally:
            shutil.rmtree(folder / "variables", ignore_errors=True)
        signatures = dict(self._root.signatures)
        if SIGNATURE not in signatures and len(signatures) != 1:
            raise ModelError(
                f"The SavedModel {where} has no signature {SIGNATURE!r}; it has {listed(signatures)}. "
                "Export it with one."
            )
        self._signature = signatures.get(SIGNATURE) or next(iter(signatures.values()))
        self._constant, self._refusal = tf.convert_to_tensor, tf.errors.InvalidArgumentError
        inputs, outputs = self._signature.structured_input_signature[1], self._signature.structured_outputs
        for name, tensor in (inputs | outputs).items():
            if not tensor.shape.rank or tensor.shape[0] is not None:
                raise ModelError(
                    f"{name!r} of the SavedModel {where} has shape {tensor.shape}, so it cannot take any number "
                    "of rows. Export it with None as the first axis."
                )
        self.inputs, self.outputs = (
            {
                name: Output(tensor.dtype.name, tuple(tensor.shape[1:]))
                for name, tensor in sorted(group.items())
            }
            for group in (inputs, outputs)
        )

    def __call__(self, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        tensors = {name: self._constant(values, self.inputs[name].dtype) for name, values in inputs.items()}
        try:
            return {name: tensor.numpy() for name, tensor in self._signature(**tensors).items()}
        except self._refusal as error:
            shapes = {name: values.shape[1:] for name, values in inputs.items()}
            raise DataError(
                f"The model cannot score rows with the shapes {shapes}. Check their values and lengths. "
                f"TensorFlow says: {error.message.strip()[-600:]}"
            ) from error
