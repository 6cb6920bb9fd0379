"""Names NumPy's types for checkpoints and messages between nodes."""

import numpy as np

_EXTENDED = "ml_dtypes."


def dtype_name(dtype: np.dtype, kinds: str) -> str | None:
    """Returns the type's name if it is of one of NumPy's `kinds`, or is bfloat16 or its kin. Else None."""
    if dtype.type.__module__ == "ml_dtypes":
        return _EXTENDED + dtype.name
    return dtype.str if dtype.kind in kinds else None


def dtype_named(name: str) -> np.dtype:
    if name.startswith(_EXTENDED):
        import ml_dtypes  # Installed with Keras.

        return np.dtype(getattr(ml_dtypes, name.removeprefix(_EXTENDED)))
    return np.dtype(name)
