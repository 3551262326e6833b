"""How far an array is from the right one."""

from typing import Any

import numpy as np


def relative_error(actual: Any, expected: Any) -> float:
    """The relative L2 error. Infinities and NaNs must match, or it is infinite."""
    wide = np.complex128 if np.iscomplexobj(expected) else np.float64
    a, e = np.asarray(actual, wide), np.asarray(expected, wide)
    finite = np.isfinite(e)
    if not (
        np.isfinite(a[finite]).all() and np.array_equal(a[~finite], e[~finite], equal_nan=True)
    ):
        return np.inf
    difference, size = np.linalg.norm(a[finite] - e[finite]), np.linalg.norm(e[finite])
    return float(difference / size if size else difference)
