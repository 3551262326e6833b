"""Compares columns through summaries of their results, so that no reference has to be compiled."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..method import GRADIENT_TOLERANCE, LOSS_TOLERANCE
from .workloads import CONFIGS, FLOAT8_COLUMNS, TORCHAO_COLUMNS, TUNED_COLUMNS

SAMPLES = 2048  # From each parameter.
# The norm's is for the worst parameter, whose gradient may be small and mostly rounding.
TOLERANCES = {"loss_error": LOSS_TOLERANCE, "norm_error": 0.2, "gradient_error": GRADIENT_TOLERANCE}
# At a random start, torchao's float8 gradient of a 12-layer Llama is some 20% off.
IN_FLOAT8 = (*FLOAT8_COLUMNS, *TORCHAO_COLUMNS)
FLOAT8_TOLERANCES = TOLERANCES | {"gradient_error": 0.4}
# A column is compared with the first of these that ran.
REFERENCES = {
    "O2": ("torch.compile", "cudnn"),
    "cudnn": ("torch.compile",),
    "O2-attention": ("torch-attention",),
    "O2-adamw": ("torch-adamw",),
    **dict.fromkeys(TUNED_COLUMNS, ("torch.compile", "O2")),
    **dict.fromkeys(IN_FLOAT8, ("O2", "torch.compile")),
}


def excerpts(gradient: Mapping[str, Any]) -> dict[str, Any]:
    """Each float32 array's squared norm, and entries at the same places in every column.

    It runs in either framework, on the device, as a whole gradient takes seconds to fetch.
    """
    rng, found = np.random.default_rng(0), {}
    for name, x in sorted(gradient.items()):
        places = np.unravel_index(rng.integers(math.prod(x.shape), size=SAMPLES), x.shape)
        found[name] = (x * x).sum(), x[places]
    return found


def summary(loss: Any, excerpts: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "loss": float(loss) if loss.ndim == 0 else None,
        "norms": {name: math.sqrt(square) for name, (square, _) in excerpts.items()},
        "samples": [entry for _, entries in excerpts.values() for entry in entries.tolist()],
    }


def _compare(
    ours: dict[str, Any], theirs: dict[str, Any], same_draws: bool, tolerances: Mapping[str, float]
) -> dict[str, Any]:
    def error(a: Any, b: Any) -> float:
        return float(np.linalg.norm(np.subtract(a, b)) / (np.linalg.norm(b) + 1e-30))

    norms = {name: error(norm, theirs["norms"][name]) for name, norm in ours["norms"].items()}
    worst = [*norms][np.argmax([*norms.values()])]  # NumPy takes a NaN for the largest.
    errors = {"norm_error": norms[worst]}
    if ours["loss"] is not None:
        errors["loss_error"] = error(ours["loss"], theirs["loss"])
    if same_draws:
        errors["gradient_error"] = error(ours["samples"], theirs["samples"])
    if all(value <= tolerances[key] for key, value in errors.items()):
        return errors
    found = ", ".join(f"{key} {value:.2g}" for key, value in errors.items())
    return {**errors, "failure": f"the results differ: {found}; the worst norm is that of {worst}"}


def _is_finite(summary: dict[str, Any]) -> bool:
    return bool(np.isfinite([summary["loss"] or 0, *summary["norms"].values()]).all())


def checked(rows: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """The rows with errors in place of their summaries, and a failure where those are too large."""
    sound = {
        (row["workload"], row["column"]): row["summary"]
        for row in rows
        if "summary" in row and _is_finite(row["summary"])
    }

    def judge(row: dict[str, Any]) -> dict[str, Any]:
        row, name, column = dict(row), row["workload"], row["column"]
        if (ours := row.pop("summary", None)) is None:
            return row
        if (name, column) not in sound:
            return {**row, "failure": "its loss or gradient is not finite"}
        row |= {} if ours["loss"] is None else {"loss": ours["loss"]}
        for other in REFERENCES.get(column, ()):
            if theirs := sound.get((name, other)):
                tolerances = FLOAT8_TOLERANCES if column in IN_FLOAT8 else TOLERANCES
                errors = _compare(ours, theirs, not CONFIGS[name].dropout, tolerances)
                return {**row, "against": other, **errors}
        return row

    return [judge(row) for row in rows]
