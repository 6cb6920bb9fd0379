"""TensorFlow 1: `tf.compat.v1` with its old behaviour, and the parts that were removed.

Importing it switches this process to graphs. The `tensorflow` module itself is left as it is.
"""

import importlib.util
import os
from typing import Any

from tensorkiln.noise import import_tensorflow_quietly
from tensorkiln.noise import quietly as _quietly

_HAS_LEGACY_KERAS = importlib.util.find_spec("tf_keras") is not None
# A worker of tk.fit may import the user's module, and with it this one, only to unpickle a function.
_SWITCHES = os.environ.get("TENSORKILN_KERAS_3") != "1"
if _HAS_LEGACY_KERAS and _SWITCHES:
    os.environ["TF_USE_LEGACY_KERAS"] = "1"
import_tensorflow_quietly()

import tensorflow.compat.v1 as _tf  # noqa: E402

from tensorkiln.compat.tf1.names import namespaces as _namespaces  # noqa: E402

if _SWITCHES:
    with _quietly():
        _tf.disable_v2_behavior()
globals().update(_namespaces(_HAS_LEGACY_KERAS))
__version__ = _tf.__version__


def __getattr__(name: str) -> Any:
    return getattr(_tf, name)


def __dir__() -> list[str]:
    return sorted({*dir(_tf), *globals()})
