"""Reads and sets the global settings of Keras and TensorFlow that alter results.

Nothing here imports either: a process that has not imported them has changed none of their settings.
"""

import contextlib
import sys
from collections.abc import Iterator, Mapping
from typing import Any

KerasSettings = Mapping[str, Any]
"""JSON, with the keys of `DEFAULTS`. A setting that is left out stays as each process has it."""
POLICY = "dtype_policy"
OF_MODELS = {"floatx": "float32", "epsilon": 1e-7, "image_data_format": "channels_last", POLICY: "float32"}
_OF_KERNELS = {"op_determinism": False, "tensor_float_32": True}
DEFAULTS = OF_MODELS | _OF_KERNELS
_PLAIN = ("floatx", "epsilon", "image_data_format")


def keras_3() -> Any:
    """Returns Keras 3 if this process has imported it, or else None."""
    keras = sys.modules.get("keras")
    return keras if hasattr(keras, "DTypePolicy") else None


def current() -> dict[str, Any]:
    found = plain_settings() | {POLICY: current_policy()} if keras_3() else {}
    tf = sys.modules.get("tensorflow")
    if tf is not None:
        found["op_determinism"] = _is_deterministic(tf)
        found["tensor_float_32"] = tf.config.experimental.tensor_float_32_execution_enabled()
    return found


def plain_settings() -> dict[str, Any]:
    """Returns Keras's settings without the dtype policy, which stops following floatx once it is read."""
    found = {name: getattr(keras_3().config, name)() for name in _PLAIN}
    return found | {"epsilon": float(found["epsilon"])}


def current_policy() -> Any:
    keras = keras_3()
    policy = keras.config.dtype_policy()
    return policy.name if type(policy) is keras.DTypePolicy else keras.dtype_policies.serialize(policy)


def unusual(settings: KerasSettings, defaults: KerasSettings = OF_MODELS) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if value != defaults.get(name, value)}


def adopt(settings: KerasSettings) -> None:
    """Gives a worker the settings for good."""
    _set({name: settings[name] for name in _PLAIN if name in settings})
    if fixes_policy(settings):
        _set({POLICY: settings[POLICY]})
    experimental = sys.modules["tensorflow"].config.experimental
    if settings.get("op_determinism"):
        experimental.enable_op_determinism()
    if "tensor_float_32" in settings:
        experimental.enable_tensor_float_32_execution(settings["tensor_float_32"])


def fixes_policy(settings: KerasSettings) -> bool:
    """Whether a worker is given the policy. If not, it still follows a `build` that calls set_floatx."""
    return POLICY in settings and (settings[POLICY], settings["floatx"]) != ("float32", "float32")


@contextlib.contextmanager
def using(settings: KerasSettings) -> Iterator[None]:
    """Sets Keras's settings for a block, and then puts this process's back, whatever the block did to them."""
    keras = keras_3()
    plain, policy = plain_settings(), keras.config.dtype_policy()
    try:
        _set(settings)
        yield
    finally:
        _set(plain)
        keras.config.set_dtype_policy(policy)


def _set(settings: KerasSettings) -> None:
    keras = keras_3()
    for name, value in settings.items():
        if name == POLICY:
            keras.config.set_dtype_policy(keras.dtype_policies.get(value))
        elif name in _PLAIN:
            getattr(keras.config, f"set_{name}")(value)


def _is_deterministic(tf: Any) -> bool:
    """Whether op determinism is on. TensorFlow has no public getter, but refuses this call if so."""
    with tf.Graph().as_default():
        try:
            tf.random.Generator.from_non_deterministic_state()
        except RuntimeError:
            return True
    return False
