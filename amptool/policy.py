"""The options of `autocast`, checked and frozen."""

import dataclasses
import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np

from . import devices, names, ops

LEVELS = ("O0", "OD", "O1", "O2")

Names = str | Iterable[str]


@dataclasses.dataclass(frozen=True)
class Policy:
    """Everything but the program that a plan depends on."""

    level: str
    dtype: np.dtype[Any]
    custom_white: frozenset[str]
    custom_black: frozenset[str]
    promote: bool
    scopes: tuple[str, ...]
    # None stands for JAX's default back end, which a decorator must not start at import time.
    named_device: devices.Device | None

    @property
    def device(self) -> devices.Device:
        return self.named_device or devices.resolve(None)


def make_policy(
    level: str,
    dtype: Any,
    *,
    custom_white_list: Names = (),
    custom_black_list: Names = (),
    use_promote: bool | None = None,
    full_precision_scopes: Names = (),
    device: Any = None,
) -> Policy:
    """Checks the options of `autocast`, which documents them."""
    level = names.choose("level", level, LEVELS)
    white = ops.parse("custom_white_list", custom_white_list)
    black = ops.parse("custom_black_list", custom_black_list)
    if both := white & black:
        raise ValueError(
            f"custom_white_list and custom_black_list both have {', '.join(map(repr, sorted(both)))}."
            " Keep each op on one list."
        )
    if use_promote not in (None, True, False):
        raise ValueError(f"use_promote must be True, False or None, got {use_promote!r}.")
    if level == "OD" and (white or black):
        warnings.warn(
            "Level OD always uses the default op lists, so custom_white_list and custom_black_list"
            " are ignored. Use level='O1' to apply them.",
            stacklevel=3,
        )
        white = black = frozenset()
    return Policy(
        level=level,
        dtype=names.low_dtype(dtype),
        custom_white=white,
        custom_black=black,
        promote=level != "O2" if use_promote is None else bool(use_promote),
        scopes=names.name_list("full_precision_scopes", full_precision_scopes),
        named_device=None if device is None else devices.resolve(device),
    )
