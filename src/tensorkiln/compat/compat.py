"""TensorFlowOnSpark's `compat`: what differed between versions of TensorFlow."""

import tempfile
from typing import Any

from tensorkiln.storage import Folder

__all__ = ["disable_auto_shard", "export_saved_model", "is_gpu_available"]


def export_saved_model(model: Any, export_dir: str, is_chief: bool = False) -> None:
    """Exports a Keras model from the chief. Every worker calls it, because reading a variable may take them all."""
    from tensorkiln.compat._graph.export import publish_in_place

    with tempfile.TemporaryDirectory() as folder:
        if any(kind.__module__.startswith("keras.") for kind in type(model).__mro__):
            model.export(folder, verbose=False)
        else:
            model.save(folder, save_format="tf")
        if is_chief:
            publish_in_place(Folder(folder).read_all(), Folder(export_dir))


def disable_auto_shard(options: Any) -> None:
    import tensorflow as tf

    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF


def is_gpu_available() -> bool:
    import tensorflow as tf

    return bool(tf.config.list_physical_devices("GPU"))
