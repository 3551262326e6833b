"""What each kind of device cannot do."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from . import names, ops


@dataclasses.dataclass(frozen=True)
class Device:
    """A kind of device, and the ops for which it has no kernel in each 16-bit dtype."""

    name: str
    unsupported: Mapping[np.dtype[Any], frozenset[str]] = dataclasses.field(hash=False)

    def lacks(self, op: str, dtype: np.dtype[Any]) -> bool:
        return op in self.unsupported.get(dtype, ())


_NO_LOW_KERNEL = dict.fromkeys(names.LOW_DTYPES.values(), ops.FLOAT32_ONLY)
_DEVICES = {name: Device(name, _NO_LOW_KERNEL) for name in ("cpu", "gpu", "tpu")}


def resolve(device: Any) -> Device:
    """The device that a user's `device=` means."""
    name = getattr(device, "platform", device) or jax.default_backend()
    return _DEVICES[names.choose("device", name, _DEVICES)]
