"""The line of the user's code that an equation came from."""

import os
import sysconfig

import jax

from .. import compat
from .graph import Node

_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "equinox", "chex", "amptool")
_INSTALLED = f"-packages{os.sep}"
_CHECKOUTS = tuple(os.path.dirname(file) + os.sep for file in (jax.__file__, compat.__file__))
_ELSEWHERE = (
    *_CHECKOUTS,
    os.path.dirname(__file__) + os.sep,
    sysconfig.get_path("stdlib"),
    "<frozen",
)


def _is_users(file: str) -> bool:
    if _INSTALLED in file:
        return not any(f"{_INSTALLED}{name}{os.sep}" in file for name in _LIBRARIES)
    return not file.startswith(_ELSEWHERE)


def source_of(node: Node) -> str:
    """ "file:line" in the user's code, not in the layer of JAX or Flax that it called."""
    frames = (frame for n in (node, *node.callers()) for frame in compat.frames_of(n.eqn))
    return next((f"{file}:{line}" for file, line in frames if _is_users(file)), "unknown:0")
