"""What may happen to a number on its way into another type: a fraction may round, and an id never does.

An id is a whole number that a 64-bit integer could hold, whatever type it arrives in.
"""

import numpy as np

_SIGNIFICANT_BITS = {"bfloat16": 8, "float16": 11, "float32": 24, "float64": 53}
LARGEST_ID = 2.0**64


def exact_up_to(dtype: str) -> int:
    """The float type holds every whole number up to this one."""
    return 1 << _SIGNIFICANT_BITS[dtype]


def rounded_id(values: np.ndarray, narrowed: np.ndarray) -> int | None:
    """The first id among the integers or floats `values` that differs in `narrowed`, their cast to floats."""
    limit = exact_up_to(narrowed.dtype.name)
    if not values.size or (-limit < float(narrowed.min()) and float(narrowed.max()) < limit):
        return None
    wide = narrowed.astype(np.float64, copy=False)
    with np.errstate(invalid="ignore"):
        if values.dtype.kind in "iu":
            beyond = (wide >= float(np.iinfo(values.dtype).max + 1)) | np.isinf(wide)
            changed = beyond | (wide.astype(values.dtype) != values)
        else:
            values = values.astype(np.float64, copy=False)
            changed = (wide != values) & (values == np.floor(values)) & (np.abs(values) <= LARGEST_ID)
    return int(values[changed][0]) if changed.any() else None
